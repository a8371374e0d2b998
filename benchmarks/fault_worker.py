"""One worker of faults.py, which trains under Gradwire, DDP or torchft until it is killed.

Each side is a generator that takes steps. After each one it yields the run's step count, and the
number of workers whose batches were in that step.
"""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist


def sleep_until(moment):
    time.sleep(max(moment - time.monotonic(), 0))


class Layer(torch.autograd.Function):
    """Hands over a fixed gradient at the moment when a GPU would have computed it."""

    @staticmethod
    def forward(context, signal, weight, gradient, ready):
        context.gradient, context.ready = gradient, ready
        return signal.clone()

    @staticmethod
    def backward(context, signal):
        sleep_until(context.ready)
        # Autograd would copy a tensor that has another owner.
        return signal, context.gradient.detach(), None, None


class Model(torch.nn.Module):
    """Sleeps in place of a GPU: a third of the time forward, and the rest backward.

    The gradients appear one by one, so DDP overlaps its all-reduce with the backward pass as usual.
    """

    def __init__(self, job):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(shape) for shape in job.shapes)
        self.gradients = [torch.full(shape, job.rank + 1.0) for shape in job.shapes]
        self.seconds = job.compute

    def forward(self, signal):
        began = time.monotonic()
        for index, (weight, gradient) in enumerate(zip(self.weights, self.gradients, strict=True)):
            ready = began + self.seconds * (1 - 2 / 3 * index / len(self.weights))
            signal = Layer.apply(signal, weight, gradient, ready)
        sleep_until(began + self.seconds / 3)
        return signal


def take_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.zeros(())).backward()
    return optimizer.step()


def state_of(model, sgd):
    return {"model": model.state_dict(), "sgd": sgd.state_dict()}


def load(model, sgd, state):
    model.load_state_dict(state["model"])
    sgd.load_state_dict(state["sgd"])


def with_gradwire(job, model, sgd):
    import gradwire

    client = gradwire.connect(job.address)
    options = {"workers": None, "step_on": job.step_on, "overlap": job.overlap}
    optimizer = client.optimizer("bench", model, sgd, **options)
    while True:
        result = take_step(model, optimizer)
        yield optimizer.steps, len(result.workers)


def with_ddp(job, model, sgd):
    """torchrun starts every rank again when one dies, and they load the last checkpoint."""
    dist.init_process_group("gloo")
    checkpoint, steps = Path(job.folder, "checkpoint"), 0
    if checkpoint.exists():
        load(model, sgd, state := torch.load(checkpoint, mmap=True))
        steps = state["steps"]
    # The ranks already have the same weights.
    ddp = torch.nn.parallel.DistributedDataParallel(
        model, init_sync=False, gradient_as_bucket_view=True
    )
    while True:
        take_step(ddp, sgd)
        steps += 1
        yield steps, job.workers
        if job.rank == 0 and steps % job.checkpoint_steps == 0:
            torch.save(state_of(model, sgd) | {"steps": steps}, partial := f"{checkpoint}.part")
            os.replace(partial, checkpoint)


def with_torchft(job, model, sgd):
    """Each worker is a replica group. It heals through the process group."""
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    class Tolerant(torchft.DistributedDataParallel):
        """In 0.2.0, the stock hook ends a worker with an AssertionError if an all-reduce fails."""

        @staticmethod
        def _comm_hook(state, bucket):
            state.allreduce(bucket.buffer()).wait()
            (done := torch.futures.Future()).set_result(bucket.buffer())
            return done

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    # A rank that is not beside the dead one in the ring waits for this whole timeout.
    group = torchft.ProcessGroupGloo(timeout=timedelta(seconds=job.gloo_timeout))
    manager = torchft.Manager(
        group,
        load_state_dict=lambda state: load(model, sgd, state),
        state_dict=lambda: state_of(model, sgd),
        min_replica_size=1,
        timeout=timedelta(seconds=30),
        checkpoint_transport=PGTransport(group, timedelta(seconds=10), torch.device("cpu")),
        init_sync=False,
        replica_id=f"worker-{job.rank}",
        lighthouse_addr=job.address,
        hostname="127.0.0.1",
        store_addr="127.0.0.1",
        store_port=store.port,
        rank=0,
        world_size=1,
    )
    ddp = Tolerant(manager, model, gradient_as_bucket_view=True)
    optimizer = torchft.Optimizer(manager, sgd)
    while True:
        take_step(ddp, optimizer)
        yield manager.current_step(), 0 if manager.errored() else manager.num_participants()


SIDES = {"gradwire": with_gradwire, "ddp": with_ddp, "torchft": with_torchft}


def main():
    job = SimpleNamespace(**json.loads(sys.argv[1]), rank=int(os.environ["RANK"]))
    torch.set_num_threads(1)
    model = Model(job)
    sgd = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    with open(Path(job.folder, "steps"), "a", buffering=1) as log:
        for step, batches in SIDES[job.side](job, model, sgd):
            record = {"time": time.monotonic(), "step": step, "batches": batches}
            record |= {"rank": job.rank, "pid": os.getpid()}
            log.write(json.dumps(record | {"weight": model.weights[0].view(-1)[0].item()}) + "\n")


if __name__ == "__main__":
    main()
