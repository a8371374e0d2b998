"""Every fenced block of the manual is run here, or checked if it is no program."""

import contextlib
import faulthandler
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import yaml
from integration.docs.manual import BLOCKS, find
from safetensors.torch import load_file, save_file
from support.bundles import spec
from support.ports import reserve_address
from support.server import BIN, BUILD, ROOT, Server, eventually
from support.stubs import background
from support.training import assert_same, counter, each, loss_of, network
from support.venvs import PLAIN, Venv

import gradwire
from gradwire.v1.tensor_pb2 import Encoding, TensorChunk

HOME = os.environ.get("HOME", "")
DIAGRAMS = [block for block in BLOCKS if block.language == "mermaid"]
# The tests in integration/frameworks run these three, because importing the frameworks is slow.
RUN = [("docs/frameworks.md", f"Gradwire{k}(") for k in ("Trainer", "Accelerator", "Strategy")]
# integration/teams runs this one, which needs several processes.
RUN.append(("docs/frameworks.md", "fully_shard"))
# The test of that example runs this one.
RUN.append(("docs/python.md", "a3c.py"))


def runs(page, *phrases):
    """Gives a test `blocks`: the text of the one block of the page that has each phrase."""
    RUN.extend((page, words) for words in phrases)
    return pytest.mark.parametrize("blocks", [(page, phrases)], indirect=True, ids=[page])


@pytest.fixture
def blocks(request):
    page, phrases = request.param
    return [find(page, words).text for words in phrases]


def test_every_block_is_run():
    known = [find(page, words) for page, words in RUN] + DIAGRAMS
    assert [block for block in BLOCKS if known.count(block) != 1] == []


def replaced(text, changes):
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


@pytest.fixture(autouse=True)
def _own_folder_and_server(api, tmp_path, monkeypatch):
    """No example can reach the default port, or write outside its folder."""
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "HOME": tmp_path,
        "PATH": os.pathsep.join(map(str, [BIN, Path(sys.executable).parent, os.environ["PATH"]])),
        "PYTHONPATH": ROOT / "client/python",
        "GRADWIRE_SERVER": api.address,
        "GRADWIRE_LISTEN": "127.0.0.1:0",
        "KUBECONFIG": os.devnull,
        "OMP_NUM_THREADS": 1,
    }.items():
        monkeypatch.setenv(name, str(value))


@contextlib.contextmanager
def started(script):
    """A shell, which ends along with whatever it started. The build and the tools are there."""
    script = re.sub(r"\./dev build\n|\./dev run ", "", script)
    command = ["bash", "-e", "-c", script]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def shell(script):
    with started(script) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def commands(block):
    return block.replace("\\\n", "").splitlines()


class Worker:
    """The names that the Python examples take for granted."""

    def __init__(self):
        self.gradwire, self.torch = gradwire, torch
        self.model, self.criterion = network(), torch.nn.MSELoss()
        self.adamw = torch.optim.AdamW(self.model.parameters())
        self.batch, self.targets = torch.randn(3, 5), torch.randn(3, 2)

    def run(self, block):
        exec(block, vars(self))


@pytest.fixture
def workers():
    four = [Worker() for _ in range(4)]
    yield four
    for worker in four:
        for name in vars(worker).keys() & {"optimizer", "client"}:
            getattr(worker, name).close()


def run_on_all(workers, block):
    each(lambda worker: worker.run(block), workers)


def assert_stepped_together(workers):
    for worker in workers:
        assert worker.optimizer.steps == 1
        assert_same(worker.model, workers[0].model, rtol=0, atol=0)


@runs("README.md", "gradwire.connect")
def test_the_readmes_worker(api, workers, blocks):
    run_on_all(workers, replaced(blocks[0], {"127.0.0.1:50051": api.address}))
    assert_stepped_together(workers)


@runs("docs/python.md", "gradwire.serve")
def test_a_server_from_a_script(blocks):
    (worker := Worker()).run(blocks[0] + "    limit = client.status().host_memory.limit_bytes")
    worker.client.close()
    assert (worker.limit, Path("state/gradwire.json").exists()) == (2 << 30, True)


