"""Merges the answers of several shards into the answer that one server would give.

A shard is one of several servers that share a model. `parts` holds one answer for each shard, in
order. Given a single server's answer, each merging function returns it unchanged.
"""

from __future__ import annotations

import collections
import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradwire._transport.interface import Meter
from gradwire.errors import ConflictError
from gradwire.results import GpuMemory, ModelInfo, Outcome, RoundRecord, ServerStatus, Version

# The metadata key that identifies a model's last push, by its worker and request id. The value is
# the same on every shard that the push reached.
PUSH_KEY = "gradwire.push"

# When shards report different outcomes, the caller gets the one that is earliest in this list.
_URGENCY = ["finished", "stale", "late", "not_finite", "skipped", "partial", "accepted", "applied"]


def whole_name(name: str) -> str:
    """Strips the shard suffix from a name: "resnet@1of4" becomes "resnet"."""
    return name.partition("@")[0]


def of_one_push(parts: Sequence[ModelInfo]) -> bool:
    """Returns whether the same push was the last one to reach every part."""
    return len({part.metadata.get(PUSH_KEY) for part in parts}) == 1


def match(parts: Sequence[ModelInfo]) -> bool:
    """Returns whether the parts belong to one version of the model."""
    return of_one_push(parts) and len({part.version.number for part in parts}) == 1


def mix_steps(parts: Sequence[ModelInfo]) -> bool:
    """Returns whether a part lacks steps that another has, and no later version will bring them.

    A part that is only waiting for its next version has the lower number too.
    """
    return of_one_push(parts) and any(
        a.steps < b.steps and a.version.number >= b.version.number for a in parts for b in parts
    )


def shards_differ(parts: Sequence[ModelInfo]) -> ConflictError:
    """Returns the error for parts that do not belong to one version."""
    if of_one_push(parts):
        numbers = ", ".join(str(part.version.number) for part in parts)
        problem = (
            f"are at versions {numbers}: try again between rounds. If one has crashed, a worker "
            "that trains the model will make it catch up"
        )
    else:
        problem = (
            "hold different pushes, probably because one was cut short or two ran at once: push "
            "it again"
        )
    name = whole_name(parts[0].name)
    return ConflictError(f"the shards of model {name!r} {problem}", "SHARDS_DIFFER")


def unstamped(part: ModelInfo) -> ModelInfo:
    """Returns a part's description without the shard suffix and the `PUSH_KEY` metadata."""
    metadata = {key: value for key, value in part.metadata.items() if key != PUSH_KEY}
    return replace(part, name=whole_name(part.name), metadata=metadata)


def model(parts: Sequence[ModelInfo]) -> ModelInfo:
    """Describes the whole model. The shards' epochs and ids are joined with commas."""
    if len(parts) == 1:
        return parts[0]
    return replace(
        unstamped(parts[0]),
        version=Version(
            min(part.version.number for part in parts),
            ",".join(part.version.epoch for part in parts),
        ),
        id=",".join(part.id for part in parts),
        size_bytes=sum(part.size_bytes for part in parts),
        steps=max(part.steps for part in parts),
        kept_versions=sorted(set.intersection(*(set(part.kept_versions) for part in parts))),
    )


def result(parts: Sequence[dict[str, Any]], of_step: bool) -> dict[str, Any]:
    """Merges the outcome, reason and round of steps (if `of_step`) or of all-reduces."""
    if len(parts) == 1:
        return parts[0]
    shard = min(range(len(parts)), key=lambda each: _URGENCY.index(parts[each]["outcome"]))
    outcome: Outcome = parts[shard]["outcome"]
    # These outcomes mean that nothing was counted, so they become PARTIAL if another shard did
    # count the contribution. An all-reduce stays skipped, because it then has no result at all.
    denies = outcome in ("stale", "late") or (of_step and outcome == "skipped")
    if denies and any(each["outcome"] in ("applied", "partial") for each in parts):
        outcome = Outcome.PARTIAL
    reason = parts[shard]["reason"] and f"shard {shard}: {parts[shard]['reason']}"
    return {"outcome": outcome, "reason": reason, "round": _round([p["round"] for p in parts])}


def _round(parts: Sequence[RoundRecord | None]) -> RoundRecord | None:
    """Merges the records of a round. A worker is partial unless every shard counted it in full."""
    if not (rounds := [part for part in parts if part]):
        return None
    workers = sorted({worker for each in rounds for worker in each.workers})
    counted = collections.Counter(
        worker for each in rounds for worker in {*each.workers} - {*each.partial_workers}
    )
    norms = [each.gradient_norm for each in rounds if each.gradient_norm is not None]
    return replace(
        max(rounds, key=lambda each: (each.total_weight, each.number)),
        workers=workers,
        total_weight=min(each.total_weight for each in rounds),
        partial_workers=[worker for worker in workers if counted[worker] < len(parts)],
        gradient_norm=math.hypot(*norms) if norms else None,
        summed_on_arrival=any(each.summed_on_arrival for each in rounds),
        **of_workers(rounds, workers),
    )


def of_workers(rounds: Sequence[RoundRecord], workers: list[str]) -> dict[str, Any]:
    """Merges the shards' weights, norms and outliers of one round. Norms add in squares."""
    if not any(each.norms for each in rounds):
        return {}
    weights, norms = dict.fromkeys(workers, 0.0), dict.fromkeys(workers, 0.0)
    for each in rounds:
        for worker, weight, norm in zip(each.workers, each.weights, each.norms, strict=False):
            weights[worker] = max(weights[worker], weight)
            norms[worker] = math.hypot(norms[worker], norm)
    return {
        "weights": [weights[worker] for worker in workers],
        "norms": [norms[worker] for worker in workers],
        "outliers": sorted({worker for each in rounds for worker in each.outliers}),
    }


def status(parts: Sequence[ServerStatus]) -> ServerStatus:
    """Adds up the shards' statuses. Models and groups are listed per shard, with their suffixes."""
    summed = "limit_bytes", "reserved_bytes", "resident_bytes", "peak_resident_bytes"
    memory = {key: sum(getattr(part.host_memory, key) for part in parts) for key in summed}
    gpus = [part.gpu_memory for part in parts if part.gpu_memory]
    gpu = GpuMemory(
        allocated_bytes=sum(each.allocated_bytes for each in gpus),
        reserved_bytes=sum(each.reserved_bytes for each in gpus),
    )
    models = [each for part in parts for each in part.models]
    groups = [each for part in parts for each in part.groups]
    return replace(
        parts[0],
        threads=sum(part.threads for part in parts),
        open_streams=sum(part.open_streams for part in parts),
        host_memory=replace(parts[0].host_memory, **memory),
        gpu_memory=gpu if gpus else None,
        models=sorted(models, key=lambda each: whole_name(each.model.name)),
        groups=sorted(groups, key=lambda each: whole_name(each.name)),
    )


def meters(whole: Meter | None, shards: int) -> list[Meter | None]:
    """Returns a progress callback for each shard. `whole` gets their sums, one call at a time."""
    if whole is None or shards == 1:
        return [whole] * shards
    lock = threading.Lock()
    moved: dict[int, tuple[int, int]] = {}

    def meter_of(shard: int) -> Meter:
        def report(done: int, total: int) -> None:
            with lock:
                moved[shard] = done, total
                if len(moved) == shards:
                    whole(*map(sum, zip(*moved.values(), strict=True)))

        return report

    return [meter_of(shard) for shard in range(shards)]
