"""Times one training exchange of Python workers, as `gradwire bench` does for C++ ones."""

import argparse
import contextlib
import json
import math
import multiprocessing
import subprocess
import threading
from pathlib import Path

import torch
from peers import ON_LINKS, WARM_UP, choose_device, median_ms, move_to_host

import gradwire


def resident():
    """Returns this process's resident bytes: all, the peak of that, and those that are shared."""
    lines = Path("/proc/self/status").read_text().splitlines()
    fields = dict(line.split()[:2] for line in lines if line.endswith("kB"))
    return [1024 * int(fields[name]) for name in ("VmRSS:", "VmHWM:", "RssShmem:")]


@contextlib.contextmanager
def extra_memory(report):
    """Reports the block's peaks of private memory, and of the server's memory that it maps.

    The kernel keeps only the peak of their sum, so a thread samples them. That slows the block.
    """
    Path("/proc/self/clear_refs").write_text("5")
    samples, done = [resident()], threading.Event()

    def sample():
        while not done.wait(0.001):
            samples.append(resident())

    (sampler := threading.Thread(target=sample, daemon=True)).start()
    yield
    done.set()
    sampler.join()
    samples.append(resident())
    (total_before, _, shared_before), (_, peak, _) = samples[0], samples[-1]
    most_shared = max(shared for *_, shared in samples)
    most_private = max(peak - most_shared, *(total - shared for total, _, shared in samples))
    report["worker_extra_bytes"] = most_private - (total_before - shared_before)
    report["worker_mapped_bytes"] = most_shared - shared_before


def work(job, rank):
    move_to_host(job.shards + rank)
    torch.set_num_threads(1)
    choose_device(job, rank)
    model = torch.nn.ParameterList(torch.zeros(shape, device=job.device) for shape in job.shapes)
    for parameter in model:
        gradient = torch.randn(parameter.shape, generator=torch.manual_seed(rank))
        parameter.grad = gradient.to(job.device)
    sgd = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    client = gradwire.connect(job.server, worker=f"worker-{rank}")
    report = {"model_bytes": 4 * sum(map(math.prod, job.shapes))}
    options = {"workers": job.workers, "compression": job.compression, "overlap": job.overlap}
    options["step_on"] = job.step_on
    # Counted from before the first transfer, whose freed buffers the steps would otherwise reuse.
    with extra_memory(report) if job.memory and rank == 0 else contextlib.nullcontext():
        optimizer = client.optimizer("bench", model, sgd, **options)
        report["ms"] = median_ms(job, optimizer.step)
    if rank > 0:
        return
    travelled = sum(0.01 * (1 - 0.9**step) / 0.1 for step in range(1, WARM_UP + job.steps + 1))
    for parameter in model:
        seeds = map(torch.manual_seed, range(job.workers))
        mean = sum(torch.randn(parameter.shape, generator=seed) for seed in seeds) / job.workers
        tolerance = {"none": 1e-4, "fp16": 1e-2, "bf16": 5e-2, "int8": 5e-2}[
            job.compression
        ] * travelled
        weights = parameter.detach().cpu()
        torch.testing.assert_close(weights, -travelled * mean, rtol=0, atol=tolerance)
    print(json.dumps(report))


@contextlib.contextmanager
def server_on(host, device):
    move_to_host(host)
    flags = {"listen": f"10.77.0.{host + 1}:0", "insecure": True} if ON_LINKS else {}
    with gradwire.serve(device=device, **flags) as server:
        yield server.address


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--compression", default="none")
    parser.add_argument("--step-on", choices=["server", "workers"], default="server")
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--overlap", action="store_true")
    parser.add_argument("--device", default="cpu", help="of the workers' tensors")
    parser.add_argument("--server-device", default="auto")
    parser.add_argument("--memory", action="store_true", help="also measure a worker's memory")
    job = parser.parse_args()
    job.shapes = json.loads(subprocess.check_output(["gradwire", "bench-shapes", job.model]))
    # The switch may last only as long as somebody holds the namespace that this process leaves.
    with open("/proc/self/ns/net"), contextlib.ExitStack() as servers:
        job.server = [
            servers.enter_context(server_on(host, job.server_device)) for host in range(job.shards)
        ]
        context = multiprocessing.get_context("spawn")
        workers = [context.Process(target=work, args=(job, rank)) for rank in range(job.workers)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    raise SystemExit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
