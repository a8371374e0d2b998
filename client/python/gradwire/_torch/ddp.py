"""Averages DistributedDataParallel's gradient buckets through a Gradwire server.

`Client.register_ddp_hook` installs this communication hook in place of DDP's own all-reduce.
"""

# DDP inspects the hook's annotations, so this file must not turn them into strings.
import concurrent.futures
import math
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from gradwire._tensors.device import streams
from gradwire._transport.messages import invalid
from gradwire.results import Reduced

Average = Callable[[dict[str, torch.Tensor]], Reduced]
Job = tuple[Callable[[], None], concurrent.futures.Future[None]]


def count_ranks(model: DistributedDataParallel) -> int:
    if not isinstance(model, DistributedDataParallel):
        raise invalid("wrap the model in DistributedDataParallel first, or use client.optimizer")
    return torch.distributed.get_world_size(model.process_group)


def register(model: DistributedDataParallel, average_in_place: Average) -> None:
    """Makes DDP call `average_in_place` with each bucket's gradients, keyed by parameter name."""
    model.register_comm_hook(_Buckets(model, average_in_place), _hook)


class _Buckets:
    """Averages buckets one at a time on a background thread, while the backward pass continues.

    DDP hands the buckets over in the same order on every worker, so the workers' rounds match.
    """

    def __init__(self, model: DistributedDataParallel, average_in_place: Average) -> None:
        # Gradients are named by parameter, not by bucket, because DDP regroups its buckets after
        # the first iteration.
        self._names = {id(tensor): name for name, tensor in model.module.named_parameters()}
        self._average_in_place = average_in_place
        # With this option DDP may never hand over its last bucket, so the hook waits for each one.
        self.may_skip_last = getattr(model, "skip_all_reduce_unused_params", False)
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._pending: list[concurrent.futures.Future[None]] = []
        # A daemon thread, unlike an executor's thread, does not block the exit after Ctrl-C.
        threading.Thread(target=_work, args=[self._jobs], name="gradwire-ddp", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def start(self, bucket: GradBucket) -> None:
        """Queues a bucket to be averaged. It fails too if the bucket before it has failed."""
        names = [self._names[id(parameter)] for parameter in bucket.parameters()]
        buffer = bucket.buffer()
        tensors = dict(zip(names, _gradients_in(bucket), strict=True))
        filled = streams.record(buffer.device)
        earlier = self._pending[-1:]

        # On its own stream, the bucket does not wait for the rest of the backward pass.
        @streams.on_side_stream(buffer.device)
        def average() -> None:
            for future in earlier:
                future.result()
            filled.synchronize()
            closed = self._average_in_place(tensors).round
            # As with DDP's own all-reduce, every worker's GradScaler must see an overflow on any
            # worker. The bucket therefore becomes NaN unless every contribution counted in full.
            if not closed or closed.partial_workers or closed.total_weight < len(closed.workers):
                buffer.fill_(math.nan)
                streams.record(buffer.device).synchronize()

        self._pending.append(concurrent.futures.Future())
        self._jobs.put((average, self._pending[-1]))

    def finish(self) -> None:
        """Waits for all queued buckets, and raises the first error among them."""
        pending, self._pending = self._pending, []
        pending[-1].result()


def _gradients_in(bucket: GradBucket) -> list[torch.Tensor]:
    parameters, buffer = bucket.parameters(), bucket.buffer()
    if not parameters[0].is_complex() or buffer.is_complex():
        return bucket.gradients()
    # For complex parameters the buffer holds two floats per element, but `bucket.gradients()`
    # counts only one.
    return list(torch.split(buffer.view(-1), [2 * each.numel() for each in parameters]))


def _work(jobs: "queue.SimpleQueue[Job | None]") -> None:
    for job, future in iter(jobs.get, None):
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        del job


def _hook(state: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    state.start(bucket)
    # DDP reads no result until it has handed over the last bucket, so earlier buckets can be
    # reported as done at once. Waiting here, rather than inside DDP, preserves the class of an
    # exception, and on the CPU lets Ctrl-C interrupt the wait.
    if bucket.is_last() or state.may_skip_last:
        state.finish()
    averaged: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    averaged.set_result(bucket.buffer())
    return averaged
