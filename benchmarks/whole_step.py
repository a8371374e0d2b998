"""Times a whole training step, in which the exchange may hide behind the backward pass.

The model is that of fault_worker.py: it sleeps in place of a GPU, and its gradients appear layer by
layer. The sides are Gradwire with overlap, and DistributedDataParallel on Gloo.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import socket
import subprocess

import torch
import torch.distributed as dist
from fault_worker import Model, take_step
from peers import HOST, TUNING, WARM_UP, median_ms, move_to_host
from python_workers import server_on

import gradwire

# Both sides learn the order of the gradients in their first steps.
LEARNING = 2


def work(job, rank):
    move_to_host(len(job.servers) + rank)
    torch.set_num_threads(1)
    job.rank = rank
    module = model = Model(job)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    if job.side == "ddp":
        address = f"tcp://{HOST}:{job.port}"
        dist.init_process_group("gloo", address, rank=rank, world_size=job.workers)
        module = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        client = gradwire.connect(job.servers, worker=f"worker-{rank}")
        options = {"workers": job.workers, "compression": job.compression, "overlap": True}
        optimizer = client.optimizer("bench", model, optimizer, **options)
    for _ in range(LEARNING):
        take_step(module, optimizer)
    milliseconds = median_ms(job, lambda: take_step(module, optimizer))
    if job.side == "ddp":
        dist.destroy_process_group()
    steps = range(1, LEARNING + WARM_UP + job.steps + 1)
    travelled = (job.workers + 1) / 2 * sum(0.01 * (1 - 0.9**step) / 0.1 for step in steps)
    tolerance = 1e-4 if job.compression == "none" else 1e-2
    assert all(abs(each / travelled + 1).max() < tolerance for each in model.weights)
    if rank == 0:
        print(json.dumps({"ms": milliseconds}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["gradwire", "ddp"])
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--compute", type=float, default=1.1, help="seconds for a worker's batch")
    parser.add_argument("--shards", type=int, default=4, help="with gradwire")
    parser.add_argument("--compression", default="none", help="with gradwire")
    job = parser.parse_args()
    job.shapes = json.loads(subprocess.check_output(["gradwire", "bench-shapes", job.model]))
    job.device = "cpu"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job.port = probe.getsockname()[1]
    if job.side == "ddp":
        os.environ.update(TUNING)
    # The switch may last only as long as somebody holds the namespace that this process leaves.
    with open("/proc/self/ns/net"), contextlib.ExitStack() as servers:
        hosts = range(job.shards if job.side == "gradwire" else 0)
        job.servers = [servers.enter_context(server_on(host, "auto")) for host in hosts]
        context = multiprocessing.get_context("spawn")
        workers = [context.Process(target=work, args=(job, rank)) for rank in range(job.workers)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    raise SystemExit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
