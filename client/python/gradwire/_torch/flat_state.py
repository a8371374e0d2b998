"""Converts a local optimizer's state to and from a flat dict of named tensors.

`Client.average_optimizer_state` all-reduces that dict.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from gradwire._torch.placing import match_strides


def flatten(optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    """Returns the state under names like "3.exp_avg", numbering parameters like `state_dict()`."""
    return {
        # Step counts are sent as integers, of which an all-reduce takes the maximum. Their mean
        # might not be a whole number.
        f"{number}.{key}": value.to(torch.int64) if key == "step" else value
        for number, parameter in enumerate(_parameters(optimizer))
        for key, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, torch.Tensor)
    }


def load(optimizer: torch.optim.Optimizer, tensors: Mapping[str, torch.Tensor]) -> None:
    """Writes tensors that are named as in `flatten` back into the optimizer's state."""
    saved = optimizer.state_dict()
    states = saved["state"] = {number: dict(state) for number, state in saved["state"].items()}
    for name, value in tensors.items():
        number, key = name.split(".", 1)
        states.setdefault(int(number), {})[key] = value.float() if key == "step" else value
    # `load_state_dict` moves each tensor to its parameter's device. It also replaces
    # `param_groups`, which schedulers may refer to, so the original list is put back.
    groups = optimizer.param_groups
    optimizer.load_state_dict(saved)
    optimizer.param_groups = groups
    match_strides(optimizer)


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
