"""Counts the useful steps of a run in which a worker is killed again and again, and started again.

The run has a calm stretch first, and then one with the faults. A step is useful once: after a
rollback, nothing counts until the run has passed its furthest step. A step with fewer workers is a
whole step, and has only their examples.

torchft needs packages of its own, so run that side in an environment of its own.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from peers import TUNING, WARM_UP

WORKER = Path(__file__).with_name("fault_worker.py")
# The benchmark fails if it has to wait this many seconds for a step.
PATIENCE = 120


@contextlib.contextmanager
def on_their_own(job, environment):
    """Starts the workers, and yields a function that starts a killed one again."""

    def start(rank):
        command = [sys.executable, WORKER, json.dumps(vars(job))]
        return subprocess.Popen(command, env=os.environ | environment | {"RANK": str(rank)})

    def restart(rank):
        workers[rank].wait()
        workers[rank] = start(rank)

    workers = [start(rank) for rank in range(job.workers)]
    try:
        yield restart
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


@contextlib.contextmanager
def under_gradwire(job):
    import gradwire

    with gradwire.serve() as server:
        job.address = server.address
        with on_their_own(job, {}) as restart:
            yield restart


@contextlib.contextmanager
def under_torchrun(job):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={job.workers}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [f"--max-restarts={job.kills}", WORKER, json.dumps(vars(job))]
    # In a shared store, restarted ranks would find the addresses of the dead ones.
    environment = os.environ | TUNING | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with subprocess.Popen(command, env=environment) as torchrun:
        try:
            yield lambda rank: None
        finally:
            torchrun.terminate()


@contextlib.contextmanager
def under_torchft(job):
    os.environ["RUST_LOG"] = "warn"
    from torchft.coordination import LighthouseServer

    # The others wait for a dead worker until its heartbeat times out, by default after 5 s.
    lighthouse = LighthouseServer(
        "127.0.0.1:0", min_replicas=1, join_timeout_ms=10_000, heartbeat_timeout_ms=500
    )
    job.address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    with contextlib.ExitStack() as stack:
        stack.callback(lighthouse.shutdown)
        yield stack.enter_context(on_their_own(job, TUNING))


SIDES = {"gradwire": under_gradwire, "ddp": under_torchrun, "torchft": under_torchft}


def records(job):
    """Returns what the workers have logged, after each of their steps that had a batch."""
    lines = Path(job.folder, "steps").read_text().split("\n")[:-1]
    logged = (SimpleNamespace(**json.loads(line)) for line in lines)
    return sorted((each for each in logged if each.batches), key=lambda each: each.time)


def await_everyone(job):
    """Waits for a new step that all the workers take, and checks that their weights agree."""
    furthest = max((each.step for each in records(job)), default=0)
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        time.sleep(0.2)
        weights = {}
        for each in records(job):
            if each.step > furthest and each.batches == job.workers:
                weights.setdefault(each.step, []).append(each.weight)
        for values in weights.values():
            if len(values) == job.workers:
                assert len(set(values)) == 1, f"the workers' weights differ: {values}"
                return
    raise SystemExit(f"the workers took no step together in {PATIENCE} s")


def run(job, restart):
    """Returns the times at which the calm stretch began and ended."""
    for _ in range(WARM_UP + 1):
        await_everyone(job)
    began, kills = time.monotonic(), []
    time.sleep(job.calm)
    for number in range(job.kills):
        rank = number % job.workers
        victim = next(each for each in reversed(records(job)) if each.rank == rank)
        if kills and victim.time < kills[-1]:
            raise SystemExit(f"rank {rank} has taken no step since the last kill: raise --every")
        kills.append(time.monotonic())
        os.kill(victim.pid, signal.SIGKILL)
        restart(rank)
        time.sleep(kills[0] + len(kills) * job.every - time.monotonic())
    await_everyone(job)
    return began, kills[0]


def summarize(job, began, first_kill):
    useful = []
    for each in records(job):
        if not useful or each.step > useful[-1].step:
            useful.append(each)
    times = [each.time for each in useful]
    totals = {
        "steps": [each.step for each in useful],
        "examples": job.batch * np.cumsum([each.batches for each in useful]),
    }
    # The step that the first kill interrupts belongs to the stretch with faults. That stretch ends
    # when the next kill would be due, so it has the whole cost of each kill.
    calm_end = max(each for each in times if each < first_kill)
    end = first_kill + job.kills * job.every
    report = {"longest_pause_s": np.diff([each for each in times if each >= calm_end]).max()}
    for what, total in totals.items():
        before, calm, after = np.interp([began, calm_end, end], times, total)
        report[f"calm_{what}_per_s"] = (calm - before) / (calm_end - began)
        report[f"{what}_per_s"] = (after - calm) / (end - calm_end)
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=SIDES)
    parser.add_argument("--step-on", choices=["server", "workers"], default="server")
    parser.add_argument("--overlap", action="store_true", help="with gradwire")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--compute", type=float, default=0.5, help="seconds for a worker's batch")
    parser.add_argument("--batch", type=int, default=128, help="examples that it stands for")
    parser.add_argument("--calm", type=float, default=20, help="seconds before the first kill")
    parser.add_argument("--every", type=float, default=30, help="seconds between kills")
    parser.add_argument("--kills", type=int, default=3, help="of one rank after another")
    parser.add_argument("--checkpoint-steps", type=int, default=5, help="with ddp")
    parser.add_argument("--gloo-timeout", type=float, default=1, help="seconds, with torchft")
    parser.add_argument("--log", type=Path, help="a file for every worker's record of its steps")
    options = vars(parser.parse_args())
    log, job = options.pop("log"), SimpleNamespace(**options)
    job.shapes = json.loads(subprocess.check_output(["gradwire", "bench-shapes", job.model]))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as job.folder:
        (steps := Path(job.folder, "steps")).touch()
        with SIDES[job.side](job) as restart:
            began, first_kill = run(job, restart)
        if log:
            log.write_text(steps.read_text())
        print(json.dumps(summarize(job, began, first_kill)))


if __name__ == "__main__":
    main()
