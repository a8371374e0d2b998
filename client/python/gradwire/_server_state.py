"""The server's optimizer state, to and from the form of `torch.optim.Optimizer.state_dict()`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gradwire import _messages
from gradwire._parts import Assembly, cut
from gradwire._placement import NewTensors
from gradwire._pull import model_replaced
from gradwire._shards import Shards
from gradwire._tensors import new_slot, slots_of
from gradwire._transport import Spec, Upload
from gradwire.errors import ConflictError
from gradwire.results import ModelInfo
from gradwire.v1 import reduce_pb2

# Beside "state", where torch.optim ignores it: the float32 weights of 16-bit parameters.
MASTER_WEIGHTS = "master_weights"


def fetch(
    shards: Shards, model: ModelInfo, module: torch.nn.Module, local: torch.optim.Optimizer
) -> dict[str, Any]:
    found = NewTensors(lambda spec: new_slot(spec, "torch"))
    assembly, kind = Assembly(found, len(shards)), reduce_pb2.GetOptimizerStateResponse

    def fetch_part(shard: int) -> ModelInfo:
        connection, place = shards[shard], assembly.placement(shard)
        upload = Upload(
            reduce_pb2.GetOptimizerStateRequest(model=shards.name_on(shard, model.name))
        )
        response = connection.retry(
            lambda: connection.exchange("Reduce/GetOptimizerState", upload, kind, place)
        )
        part: ModelInfo = _messages.result_of(response.model)
        return part

    if shards.at_one_version(fetch_part).id != model.id:
        raise model_replaced(model.name)
    assembly.check_same_tensors("their optimizer state")
    numbers = {name: number for number, (name, _) in enumerate(_parameters(module, local))}
    saved: dict[str, Any] = {"state": {}, "param_groups": local.state_dict()["param_groups"]}
    for name, value in (found.tensors or {}).items():
        key, parameter = name.split("/", 1)
        if key == "master" and parameter in numbers:
            saved.setdefault(MASTER_WEIGHTS, {})[numbers[parameter]] = value
        elif parameter in numbers:
            state = saved["state"].setdefault(numbers[parameter], {})
            state[key] = value.float() if key == "step" else value
    return saved


def send(
    shards: Shards,
    model: ModelInfo,
    module: torch.nn.Module,
    local: torch.optim.Optimizer,
    saved: Mapping[str, Any],
) -> bool:
    """False, and nothing is changed, if the model is no longer at that version."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise _messages.invalid("an optimizer's state has 'state' and 'param_groups': give its own")
    theirs, ours = (
        [len(group["params"]) for group in g] for g in (saved["param_groups"], local.param_groups)
    )
    if theirs != ours:
        raise _messages.invalid(
            f"the state has groups of {theirs} parameters, and this optimizer of {ours}: "
            "build it as the one that was saved"
        )
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    tensors = {}
    for number, (name, parameter) in zip(numbers, _parameters(module, local), strict=True):
        wide = torch.promote_types(parameter.dtype, torch.float32)
        master = saved.get(MASTER_WEIGHTS, {}).get(number)
        for key, value in {**saved["state"].get(number, {}), "master": master}.items():
            if value is not None:
                dtype = torch.int64 if key == "step" else wide
                tensors[f"{key}/{name}"] = torch.as_tensor(value).to(dtype)
    slots, kind = slots_of(tensors, tie_dicts=False), reduce_pb2.SetOptimizerStateResponse

    def send_part(shard: int) -> bool:
        header = reduce_pb2.SetOptimizerStateHeader(
            model=shards.name_on(shard, model.name),
            expected=shards.version_on(shard, model.version),
        )
        parts = cut(slots, shard, len(shards), _parameter_of)
        upload, connection = (
            Upload(reduce_pb2.SetOptimizerStateRequest(header=header), parts),
            shards[shard],
        )
        return connection.retry(
            lambda: connection.exchange("Reduce/SetOptimizerState", upload, kind)
        ).accepted

    if any(accepted := shards.each(send_part)) and not all(accepted):
        raise ConflictError(
            f"a round of model {model.name!r} closed meanwhile, so only some shards took the "
            "optimizer's state: call pull, and load it again while no worker steps",
            "SHARDS_DIFFER",
        )
    return accepted[0]


def _parameter_of(state: Spec) -> str | None:
    """None for a step count, which every shard keeps."""
    key, parameter = state.name.split("/", 1)
    return None if key == "step" else parameter


def _parameters(module: torch.nn.Module, local: torch.optim.Optimizer) -> list[tuple[str, Any]]:
    names = {id(slot.value): slot.spec.alias_of or slot.spec.name for slot in slots_of(module)}
    return [(names[id(each)], each) for group in local.param_groups for each in group["params"]]
