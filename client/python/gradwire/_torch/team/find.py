"""Finds out whether a call is a team's, and loads torch.distributed's modules only if it is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from gradwire._services.shards import Shards
from gradwire._tensors.torch_slots import state_of
from gradwire._transport import messages


def team_for(
    shards: Shards, tensors: Any, group: Any = None, known: dict[Any, Any] | None = None
) -> Shards:
    """Returns a team of the ranks of `group`, or of the DTensors' mesh, or else `shards` itself.

    A team that is in `known` is used again, and a new one is added to it.
    """
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return shards
    if isinstance(tensors, torch.nn.Module):
        # FSDP2 may have put whole tensors in place of its DTensors, until `state_dict` is called.
        is_sharded = any(hasattr(type(each), "unshard") for each in tensors.modules())
        tensors = state_of(tensors) if is_sharded or _meshes_of(tensors.parameters()) else {}
    if not isinstance(tensors, Mapping) or not (ranks := _ranks_of(tensors, group)):
        return shards
    from gradwire._torch.team.shards import TeamShards

    known = {} if known is None else known
    if ranks not in known or not known[ranks].is_open:
        known[ranks] = TeamShards(shards, ranks, group)
    # The copy shares the team's channel, and does not keep the tensors alive beyond its own use.
    team: TeamShards = known[ranks].copy()
    team.follow(tensors)
    return team


def _meshes_of(tensors: Any) -> list[Any]:
    meshes = (getattr(each, "device_mesh", None) for each in tensors)
    return [mesh for mesh in meshes if mesh is not None]


def _ranks_of(tensors: Mapping[str, Any], group: Any) -> tuple[int, ...]:
    if group is None:
        largest = max(_meshes_of(tensors.values()), key=lambda mesh: mesh.size(), default=None)
        return () if largest is None else tuple(sorted(largest.mesh.flatten().tolist()))
    if not isinstance(group, dist.ProcessGroup):
        raise messages.invalid(
            f"process_group cannot be a {type(group).__name__}: pass a group that this process is "
            "in, such as torch.distributed.group.WORLD"
        )
    return tuple(dist.get_process_group_ranks(group))
