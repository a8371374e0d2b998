"""Times one training exchange in the systems that Gradwire is compared with.

As in `gradwire bench`: each worker hands in a float32 gradient, the mean is taken, SGD with
momentum is applied, and each worker ends with the new weights in its own tensors.
"""

import argparse
import functools
import json
import math
import multiprocessing
import os
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed import rpc

WARM_UP = 2
CHUNK = 2 << 20
SLICE = 65536
# Under `links` each process has a host of its own, and the one that listens has the first.
ON_LINKS = "LINK_RATE" in os.environ
HOST = "10.77.0.1" if ON_LINKS else "127.0.0.1"
# Peers keep freed memory too. Without this they spend much of their time on page faults.
TUNING = {
    "MALLOC_TRIM_THRESHOLD_": str(4 * 10**9),
    "MALLOC_MMAP_THRESHOLD_": str(10**9),
    "MALLOC_TOP_PAD_": str(64 << 20),
    "GLOO_SOCKET_IFNAME": "eth0" if ON_LINKS else "lo",
    "TP_SOCKET_IFNAME": "eth0" if ON_LINKS else "lo",
}


def move_to_host(number):
    if ON_LINKS:
        with open(f"/run/netns/host{number}") as namespace:
            os.setns(namespace, os.CLONE_NEWNET)


def choose_device(job, rank):
    """Spreads the workers over the GPUs, unless `--device` names one."""
    device = torch.device(job.device)
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.set_device(rank % module.device_count() if device.index is None else device)


def median_ms(job, exchange):
    marks = [time.perf_counter()]
    for _ in range(WARM_UP + job.steps):
        exchange()
        torch.get_device_module(job.device).synchronize()
        marks.append(time.perf_counter())
    return 1e3 * statistics.median(
        b - a for a, b in zip(marks[WARM_UP:], marks[WARM_UP + 1 :], strict=False)
    )


class Replica:
    """Weights, and their gradients as views of one flat tensor."""

    def __init__(self, job):
        self.weights = [torch.randn(shape, device=job.device) for shape in job.shapes]
        self.flat = torch.randn(job.elements, device=job.device)
        for weight, part in zip(
            self.weights, self.flat.split([w.numel() for w in self.weights]), strict=True
        ):
            weight.grad = part.view_as(weight)
        self.optimizer = torch.optim.SGD(self.weights, lr=0.01, momentum=0.9, fused=True)


def receive(connection, memory):
    while memory:
        count = connection.recv_into(memory, flags=socket.MSG_WAITALL)
        assert count, "the other end has gone"
        memory = memory[count:]


def wire(job, rank):
    """The same bytes up and then down over plain TCP, with no framing and no arithmetic."""
    size = 4 * job.elements
    payload = os.urandom(size)
    if rank < job.workers:
        weights = memoryview(bytearray(size))
        job.listening.wait()
        with socket.create_connection((HOST, job.port)) as link:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return median_ms(job, lambda: (link.sendall(payload), receive(link, weights)))
    everyone = threading.Barrier(job.workers)

    def serve(link):
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sink = memoryview(bytearray(CHUNK))
        for _ in range(WARM_UP + job.steps):
            for left in range(size, 0, -CHUNK):
                receive(link, sink[:left])
            everyone.wait()
            link.sendall(payload)

    with (
        socket.create_server((HOST, job.port)) as listener,
        ThreadPoolExecutor(job.workers) as pool,
    ):
        job.listening.set()
        list(pool.map(serve, (listener.accept()[0] for _ in range(job.workers))))
    return None


def relay(job, rank):
    """A stream of items over plain TCP: from rank 1, through the server, to rank 0."""
    size = 4 * job.elements
    item = memoryview(bytearray(os.urandom(size)))
    if rank == job.workers:
        with socket.create_server((HOST, job.port)) as listener:
            job.listening.set()
            links = {link.recv(1)[0]: link for link, _ in (listener.accept() for _ in range(2))}
            for _ in range(job.steps):
                receive(links[1], item)
                links[0].sendall(item)
        return None
    job.listening.wait()
    with socket.create_connection((HOST, job.port)) as link:
        link.sendall(bytes([rank]))
        move = link.sendall if rank else lambda memory: receive(link, memory)
        move(item)
        began = time.perf_counter()
        for _ in range(job.steps - 1):
            move(item)
        return 1e3 * (time.perf_counter() - began) / (job.steps - 1)


