"""Measures the figures on deltas in docs/benchmarks.md: python benchmarks/deltas.py [ROW...]

Each row gives a ratio to its peer, with the two sides in turn. Readers check their bits outside the
timed part.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import stepped_weights
import torch
import torch.distributed as dist
from peers import ON_LINKS, TUNING, move_to_host
from python_workers import server_on
from stepped_weights import load

import gradwire
from gradwire.v1 import weights_pb2, weights_pb2_grpc

READERS = 4


def size_of(tensors):
    return sum(value.nbytes for value in tensors.values())


def check(ours, theirs):
    assert all(ours[k].view(torch.uint8).equal(v.view(torch.uint8)) for k, v in theirs.items())


def seconds_of(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def against(pairs):
    """Summarizes (ours, theirs) pairs of seconds."""
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    ours, theirs = (1e3 * statistics.median(side) for side in zip(*pairs, strict=True))
    spread = f"({ratios[0]:.3f} to {ratios[-1]:.3f})"
    return f"{statistics.median(ratios):.3f} {spread}; {ours:.4g} ms against {theirs:.4g} ms"


@contextlib.contextmanager
def served(shared_memory=True):
    with (
        gradwire.serve(device="cpu") as server,
        gradwire.connect(server.address, shared_memory=shared_memory) as client,
    ):
        yield server, client


def bytes_of_pull(before, after, **options):
    """Returns the size of a pull's messages, with their specs."""
    with served() as (server, client), grpc.insecure_channel(server.address) as channel:
        held = client.push("m", before, **options).version
        ours = client.pull("m").tensors
        client.push("m", after, **options)
        client.pull("m", into=ours, have=held)
        check(ours, after)
        request = weights_pb2.PullRequest(model="m", base=vars(held))
        return sum(each.ByteSize() for each in weights_pb2_grpc.WeightsStub(channel).Pull(request))


def changed_bytes(percent):
    before, after = load("before"), load(f"after-{percent}")
    changed = sum(
        int((before[k].view(torch.int16) != v.view(torch.int16)).sum()) for k, v in after.items()
    )
    moved, whole = bytes_of_pull(before, after, delta=True), size_of(after)
    share, bits = 200 * changed / whole, 8 * moved / changed
    return f"1/{whole / moved:.0f}; {moved} bytes; {share:.2f}% changed, at {bits:.1f} bits each"


def lora_bytes():
    base, adapter = load("before"), load("lora-1")
    moved = bytes_of_pull(base | load("lora-0"), base | adapter)
    return f"{moved / size_of(adapter):.3f}; {moved} bytes against {size_of(adapter)}"


def lora_checkpoints():
    base = load("before")
    with (
        tempfile.TemporaryDirectory() as folder,
        gradwire.serve(device="cpu", state_dir=folder, keep_checkpoints=3) as server,
        gradwire.connect(server.address) as client,
    ):
        for number in 0, 1, 0:
            client.push("m", model := base | load(f"lora-{number}"), delta=True)
        stats = [path.stat() for path in Path(folder, "models").rglob("*.*")]
        used = sum({stat.st_ino: stat.st_size for stat in stats}.values())
    return f"{used / size_of(model):.3f}; {used} bytes for three checkpoints"


def pause(steps):
    versions = [load("before"), load("after-1")]
    sampler, peer = stepped_weights.new_model(), stepped_weights.new_model()
    for version in versions:
        version["lm_head.weight"] = version["model.embed_tokens.weight"]
    # The peer gets a tied tensor once, so that it does not copy more than the model.
    once = [{k: v for k, v in each.items() if k != "lm_head.weight"} for each in versions]
    pairs = []
    peer.load_state_dict(once[1], strict=False)
    with served() as (_, client):
        client.push("m", versions[1], delta=True)
        subscription = client.subscribe("m", into=sampler)
        for number in itertools.islice(itertools.cycle((0, 1)), steps):
            pushed = client.push("m", versions[number], delta=True)
            # The sampler would be generating meanwhile.
            time.sleep(0.2)
            ours = seconds_of(subscription.update)
            assert subscription.version == pushed.version
            time.sleep(0.05)
            theirs = seconds_of(lambda: peer.load_state_dict(once[number], strict=False))  # noqa: B023
            pairs.append((ours, theirs))
            check(sampler.state_dict(), versions[number])
    return against(pairs)