@runs("docs/python.md", "worker=", "optimizer.step", "outer.sync", "all_reduce", "client.pull")
def test_the_python_page(api, workers, blocks):
    connecting, training, local_steps, all_reduce, weights = blocks
    for rank, worker in enumerate(workers):
        worker.run(replaced(connecting, {"host:50051": api.address, "worker-0": f"worker-{rank}"}))
        worker.examples, worker.tensor = 10, torch.tensor(float(rank))
        worker.gradients = {"w": torch.tensor(2.0 * rank)}
    first = workers[0]
    run_on_all(workers, training)
    assert_stepped_together(workers)
    assert (first.result.applied, list(first.result.round.metrics)) == (True, ["loss"])
    run_on_all(workers, local_steps)
    assert api.history("lm")[0].total_weight == 40
    run_on_all(workers, all_reduce)
    assert (first.mean, first.gradients) == ({"a": 1.5}, {"w": 3})
    first.run(replaced(weights, {"wait=5": "wait=0.05"}))
    assert (first.pushed.accepted, first.snapshot) == (True, None)


@runs("docs/slow-links.md", "fragments=4")
def test_the_slow_links_page(blocks):
    with gradwire.connect() as client:
        if client.transport != "native":
            pytest.skip("topk needs the native transport")
        worker = Worker()
        worker.client, worker.model, worker.loss_of = client, network(), loss_of
        worker.inner = torch.optim.SGD(worker.model.parameters(), 0.1)
        worker.batches = [torch.ones(1, 5)] * 40
        before = loss_of(worker.model, worker.batches[0])
        worker.run(blocks[0])
        assert (worker.outer.steps, worker.outer.last_result.applied) == (8, True)
        assert loss_of(worker.model, worker.batches[0]) < before / 10
        torch.testing.assert_close(client.pull("lm").tensors, dict(worker.model.state_dict()))


@runs("docs/samplers.md", "delta=True", "client.subscribe", "client.watch", "load_weights")
def test_the_samplers_page(blocks):
    pushing, subscribing, watching, streaming = blocks
    with gradwire.connect() as client:
        worker, versions, loaded = Worker(), [], {}
        worker.client, worker.sampler, worker.batches = client, network().bfloat16(), range(2)
        worker.generate = lambda *given: versions.append(given[-1].number)
        worker.engine = types.SimpleNamespace(load_weights=loaded.update)
        worker.run(pushing + subscribing + watching + "        break\n" + streaming)
    assert (versions, worker.held.number) == ([1, 1], 1)
    assert_same(worker.sampler, worker.model.bfloat16(), rtol=0, atol=0)
    torch.testing.assert_close(loaded, dict(worker.model.state_dict()), rtol=0, atol=0)


@runs("docs/protocol.md", "differences ")
def test_the_protocols_example_delta(api, blocks):
    delta = bytes.fromhex("".join(re.findall(r" [0-9a-f]{2}\b", re.sub("order.*", "", blocks[0]))))
    base = api.push({"w": (w := torch.zeros(100, dtype=torch.int16))}).model.version
    w[3:5], w[50] = 1, -2
    api.push({"w": w})
    assert next(api.start_pull(base=base)).chunk.data == delta


@runs("docs/protocol.md", "exponent ")
def test_the_protocols_example_of_top_k(api, blocks):
    data = bytes.fromhex("".join(re.findall(r" [0-9a-f]{2}\b", re.sub("order.*", "", blocks[0]))))
    api.train({"w": (expected := torch.zeros(100))})
    expected[3:5], expected[50] = 0.25, -0.5
    sparse = {"form": "SPARSE_FORM_TOPK", "dtype": "DATA_TYPE_FLOAT32", "shape": [100]}
    packed = spec("w", len(data), dtype="DATA_TYPE_UINT8", sparse=sparse)
    chunk = TensorChunk(tensors=[packed], data=data, last=True)
    assert torch.equal(api.step(None, pieces=[chunk]).tensors["w"], -expected)


