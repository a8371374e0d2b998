"""Tries ten times the usual numbers of workers, tensors and subscribers, and checks the results.

Tensors are tiny, so the work is all bookkeeping. Each row has the processor time of the clients and
of the server for each worker, tensor or subscriber. A ratio near 1 means that it grows as the job.
The clients are threads of one process: python benchmarks/scale.py [workers|tensors|subscribers...]
"""

import argparse
import contextlib
import functools
import gc
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import gradwire

USUAL = {"workers": 4, "tensors": 10_000, "subscribers": 20}
ROUNDS = {
    "plain": {},
    "overlap": {"overlap": True},
    "on workers": {"step_on": "workers"},
    "streaming": {"fragments": 2, "delay": 1},
    "trimmed_mean": {"combine": "trimmed_mean"},
    "topk": {"compression": "topk"},
}
STEPS = 20


def clocks(server):
    """Returns the processor time so far of this process, and of the server."""
    # This is the clock that clock_getcpuclockid gives for another process.
    return np.array([time.process_time(), time.clock_gettime(~server.process.pid << 3 | 2)])


@contextlib.contextmanager
def measured(times, name, server):
    before = clocks(server)
    yield
    times[name] = clocks(server) - before


def train(client, kind, rank, count, pause):
    """Every round's gradients are symmetric about -1, which is thus their mean, trimmed or not."""
    model = torch.nn.ParameterList(torch.zeros(1024) for _ in range(2))
    inner, outer = (torch.optim.SGD(model.parameters(), 1) for _ in range(2))
    wrap = client.local_steps if kind == "streaming" else client.optimizer
    # So few elements have a gradient that topk drops none.
    gradient = torch.zeros(1024)
    gradient[:8] = -1 + (0.5 if rank % 2 else -0.5)
    with wrap("m", model, outer, workers=count, **ROUNDS[kind]) as wrapped:
        for step in range(2 + STEPS):
            if step == 2:
                pause()
            if kind == "streaming":
                # The drift of the fragment whose turn it is becomes the gradient.
                model[step % 2].data[:8] = step // 2 - gradient[:8]
                wrapped.sync()
                inner.step()
                result = wrapped.last_result
            else:
                for parameter in model:
                    parameter.grad = gradient
                result = wrapped.step()
            assert (result.outcome, len(result.workers)) == ("applied", count)
        pause()
        wrapped.pull()
    expected = torch.zeros(1024)
    expected[:8] = (2 + STEPS) / ROUNDS[kind].get("fragments", 1)
    for parameter in model:
        torch.testing.assert_close(parameter.data, expected)


def run_workers(kind, count):
    marks = []
    with gradwire.serve() as server, ThreadPoolExecutor(count) as threads:
        barrier = threading.Barrier(count, lambda: marks.append(clocks(server)), timeout=300)

        def work(rank):
            with gradwire.connect(server.address) as client:
                train(client, kind, rank, count, barrier.wait)

        list(threads.map(work, range(count)))
    return (marks[1] - marks[0]) / STEPS


def workers(count):
    return {f"step, {kind}": run_workers(kind, count) for kind in ROUNDS}


def tensors(count):
    times, names = {}, [f"layer{number}" for number in range(count)]
    values = np.arange(64 * count, dtype=np.float32).reshape(count, 64) % 1000
    model = torch.nn.Module()
    for name, row in zip(names, values, strict=True):
        model.register_parameter(name, parameter := torch.nn.Parameter(torch.tensor(row)))
        parameter.grad = -torch.ones(64)

    def check(found, expected):
        assert np.array_equal(np.stack([found[name] for name in names]), expected)

    with tempfile.TemporaryDirectory() as folder:
        serve = functools.partial(gradwire.serve, state_dir=folder, checkpoint_seconds=0)
        with serve() as server, gradwire.connect(server.address) as client:
            measure = functools.partial(measured, times, server=server)
            sgd = torch.optim.SGD(model.parameters(), 1, momentum=0.5)
            with measure("wrap and first step"):
                optimizer = client.optimizer("stepped", model, sgd, workers=1)
                optimizer.step()
            with measure("step"):
                optimizer.step()
            check(model.state_dict(), stepped := values + 2.5)
            with measure("checkpoint"):
                client.checkpoint("stepped")
            optimizer.close()

            pushed = dict(zip(names, values, strict=True))
            client.push("pushed", pushed, delta=True)
            held, moved = client.pull("pushed", framework="numpy"), []
            values[:, 0] += 1
            options = {"progress": lambda _, total: moved.append(total)}
            with measure("delta push, saved"):
                client.push("pushed", pushed, delta=True, **options)
            with measure("delta pull"):
                client.pull("pushed", into=held.tensors, have=held.version, **options)
            check(held.tensors, values)
            assert max(moved) < values.nbytes / 2
        with serve() as server, gradwire.connect(server.address) as client:
            times["restart"] = clocks(server) * [0, 1]
            check(client.pull("stepped", framework="numpy").tensors, stepped)
            check(client.pull("pushed", framework="numpy").tensors, values)
    return times


def subscribers(count):
    times, pushed = {}, {"w": np.zeros(4096, np.float32)}
    copies = [{"w": np.ones(4096, np.float32)} for _ in range(count)]
    with gradwire.serve() as server, contextlib.ExitStack() as stack:
        trainer, *readers = (
            stack.enter_context(gradwire.connect(server.address)) for _ in range(1 + count)
        )
        trainer.push("m", pushed, delta=True)
        with measured(times, "subscribe", server):
            subscriptions = [
                stack.enter_context(reader.subscribe("m", copy))
                for reader, copy in zip(readers, copies, strict=True)
            ]
        with measured(times, "update", server):
            for step in range(STEPS):
                pushed["w"][step] = 1
                version = trainer.push("m", pushed, delta=True).version
                assert all(each.update(wait=300) == version for each in subscriptions)
                assert all(np.array_equal(copy["w"], pushed["w"]) for copy in copies)
    times["update"] /= STEPS
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all three")
    parts = parser.parse_args().parts or USUAL
    if unknown := set(parts) - USUAL.keys():
        parser.error(f"there is no part {min(unknown)!r}: choose from {', '.join(USUAL)}")
    torch.set_num_threads(1)
    # An optimizer imports much when it is first made, and searches the heap for schedulers.
    torch.optim.SGD([torch.zeros(1)])
    gc.freeze()
    for part in parts:
        sizes = USUAL[part], 10 * USUAL[part]
        run = {"workers": workers, "tensors": tensors, "subscribers": subscribers}[part]
        usual, tenfold = map(run, sizes)
        columns = f"{sizes[0]:9}{sizes[1]:9}  ratio"
        print(f"{f'µs for each of so many {part}':35} clients{columns}   server{columns}")
        for name in usual:
            cells = [
                f"{1e6 * few:18.1f}{1e6 * many:9.1f}{many / few:7.2f}" if few else " " * 34
                for few, many in zip(usual[name] / sizes[0], tenfold[name] / sizes[1], strict=True)
            ]
            print(f"  {name:32}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
