"""What concerns a whole process: signals, forks, exits and DistributedDataParallel."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
from support.server import eventually


def python(api, program, *arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-c", "import gradwire\n" + textwrap.dedent(program), *arguments],
        env={**os.environ, "GRADWIRE_SERVER": api.address, "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def output_of(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors


def test_ctrl_c_ends_every_blocked_call_and_the_client_goes_on(start):
    api = start()
    process = python(
        api,
        """
        import socket, torch
        client, model = gradwire.connect(), torch.nn.Linear(1, 1)
        optimizer = client.optimizer("m", model, torch.optim.SGD(model.parameters()), workers=2)
        (unused := socket.socket()).bind(("127.0.0.1", 0))
        for call in (
            optimizer.step,
            lambda: client.all_reduce("g", {"x": 1.0}, workers=2),
            lambda: client.pull("other", wait=1e9),
            lambda: list(client.watch("m")),
            lambda: list(client.history("m", follow=True)),
            lambda: gradwire.connect("127.0.0.1:%d" % unused.getsockname()[1], connect_timeout=1e9),
        ):
            try:
                print("calling", flush=True)
                call()
            except KeyboardInterrupt:
                print("interrupted", len(client.list_models()), flush=True)
        """,
    )
    for call in range(6):
        assert process.stdout.readline() == "calling\n"
        if call == 0:
            eventually(lambda: api.model_status().open_round.arrived)
        elif call == 1:
            eventually(lambda: api.group_status().open_rounds)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted 1\n"
    assert output_of(process) == ("", "")
    api.await_calls(0)


def test_a_forked_child_is_told_to_spawn_and_the_parent_goes_on(api):
    output, errors = output_of(
        python(
            api,
            """
            import os, sys, torch, warnings
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")
            client, model = gradwire.connect(), torch.nn.Linear(1, 1)
            optimizer = client.optimizer("m", model, torch.optim.SGD(model.parameters()))
            optimizer.step()
            if os.fork() == 0:
                for call in (client.list_models, optimizer.step, gradwire.connect):
                    try:
                        call()
                    except gradwire.ForkError as error:
                        print("spawn" in str(error))
                sys.exit()
            print(os.wait()[1])
            for epoch in range(3):
                for batch in torch.utils.data.DataLoader(torch.ones(2, 1), num_workers=2):
                    model(batch).sum().backward()
                    assert optimizer.step().applied
            print(optimizer.steps)
            """,
        )
    )
    assert (output.split(), errors) == (["True", "True", "True", "0", "7"], "")


def test_calls_and_connections_leave_nothing_behind(api):
    program = """
        import os
        def use(client):
            client.replay("r", 1).put({"x": [1]})
            next(iter(client.replay("r").batches(1, framework="numpy")))
            for _ in range(50):
                client.replay("r").sample(1, framework="numpy")
        # gRPC closes five files of its own whenever it has no channel, some time after.
        held = gradwire.connect()
        for _ in range(3):
            for _ in range(15):
                with gradwire.connect() as client:
                    use(client)
            print(len(os.listdir("/proc/self/fd")), open("/proc/self/statm").read().split()[1])
        """
    _, (files, pages), (later_files, later_pages) = (
        map(int, line.split()) for line in output_of(python(api, program))[0].splitlines()
    )
    assert later_files - files < 5
    assert (later_pages - pages) * 4096 < 6 << 20


def test_the_client_needs_no_torch(api):
    program = """
        import sys
        client = gradwire.connect()
        client.push("m", {"w": [1.0] * 2000}, compression="fp16")
        print(client.pull("m", framework="numpy").tensors["w"].sum(), "torch" in sys.modules)
        """
    assert output_of(python(api, program)) == ("2000.0 False\n", "")


@pytest.mark.one_transport
def test_the_ddp_hook_equals_ddps_own_all_reduce(api, start, group, tmp_path):
    program = """
        import copy, sys, pytest, torch
        from torch import nn
        from torch.nn.parallel import DistributedDataParallel
        rank, (store, group, shards) = int(sys.argv[1]), sys.argv[2:]
        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        torch.manual_seed(rank)
        network = nn.Sequential(*(nn.Linear(300, 300) for _ in range(6)))
        stock, *hooked = models = [
            DistributedDataParallel(copy.deepcopy(network), bucket_cap_mb=0.5) for _ in range(3)
        ]
        gradwire.connect().register_ddp_hook(group, hooked[0])
        gradwire.connect(shards).register_ddp_hook(group, hooked[1], overlap=True)
        for factor in 1, 1, 1, torch.inf if rank else 1:
            batch = torch.randn(4, 300)
            for model in models:
                model.zero_grad()
                (model(batch).sum() * factor).backward()
            finite = [all(p.grad.isfinite().all() for p in m.parameters()) for m in models]
            print(*finite)
            for model in hooked if all(finite) else ():
                for ours, theirs in zip(model.parameters(), stock.parameters()):
                    torch.testing.assert_close(ours.grad, theirs.grad)
        if torch.__version__ >= "2.8":
            waves = DistributedDataParallel(nn.Linear(4, 3, dtype=torch.complex64))
            plain = copy.deepcopy(waves.module)
            gradwire.connect().register_ddp_hook(group + "-complex", waves)
            inputs = torch.randn(2, 5, 4, dtype=torch.complex64, generator=torch.manual_seed(0))
            for _ in range(2):
                waves(inputs[rank]).abs().square().mean().backward()
                plain(inputs).abs().square().mean().backward()
            torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (waves, plain)))
            partly = nn.ModuleList([nn.Linear(999, 999), nn.Linear(1, 1)])
            partly.forward = partly[1].forward
            options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
            skipping = DistributedDataParallel(partly, bucket_cap_mb=1, **options)
            gradwire.connect().register_ddp_hook(group + "-skipping", skipping)
            skipping(torch.full((1,), 1.0 + 2 * rank)).sum().backward()
            assert partly[1].weight.grad.item() == 2
        torch.distributed.destroy_process_group()
        """
    arguments = str(tmp_path / "store"), group, f"{start().address},{start().address}"
    for process in [python(api, program, rank, *arguments) for rank in "01"]:
        lines = output_of(process)[0].splitlines()
        assert lines[-4:] == ["True True True"] * 3 + ["False False False"]
    # More than one bucket a step, once DDP has regrouped them.
    assert api.group_status(group).closed_rounds > 4


@pytest.mark.one_transport
def test_the_collector_may_free_an_optimizer_in_a_thread_that_holds_its_lock(api):
    program = """
        import gc, time, torch
        gc.disable()
        client, model = gradwire.connect(), torch.nn.Linear(1, 1)
        optimizer = client.optimizer("m", model, torch.optim.SGD(model.parameters()))
        optimizer.cycle, rejoining = optimizer, optimizer._trainee.membership._joins[0]._lock
        del optimizer
        with rejoining:
            gc.collect()
        while client.status().models[0].members:
            time.sleep(0.01)
        print("left")
        """
    assert output_of(python(api, program))[0] == "left\n"