@runs("docs/frameworks.md", "Adafactor")
def test_any_optimizer(workers, blocks):
    run_on_all(workers, "client = gradwire.connect()\n" + blocks[0])
    run_on_all(workers, "criterion(model(batch), targets).backward(); optimizer.step()")
    assert_stepped_together(workers)


@runs("docs/shards.md", "gradwire.connect")
def test_the_shards_page(api, start, workers, blocks):
    second = start()
    addresses = {"ps-0:50051": api.address, "ps-1:50051": second.address}
    run_on_all(workers, replaced(blocks[0], addresses))
    run_on_all(workers, "criterion(model(batch), targets).backward(); optimizer.step()")
    assert_stepped_together(workers)
    assert api.version("resnet@0of2") == second.version("resnet@1of2") == 2


@runs("docs/data.md", "queue.drain", "replay.sample", "replay.writer")
def test_the_data_page(blocks):
    with gradwire.connect() as client:
        names = {
            "client": client,
            "obs": torch.ones(4),
            "obs_rows": torch.ones(1000, 4),
            "reward": 1.0,
            "reward_rows": [1.0] * 1000,
            "version": gradwire.Version(1),
            "train": lambda *_: torch.ones(256),
        }
        exec("".join(blocks), names)
        assert [(t.added, t.removed) for t in client.list_tables()] == [(1, 1), (1001, 0)]


@runs("docs/data.md", "group_size=", "add_fields", "gradwire.collate")
def test_the_data_pages_groups(blocks):
    trained = []
    with gradwire.connect() as client:
        names = {
            "gradwire": gradwire,
            "client": client,
            "completions": [[5, 6], [7]],
            "version": gradwire.Version(1),
            "score": sum,
            "pad_id": 9,
            "train": lambda *batch: trained.extend(each.tolist() for each in batch),
        }
        exec("".join(blocks), names)
        assert len(names["rollouts"]) == 0
    assert trained == [[[5, 6], [7, 9]], [[True, True], [True, False]], [11, 7]]


@runs("docs/from-one-process.md", "import gradwire", "python train.py")
def test_the_guides_script_trains_with_four_workers(blocks, monkeypatch):
    address = reserve_address()
    for name in "GRADWIRE_LISTEN", "GRADWIRE_SERVER":
        monkeypatch.setenv(name, address)
    Path("train.py").write_text(blocks[0])
    output = shell(blocks[1] + "gradwire history line --json >history; kill %1; wait")
    assert [float(loss) < 1e-3 for loss in re.findall(r"200: loss ([\d.]+)", output)] == [True] * 4
    assert re.search(r"^line +201 ", output, re.M)
    assert [len(r["workers"]) for r in json.loads(Path("history").read_text())] == [4] * 200


@runs("README.md", "data_parallel.py")
def test_the_readmes_start(blocks, monkeypatch):
    address = reserve_address()
    for name in "GRADWIRE_LISTEN", "GRADWIRE_SERVER":
        monkeypatch.setenv(name, address)
    # The installing page's test runs pip.
    changes = {
        'pip install ".[torch]"': "",
        "gradwire dashboard": "gradwire dashboard --port=0",
        "127.0.0.1:50051": address,
        "examples/python/data_parallel.py": f"{ROOT}/examples/python/data_parallel.py --steps=100",
    }
    output = shell(replaced(blocks[0], changes) + "gradwire history digits --csv; kill %1 %2")
    assert ("dashboard at http://127.0.0.1:" in output, "accuracy" in output) == (True, True)
    assert re.search("^100,", output, re.M)


@runs("README.md", "./dev demo  ")
def test_the_readmes_first_commands(blocks, monkeypatch):
    monkeypatch.chdir(ROOT)
    # This is one of the tests that the second would run, so it only lists them.
    changes = {"./dev demo": "./dev demo --epochs=2", "./dev test": "./dev test --show-only"}
    output = shell(replaced(blocks[0], changes))
    assert ("held-out accuracy" in output, "docs/test_blocks.py" in output) == (True, True)