def shared_memory(job, rank):
    """The floor on one host: one copy in, one sweep of arithmetic, and one copy out."""
    size = (job.workers + 1) * job.elements
    *slots, weights = torch.from_file(job.memory, shared=True, size=size).split(job.elements)
    if rank < job.workers:
        replica = Replica(job)
        sizes = [weight.numel() for weight in replica.weights]
        ours = [weight.view(-1) for weight in replica.weights]
        theirs = weights.split(sizes)

        def exchange():
            slots[rank].copy_(replica.flat)
            job.arrived.release()
            job.stepped[rank].acquire()
            torch._foreach_copy_(ours, theirs)

        return median_ms(job, exchange)
    wholes = weights, torch.zeros(job.elements), *slots
    slices = list(zip(*(each.split(SLICE) for each in wholes), strict=True))
    for _ in range(WARM_UP + job.steps):
        for _ in slots:
            job.arrived.acquire()
        for weight, momentum, *gradients in slices:
            momentum.mul_(0.9)
            for gradient in gradients:
                momentum.add_(gradient, alpha=1 / job.workers)
            weight.add_(momentum, alpha=-0.01)
        for semaphore in job.stepped:
            semaphore.release()
    return None


def gloo(job, rank, wire_type=torch.float32):
    """As DistributedDataParallel: a ring all-reduce of 25 MiB buckets, then a step on each."""
    if rank == job.workers:
        return None
    choose_device(job, rank)
    dist.init_process_group("gloo", f"tcp://{HOST}:{job.port}", rank=rank, world_size=job.workers)
    replica = Replica(job)
    buckets = replica.flat.split(25 * 2**20 // 4)
    # In float32 these are the buckets themselves, and copying between them costs nothing.
    pairs = [(bucket, bucket.to(wire_type)) for bucket in buckets]

    def exchange():
        works = [
            dist.all_reduce(sent.copy_(b).div_(job.workers), async_op=True) for b, sent in pairs
        ]
        for work, (bucket, sent) in zip(works, pairs, strict=True):
            work.wait()
            bucket.copy_(sent)
        replica.optimizer.step()

    result = median_ms(job, exchange)
    dist.destroy_process_group()
    return result


class RpcServer:
    instance = None

    def __init__(self, job):
        self.replica, self.workers = Replica(job), job.workers
        self.lock, self.waiting = threading.Lock(), []

    def add(self, gradients):
        with self.lock:
            for weight, gradient in zip(self.replica.weights, gradients, strict=True):
                weight.grad.add_(gradient, alpha=1 / self.workers)
            self.waiting.append(answer := torch.futures.Future())
            if len(self.waiting) == self.workers:
                self.replica.optimizer.step()
                self.replica.flat.zero_()
                while self.waiting:
                    self.waiting.pop().set_result(self.replica.weights)
        return answer


@rpc.functions.async_execution
def contribute(gradients):
    return RpcServer.instance.add(gradients)


def torch_rpc(job, rank, **ways):
    """PyTorch's batch-update parameter server. TensorPipe's own choice is shared memory."""
    if rank == job.workers:
        RpcServer.instance = RpcServer(job)
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://{HOST}:{job.port}", **ways)
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=job.workers + 1, rpc_backend_options=options)
    result = None
    if rank < job.workers:
        weights, gradients = ([torch.randn(shape) for shape in job.shapes] for _ in range(2))

        def exchange():
            for ours, new in zip(
                weights, rpc.rpc_sync(job.workers, contribute, (gradients,)), strict=True
            ):
                ours.copy_(new)

        result = median_ms(job, exchange)
    rpc.shutdown()
    return result


PEERS = {
    "wire": wire,
    "relay": relay,
    "shared-memory": shared_memory,
    "gloo": gloo,
    "gloo-fp16": functools.partial(gloo, wire_type=torch.float16),
    # These are TensorPipe's fastest settings for TCP.
    "torch-rpc": functools.partial(torch_rpc, _transports=["uv"], _channels=["basic"]),
    "torch-rpc-shm": torch_rpc,
}


def take_part(job, rank):
    torch.set_num_threads(1)
    listener = job.workers if job.peer in ("wire", "relay") else 0
    move_to_host((rank - listener) % (job.workers + 1))
    milliseconds = PEERS[job.peer](job, rank)
    if rank == 0:
        print(json.dumps({"ms": milliseconds}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--bytes", type=int, help="one tensor of this size, in place of a model")
    parser.add_argument("--device", default="cpu", help="of the workers' tensors, with gloo")
    job = parser.parse_args()
    if job.device != "cpu" and not job.peer.startswith("gloo"):
        parser.error("only gloo and gloo-fp16 take --device")
    job.shapes = json.loads(subprocess.check_output(["gradwire", "bench-shapes", job.model]))
    job.shapes = [[job.bytes // 4]] if job.bytes else job.shapes
    job.elements = sum(map(math.prod, job.shapes))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job.port = probe.getsockname()[1]
    os.environ.update(TUNING)
    context = multiprocessing.get_context("spawn")
    job.listening, job.arrived = context.Event(), context.Semaphore(0)
    job.stepped = [context.Semaphore(0) for _ in range(job.workers)]
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as memory:
        job.memory = memory.name
        # The last rank is the server.
        ranks = range(job.workers + 1)
        processes = [context.Process(target=take_part, args=(job, rank)) for rank in ranks]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    raise SystemExit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
