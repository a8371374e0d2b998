"""The manual's blocks on TLS, tokens, a proxy, the container and the chart."""

import contextlib
import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from integration.docs.blocks.running import commands, replaced, runs, shell, started
from support.ports import reserve_address
from support.server import ROOT, Server, eventually
from support.stubs import background
from support.training import counter, each

import gradwire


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


@runs("docs/operations.md", "contribute  worker=alice")
def test_limited_tokens(start, blocks):
    Path("tokens").write_text(blocks[0])
    address = start("--token-file=tokens").address
    owner, alice, _ = (gradwire.connect(address, token=t.split()[0]) for t in commands(blocks[0]))
    counter(owner, model_name="lm")[1].close()
    assert counter(alice, model_name="lm")[1].step().round.workers == ["alice"]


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