def copy_of_the_checkout():
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, name)


@runs("docs/building.md", "cmake --preset")
def test_plain_cmake_builds_with_the_presets(blocks):
    copy_of_the_checkout()
    changes = {
        "/path/to/libraries": sys.prefix,
        "--build --preset release": "--build --preset release --target gradwire_api",
        "ctest --preset release": "ctest --preset release -R layout/test_imports",
    }
    assert "100% tests passed" in shell(replaced(blocks[0], changes))


@runs("docs/python.md", "pip install")
def test_the_portable_client_installs(blocks):
    copy_of_the_checkout()
    shell(replaced(blocks[0], {"pip install": "pip install --no-deps --target=site"}))
    assert Path("site/gradwire/_transport/interface.py").exists()


@runs("docs/benchmarks.md", "benchmarks/compare.py")
def test_a_comparison_with_a_peer(blocks, monkeypatch):
    monkeypatch.chdir(ROOT)
    changes = {"./dev build && ": "", "[--runs 3] [ROW...]": "--runs 1 tcp-pull-vs-half-wire"}
    assert re.match(
        r"tcp-pull-vs-half-wire: [\d.]+ .* ms against", shell(replaced(blocks[0], changes))
    )


@runs("examples/workers/README.md", "npm ci")
def test_four_languages_meet_in_one_round_and_get_the_same_bits(api, blocks, monkeypatch):
    copy_of_the_checkout()
    # The package managers' caches and settings are there.
    monkeypatch.setenv("HOME", HOME)
    changes = {
        "./dev build && ./dev run bash": "",
        "gradwire-server &": "",
        "/tmp/": f"{Path.cwd()}/",
    }
    shell(replaced(blocks[0], {**changes, "127.0.0.1:50051": api.address}) + "wait")
    shell("cd examples/workers/go && go vet .")
    names, final = ["cpp", "go", "node", "python"], api.pull("vector").tensors["w"]
    assert {Path(f"{name}.bin").read_bytes() for name in names} == {final.numpy().tobytes()}
    torch.testing.assert_close(final, 3.0 * (torch.arange(600_000) % 7), rtol=1e-5, atol=0)
    assert [record.workers for record in api.history("vector")] == [names] * 20


@runs("docs/protocol.md", "a scale of 2/127")
def test_the_protocols_example_bytes(api, blocks):
    api.push({"w": [1.0, -2.0]})
    for line in blocks[0].splitlines():
        name, digits = re.match(r"(\w+)((?: +[0-9a-f]{2}\b)+)", line).groups()
        encoding = 0 if name == "none" else Encoding.Value(f"ENCODING_{name}")
        assert next(api.start_pull(encoding=encoding)).chunk.data == bytes.fromhex(digits)
        chunk = TensorChunk(
            tensors=[spec("w", 2, encoding=encoding)], data=bytes.fromhex(digits), last=True
        )
        api.push_chunks([chunk], "back")
        assert api.pull("back").tensors["w"].tolist() == pytest.approx([1, -2], abs=0.01)


@runs("docs/state-format.md", "gradwire.json")
def test_the_listing_of_the_state_folder(blocks):
    stored = ROOT / "tests/state/format-2"
    files = {path.name for path in stored.rglob("*.*") if "tables" not in path.parts}
    assert set(re.findall(r"[\w-]+\.(?:json|safetensors)", blocks[0])) == files
    assert json.dumps(json.loads((stored / "gradwire.json").read_text())) in blocks[0]


@pytest.mark.parametrize("block", DIAGRAMS, ids=lambda block: block.page)
def test_a_diagram_names_parts_that_exist(block):
    folders = re.findall(r"\b(?:client|server)(?:/\w+)+", block.text)
    names = re.findall(r"\b(?:[A-Z][a-z]+){2,}\b|(?<=\[)[A-Z]\w+(?=:)", block.text)
    source = "".join(path.read_text() for path in (ROOT / "server").rglob("*.h"))
    assert names
    assert [name for name in names if name not in source] == []
    assert [folder for folder in folders if not (ROOT / folder).is_dir()] == []


