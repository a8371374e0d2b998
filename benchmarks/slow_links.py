"""Measures the share of time that local steps spend training on slow links. It needs root.

A sleep stands in for a GPU's work. The weights really move, and the syncs are real.
"""

import argparse
import json
import math
import multiprocessing
import subprocess
import sys
import time
from pathlib import Path

import torch
from peers import ON_LINKS, move_to_host
from python_workers import server_on

import gradwire

WORKERS, STEP_SECONDS, STEPS_A_SYNC = 4, 0.5, 60
ROWS = {
    "streaming-topk": {"fragments": 4, "delay": 14, "compression": "topk"},
    "blocking-topk": {"compression": "topk"},
    "blocking-fp32": {},
}


class Sleep(torch.optim.Optimizer):
    """An inner optimizer whose step takes STEP_SECONDS, and may move the weights meanwhile."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.parameters, self.moves = self.param_groups[0]["params"], 0
        self.noise = 1e-3 * torch.randn(2 * max(each.numel() for each in self.parameters))

    @torch.no_grad()
    def step(self):
        until = time.perf_counter() + STEP_SECONDS
        # Each parameter moves once in STEPS_A_SYNC steps, which these cores can do within a sleep.
        for parameter in self.parameters[self.moves % STEPS_A_SYNC :: STEPS_A_SYNC]:
            first = torch.randint(len(self.noise) // 2, ()).item()
            parameter += self.noise[first : first + parameter.numel()].view_as(parameter)
        self.moves += 1
        time.sleep(max(0, until - time.perf_counter()))


def work(job, rank, start, shares):
    move_to_host(1 + rank)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    model = torch.nn.ParameterList(0.02 * torch.randn(shape) for shape in job.shapes)
    inner, options = Sleep(model.parameters()), ROWS[job.row]
    fragments, mean = options.get("fragments", 1), torch.optim.SGD(model.parameters(), lr=1)
    client = gradwire.connect(job.server, worker=f"worker-{rank}")

    def train(syncs):
        for _ in range(syncs * fragments):
            for _ in range(STEPS_A_SYNC // fragments):
                inner.step()
            outer.sync()

    with client.local_steps("m", model, mean, workers=WORKERS, **options) as outer:
        train(job.warm_up)
        start.wait()
        start.wait()
        began = time.perf_counter()
        train(job.syncs)
        shares.put(job.syncs * STEPS_A_SYNC * STEP_SECONDS / (time.perf_counter() - began))
    assert outer.last_result.applied
    assert outer.steps == (job.warm_up + job.syncs) * fragments


def slow_down(switch, rate):
    """The links start fast, so that the first download of the model does not take minutes."""
    limit = f"root tbf rate {rate} burst 256k latency 50ms"
    for host in range(1 + WORKERS):
        there = ["nsenter", f"--net=/proc/self/fd/{switch.fileno()}"]
        command = [*there, "tc", *f"qdisc change dev port{host} {limit}".split()]
        subprocess.run(command, check=True, pass_fds=[switch.fileno()])
        subprocess.run(f"tc -netns host{host} qdisc change dev eth0 {limit}".split(), check=True)


def measure(job):
    job.shapes = json.loads(subprocess.check_output(["gradwire", "bench-shapes", job.model]))
    context = multiprocessing.get_context("spawn")
    start, shares = context.Barrier(1 + WORKERS, timeout=600), context.SimpleQueue()
    with open("/proc/self/ns/net") as switch, server_on(0, "cpu") as job.server:
        workers = [
            context.Process(target=work, args=(job, rank, start, shares), daemon=True)
            for rank in range(WORKERS)
        ]
        for worker in workers:
            worker.start()
        start.wait()
        slow_down(switch, job.rate)
        start.wait()
        for worker in workers:
            worker.join()
    assert not any(worker.exitcode for worker in workers)
    megabytes = 4e-6 * sum(map(math.prod, job.shapes))
    print(f"{job.row}: {min(shares.get() for _ in workers):.1%} ({megabytes:.0f} MB, {job.rate})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--rate", default="100mbit", help="of each port, the server's too")
    parser.add_argument("--warm-up", type=int, default=1, help="untimed syncs of the whole model")
    parser.add_argument("--syncs", type=int, default=3, help="timed syncs of the whole model")
    job = parser.parse_args()
    if ON_LINKS:
        return measure(job)
    network = [Path(__file__).with_name("links"), "10gbit", str(1 + WORKERS)]
    raise SystemExit(subprocess.call([*network, sys.executable, *sys.argv]))


if __name__ == "__main__":
    main()