def all_changed(steps, shared_memory):
    """A push with `delta` and a pull with `have`, against a push and a pull with neither."""
    before = load("before")
    versions = [before, {k: (v.view(torch.int16) + 1).view(v.dtype) for k, v in before.items()}]
    held, pairs = None, []

    def with_deltas():
        nonlocal held
        client.push("deltas", version, delta=True)
        held = client.pull("deltas", into=targets[with_deltas], have=held).version

    def plain():
        client.push("plain", version)
        client.pull("plain", into=targets[plain])

    targets = {with_deltas: load("before"), plain: load("before")}
    with served(shared_memory) as (_, client):
        for number in range(4 + steps):
            version = versions[number % 2]
            times = {}
            for side in (with_deltas, plain) if number % 4 < 2 else (plain, with_deltas):
                times[side] = seconds_of(side)
                check(targets[side], version)
            pairs.append((times[with_deltas], times[plain]))
    return against(pairs[4:])


def pull_each_version(rank, address, trainer):
    move_to_host(1 + rank)
    torch.set_num_threads(1)
    client = gradwire.connect(address, shared_memory=False)
    versions, first = [load("after-1"), load("before")], client.pull("m")
    held = first.version
    while True:
        trainer.send(None)
        held = client.pull("m", into=first.tensors, have=held, wait=600).version
        trainer.send(time.perf_counter())
        if not trainer.recv():
            return
        check(first.tensors, versions[held.number % 2])


def take_broadcasts(rank, store, trainer):
    move_to_host(1 + rank)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=1 + READERS)
    flat = torch.cat([value.flatten() for value in load("before").values()])
    while True:
        trainer.send(None)
        dist.broadcast(flat, 0)
        trainer.send(time.perf_counter())
        if not trainer.recv():
            return


class Readers:
    """Processes on hosts of their own, which say when they are ready and when they are done."""

    def __init__(self, read, place):
        context, self._pipes = multiprocessing.get_context("spawn"), []
        for rank in range(1, 1 + READERS):
            ours, theirs = context.Pipe()
            context.Process(target=read, args=(rank, place, theirs), daemon=True).start()
            self._pipes.append(ours)

    def await_ready(self):
        for pipe in self._pipes:
            pipe.recv()

    def seconds_after(self, send):
        time.sleep(0.1)
        began = time.perf_counter()
        send()
        ended = max(pipe.recv() for pipe in self._pipes)
        for pipe in self._pipes:
            pipe.send(True)
        self.await_ready()
        return ended - began


def on_links(steps):
    """From the start of a push until four readers have it, against Gloo's broadcast to four."""
    if not ON_LINKS:
        network = [Path(__file__).with_name("links"), "1gbit", str(2 + READERS)]
        command = [*network, sys.executable, __file__, "links-vs-gloo", f"--steps={steps}"]
        return subprocess.check_output(command, text=True).rpartition("links-vs-gloo: ")[2].strip()
    os.environ.update(TUNING)
    versions = [load("before"), load("after-1")]
    flat = torch.cat([value.flatten() for value in versions[0].values()])
    with server_on(0, "cpu") as address, tempfile.TemporaryDirectory() as folder:
        move_to_host(1)
        client = gradwire.connect(address, shared_memory=False)
        client.push("m", versions[0], delta=True)
        samplers = Readers(pull_each_version, address)
        peers = Readers(take_broadcasts, f"{folder}/store")
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1 + READERS)
        samplers.await_ready()
        peers.await_ready()
        turns = itertools.cycle(reversed(versions))

        def ours():
            return samplers.seconds_after(lambda: client.push("m", next(turns), delta=True))

        ours()
        pairs = [
            (ours(), peers.seconds_after(lambda: dist.broadcast(flat, 0))) for _ in range(steps)
        ]
        for process in multiprocessing.active_children():
            process.kill()
    return against(pairs)


def main():
    rows = {
        "bytes-1%": lambda: changed_bytes(1),
        "bytes-3%": lambda: changed_bytes(3),
        "bytes-lora": lora_bytes,
        "checkpoints-lora": lora_checkpoints,
        "pause": lambda: pause(options.steps or 15),
        "one-host-all-changed": lambda: all_changed(options.steps or 16, shared_memory=True),
        "tcp-all-changed": lambda: all_changed(options.steps or 16, shared_memory=False),
        "links-vs-gloo": lambda: on_links(options.steps or 3),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="by default, all")
    parser.add_argument("--steps", type=int, help="of each timed row")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"no such row: {', '.join(unknown)}; choose from {', '.join(rows)}")
    for name in options.rows or rows:
        print(f"{name}: {rows[name]()}", flush=True)


if __name__ == "__main__":
    main()