@pytest.mark.long
@runs("docs/install.md", "pip install")
def test_pip_installs_everything_from_the_checkout(blocks, tmp_path):
    # The downloads may take longer than pytest allows a test that hangs.
    faulthandler.cancel_dump_traceback_later()
    venv = Venv(tmp_path / "venv", sys.executable, hidden=False)
    venv.install("--requirement", ROOT / "tests/packaging/python/newest.txt")
    script = f"cd {shlex.quote(str(ROOT))}\n{blocks[0]}"
    path = f"{venv.folder}/bin:{PLAIN['PATH']}"
    assert gradwire.__version__ in venv.output("bash", "-ec", script, PATH=path).splitlines()
    venv.train()
    shutil.rmtree(venv.folder)


@pytest.mark.long
@runs("docs/building.md", "./dev build --cuda")
def test_the_cuda_build(blocks, monkeypatch):
    monkeypatch.chdir(ROOT)
    build, serve = commands(blocks[0])
    shell(build)
    with started(f"{serve} 2>&1") as server:
        assert any(re.search("listening on|no GPU was found", line) for line in server.stdout)


@pytest.mark.long
@runs("docs/building.md", "tools/aggregator-check")
def test_the_aggregator_builds_alone(blocks, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert "PASSED" in shell(re.sub(r"\[.*\]", "", blocks[0]))


@pytest.mark.long
@runs("docs/operations.md", "docker run")
def test_the_container(blocks, monkeypatch):
    monkeypatch.chdir(ROOT)
    build, serve, compose, check = commands(blocks[0])
    shell(build)
    changes = {
        "-v state:/state": "--rm",
        "127.0.0.1:50051:": "127.0.0.1::",
        "--insecure": "--version",
    }
    assert gradwire.__version__ in shell(replaced(serve, changes))
    assert "gradwire-worker" in shell(replaced(compose, {" up ": " config "}))
    assert "not root" in shell(check)


@runs("README.md", "gradwire bench")
def test_the_readmes_benchmark_and_server(blocks):
    with started(replaced(blocks[0], {"resnet50": "mlp"})) as process:
        output = ""
        while "listening on 127.0.0.1:" not in output:
            output += (line := process.stdout.readline())
            assert line, output
    assert "median" in output


@runs("docs/benchmarks.md", "gradwire bench")
def test_the_benchmarks_synopsis(api, blocks):
    changes = {"resnet50": "mlp", "HOST:PORT": api.address, "[": "", "]": ""}
    assert json.loads(shell(replaced(blocks[0], changes)))["ms"] > 0


@runs("docs/operations.md", "--token-file", "One token a line")
def test_a_secure_server_and_its_token_file(blocks, monkeypatch):
    issue = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own"
    shell(f"{issue} -addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.crt")
    Path("ca.crt").symlink_to("server.crt")
    Path("tokens").write_text(blocks[1])
    monkeypatch.setenv("GRADWIRE_TOKEN", blocks[1].split()[-2])
    serve, status = commands(blocks[0])
    changes = {"0.0.0.0:50051": "127.0.0.1:0", ":9090": ":0", "/var/lib/gradwire": "state"}
    with started(replaced(serve, changes)) as server:
        address = server.stdout.readline().split()[-1]
        assert "8.0 GiB" in shell(replaced(status, {"host:50051": address}))
        assert server.stdout.readline().startswith("metrics on ")
        client = gradwire.connect(address, tls="ca.crt")
        with client, pytest.raises(gradwire.AccessError, match="read-only"):
            client.push("m", {})


@contextlib.contextmanager
def nginx(settings, upstream):
    address = reserve_address()
    settings = replaced(settings, {"50052": address, "127.0.0.1:50051": upstream})
    folders = "".join(
        f"{kind}_temp_path .;" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    )
    main = "daemon off; master_process off; user root; pid pid; events {}"
    Path("nginx.conf").write_text(f"{main} http {{ access_log off; {folders} {settings} }}")
    with started("nginx -p . -e stderr -c nginx.conf"):
        yield address


@runs("docs/operations.md", "grpc_pass")
def test_both_clients_outlast_a_lost_server_behind_nginx(blocks):
    server = Server("--state-dir=state")
    with nginx(blocks[0], server.address) as address:
        clients = [gradwire.connect(address) for _ in range(2)]
        wrapped = [counter(client, 1 << 20, workers=2)[1] for client in clients]
        with started(f"gradwire history m --follow --json --server {address}") as follower:
            # Once it has printed a round, the follower is connected.
            each(lambda optimizer: optimizer.step(), wrapped)
            assert json.loads(follower.stdout.readline())["number"] == 1
            for number in 2, 3:
                first = background(wrapped[0].step)
                eventually(lambda: clients[1].status().models[0].open_round)
                clients[1].checkpoint("m")
                server.kill()
                server = Server("--state-dir=state", listen=server.address)
                # The crash makes the gradients in flight stale.
                first.result(), wrapped[1].pull()
                assert all(each(lambda optimizer: optimizer.step().applied, wrapped))
                assert json.loads(follower.stdout.readline())["number"] == number
        eventually(lambda: len(clients[0].status().models[0].members) == 2)
        # gRPC can take nginx's error page for an empty response.
        impatient = gradwire.connect(address, retry_timeout=0)
        server.stop()
        for _ in range(500):
            with pytest.raises(gradwire.UnavailableError):
                impatient.push("m", {"w": torch.ones(1 << 14)})
        server = Server("--state-dir=state", listen=server.address)
        for client in clients:
            client.close()
    with nginx(replaced(blocks[0], {"size 0": "size 1m"}), server.address) as address:
        client = gradwire.connect(address, retry_timeout=5)
        with client, pytest.raises(gradwire.Error, match="client_max_body_size"):
            client.push("large", {"w": torch.zeros(1 << 20)})
    server.stop()


@runs("docs/operations.md", "gradwire push")
def test_a_file_is_pushed_pulled_and_deleted(api, blocks):
    save_file({"w": torch.tensor(3.0)}, "model.safetensors")
    shell(blocks[0])
    assert load_file("out.safetensors") == {"w": 3}
    assert not any(part.HasField("model") for part in api.status())


@runs("docs/operations.md", "contribute  worker=alice")
def test_limited_tokens(start, blocks):
    Path("tokens").write_text(blocks[0])
    address = start("--token-file=tokens").address
    owner, alice, _ = (gradwire.connect(address, token=t.split()[0]) for t in commands(blocks[0]))
    counter(owner, model_name="lm")[1].close()
    assert counter(alice, model_name="lm")[1].step().round.workers == ["alice"]


@runs("docs/recovery.md", "gradwire evict")
def test_recovery(start, blocks, monkeypatch):
    api = start("--state-dir=state")
    monkeypatch.setenv("GRADWIRE_SERVER", api.address)
    api.train({"w": [0.0]}, model="digits")
    api.step({"w": [1e6]}, "mallory", model="digits")
    assert "the default" in shell(blocks[0])
    assert api.pull("digits").tensors["w"] == 0


@runs("docs/rounds.md", "gradwire history")
def test_history(api, blocks):
    api.train({"w": [0.0]}, model="digits")
    api.step({"w": [1.0]}, model="digits", metrics={"loss": 0.25})
    for command in commands(blocks[0]):
        with started(command) as process:
            assert any("0.25" in line for line in process.stdout), command


@runs("docs/bad-workers.md", "trimmed_mean", "gradwire history")
def test_the_bad_workers_page(workers, blocks):
    workers[2].targets *= 1e6
    run_on_all(workers, "client = gradwire.connect()\n" + blocks[0])
    run_on_all(workers, "criterion(model(batch), targets).backward(); optimizer.step()")
    assert_stepped_together(workers)
    assert max(each.abs().max() for each in workers[0].model.parameters()) < 1
    assert f"{workers[2].client.worker} (norm" in shell(blocks[1])


@runs("docs/dashboard.md", "gradwire dashboard", "model_activity")
def test_the_dashboard_page(api, blocks, capsys):
    with started(
        replaced(blocks[0], {"gradwire dashboard": "gradwire dashboard --port=0"})
    ) as board:
        assert board.stdout.readline().startswith("dashboard at http://127.0.0.1:")
    api.train({"w": [0.0]}, model="resnet")
    api.step({"w": [1.0]}, model="resnet")
    with gradwire.connect() as client:
        exec(blocks[1], {"client": client})
    assert capsys.readouterr().out == "1 a applied None\n"


@runs("docs/protocol.md", "grpcurl")
def test_grpcurl(api, blocks):
    api.push({"w": [0.0]})
    listed = json.loads(shell(replaced(blocks[0], {"127.0.0.1:50051": api.address})))
    assert [model["name"] for model in listed["models"]] == ["m"]


@runs("docs/kubernetes.md", "helm install", "GRADWIRE_SERVER=", "workers:")
def test_the_chart_renders_with_the_pages_settings(blocks):
    install, printed, values = blocks
    Path("values.yaml").write_text(values)
    helm = f"helm template ps '{ROOT}/docker/chart' --values values.yaml"
    no_cluster = 'docker() { :; }; kubectl() { echo "$@" >>kubectl.log; }\n'
    rendered = shell(no_cluster + replaced(install, {"helm install ps docker/chart": helm}))
    (job,) = (each for each in yaml.safe_load_all(rendered) if each["kind"] == "Job")
    (worker,) = job["spec"]["template"]["spec"]["containers"]
    variables = {each["name"]: each.get("value") for each in worker["env"]}
    assert printed == f"GRADWIRE_SERVER={variables['GRADWIRE_SERVER']}\n"
    assert worker["command"] == yaml.safe_load(values)["workers"]["command"]
    assert variables.keys() >= set(re.findall(r"\$\((\w+)\)", values))
    created = re.findall(r"secret generic (\S+)", Path("kubectl.log").read_text())
    assert set(re.findall(r'secretName: "?([\w-]+)', rendered)) == set(created)


PROJECT = """cmake_minimum_required(VERSION 3.25)
project(Trainer LANGUAGES CXX)
add_executable(trainer trainer.cc)
"""
PROGRAM = """#include <gradwire/torch.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include <iostream>

void Train(const std::vector<gradwire::Tensor>& tensors) { std::cout << tensors[0].spec.name; }

int main() {
  torch::nn::Linear model(5, 2);
  torch::optim::AdamW adamw(model->parameters());
  const auto criterion = [](auto outputs, auto targets) { return mse_loss(outputs, targets); };
  const torch::Tensor batch = torch::randn({3, 5}), targets = torch::randn({3, 2});
  const double batch_size = 3;
  EXAMPLES
  return result.ok() && put.ok() && !newer ? 0 : 1;
}
"""


@runs("docs/cpp.md", "cmake --install", "find_package", "optimizer.Step", "PullInto", "OpenQueue")
def test_the_cpp_page(api, blocks):
    install, cmake, *examples = blocks
    changes = {"host:50051": api.address, "Seconds(5)": "Seconds(0.05)"}
    Path("trainer.cc").write_text(PROGRAM.replace("EXAMPLES", replaced("".join(examples), changes)))
    Path("CMakeLists.txt").write_text(PROJECT + cmake)
    shell(replaced(install, {"--install build": f"--install '{BUILD}'"}))
    shell("cmake -GNinja -B out -DCMAKE_PREFIX_PATH=~/gradwire; cmake --build out")
    trainer = background(shell, "out/trainer")
    eventually(lambda: trainer.done() or any(p.model.open_round.arrived for p in api.status()))
    reply, *_ = api.round({}, {}, {}, model="resnet", weight=0)
    assert (reply.outcome, reply.round.total_weight, trainer.result()) == ("APPLIED", 3, "obs")
    assert api.pull("policy").tensors["w"].shape == (2, 3)
    assert [(p.table.added, p.table.removed) for p in api.status() if p.table.name] == [(1, 1)]
