"""Puts received tensors, which are contiguous and on the host, where their users expect them."""

from __future__ import annotations

import copy
from typing import Any

import torch


def with_strides_of(value: Any, parameter: torch.Tensor) -> Any:
    """Returns a gradient or an optimizer's state with its parameter's strides, if it has its shape.

    Fused optimizers pair elements by their place in memory. On the CPU they do not check strides.
    """
    if parameter.is_contiguous() or not torch.is_tensor(value) or value.is_sparse:
        return value
    if value.shape != parameter.shape or value.stride() == parameter.stride():
        return value
    return torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def match_strides(optimizer: torch.optim.Optimizer) -> None:
    """Gives each parameter's state the parameter's strides."""
    for owner, entries in optimizer.state.items():
        if torch.is_tensor(owner) and isinstance(entries, dict):
            entries.update({key: with_strides_of(each, owner) for key, each in entries.items()})


def on_devices_of(value: Any, like: Any) -> Any:
    """Returns nested containers, with each tensor on the device of its counterpart in `like`."""
    if torch.is_tensor(value) and torch.is_tensor(like):
        return value.to(like.device)
    if isinstance(value, dict) and isinstance(like, dict):
        moved = copy.copy(value)
        moved.update({key: on_devices_of(each, like.get(key)) for key, each in value.items()})
        return moved
    if type(value) in (list, tuple) and isinstance(like, list | tuple) and like:
        # A list that has grown keeps its new items where its last one was.
        last = len(like) - 1
        return type(value)(on_devices_of(each, like[min(i, last)]) for i, each in enumerate(value))
    return value
