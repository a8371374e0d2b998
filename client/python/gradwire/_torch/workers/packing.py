"""Converts the state of any optimizer to named tensors and back.

Each tensor of the `state_dict` is named after its place, as in "optimizer/state/3/exp_avg". All
else is JSON in one more tensor, so nothing is pickled.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradwire._tensors import extra_state
from gradwire._tensors.torch_slots import local_of
from gradwire._torch.placing import match_strides
from gradwire._torch.server_state import State
from gradwire.errors import ConflictError, InvalidArgumentError, UnsupportedError

_JSON = "optimizer.json"
# A group's settings that belong to the script and its schedulers, even if they change.
_SCRIPTS_OWN = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"}
_ABSENT = object()
# `load_state_dict` moves a parameter's state to its device, and leaves other tensors where they
# are. The JSON lists those others that were on a GPU.
_OF_A_PARAMETER = re.compile(r"optimizer/state/\d+/")
_ON_DEVICE = "gradwire.on_device"


class Packer:
    """Packs and unpacks one optimizer's state.

    Some optimizers keep state in their parameter groups, so a group's entry counts as state once it
    has changed. The other entries are settings, which a restarted script may choose anew.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, has_stepped: bool) -> None:
        self._optimizer = optimizer
        self._first_groups = [_copy_of(group) for group in optimizer.param_groups]
        # Adagrad has state before its first step.
        self._first_state = {} if has_stepped else copy.deepcopy(self.state_dict()["state"])

    def state_dict(self) -> dict[str, Any]:
        """Calls the class's method, because the instance's is redirected to the wrapper."""
        return type(self._optimizer).state_dict(self._optimizer)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Calls the class's method, and keeps the group objects, to which the script may refer."""
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        type(optimizer).load_state_dict(optimizer, saved)
        for group, loaded in zip(groups, map(dict, optimizer.param_groups), strict=True):
            group.clear()
            group.update(loaded)
        optimizer.param_groups = groups

    def pack(self) -> State:
        """Returns the state, which shares the optimizer's own tensors."""
        saved = dict(self.state_dict())
        saved["param_groups"] = [
            self._changes(number, group) for number, group in enumerate(saved["param_groups"])
        ]
        tensors: State = {}
        on_device = []

        def set_aside(name: str, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            tensors.update(_parts_of(name, value.detach()))
            if not (value.is_cpu or _OF_A_PARAMETER.match(name)):
                on_device.append(name)
            return None

        kind = type(self._optimizer).__name__
        rest = _mapped(saved, "optimizer", set_aside)
        if on_device:
            rest[_ON_DEVICE] = on_device
        try:
            text = extra_state.encode(kind, (kind, rest))
        except InvalidArgumentError:
            raise UnsupportedError(self._explain(rest)) from None
        return tensors | {_JSON: torch.frombuffer(bytearray(text), dtype=torch.uint8)}

    def unpack(self, state: State) -> None:
        """Loads packed state. If it is empty, or another optimizer's, the state starts afresh."""
        optimizer, own = self._optimizer, self.state_dict()
        kind, rest = extra_state.decode(_JSON, state[_JSON]) if _JSON in state else ("", {})
        if kind != type(optimizer).__name__:
            self.load_state_dict({**own, "state": copy.deepcopy(self._first_state)})
            return
        on_device = set(rest.pop(_ON_DEVICE, ()))

        def put_back(name: str, otherwise: Any) -> Any:
            value = _tensor_in(state, name, otherwise)
            return value.to(self._numbered(own)[0][1].device) if name in on_device else value

        saved = _mapped(rest, "optimizer", put_back)
        theirs, ours = ([len(g["params"]) for g in each["param_groups"]] for each in (saved, own))
        if theirs != ours:
            raise ConflictError(
                f"the run's {kind} has groups of {theirs} parameters, but this one has {ours}: "
                "build the optimizer with the same parameter groups on every worker",
                "SETTINGS_CONFLICT",
            )
        pairs = zip(own["param_groups"], saved["param_groups"], strict=True)
        saved["param_groups"] = [settings | changes for settings, changes in pairs]
        self._replicate(saved)
        self.load_state_dict(saved)
        self._undo_casts(saved)
        match_strides(optimizer)

    def _changes(self, number: int, group: dict[str, Any]) -> dict[str, Any]:
        first = self._first_groups[number] if number < len(self._first_groups) else {}
        return {
            key: value
            for key, value in group.items()
            if key not in _SCRIPTS_OWN and not _is_same(value, first.get(key, _ABSENT))
        }

    def _numbered(self, saved: dict[str, Any]) -> list[tuple[Any, Any]]:
        """Returns the optimizer's parameters, each with its number in `saved`."""
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        parameters = [each for group in self._optimizer.param_groups for each in group["params"]]
        return list(zip(numbers, parameters, strict=True))

    def _replicate(self, saved: dict[str, Any]) -> None:
        """Makes all the state of a DTensor DTensors, even if its shape differs, as in Adafactor."""
        for number, parameter in self._numbered(saved):
            entries = saved["state"].get(number, {}) if local_of(parameter) is not parameter else {}
            for key, value in entries.items():
                if type(value) is torch.Tensor and value.dim():
                    entries[key] = type(parameter).from_local(value, parameter.device_mesh)

    def _undo_casts(self, saved: dict[str, Any]) -> None:
        """Restores the saved types, because PyTorch casts loaded state to its parameter's type."""
        for number, parameter in self._numbered(saved):
            loaded = self._optimizer.state.get(parameter, {})
            for key, value in saved["state"].get(number, {}).items():
                if isinstance(value, str):
                    loaded[key] = value
                elif torch.is_tensor(cast := loaded.get(key)) and cast.dtype != value.dtype:
                    loaded[key] = value.to(cast.device)

    def _explain(self, rest: Any) -> str:
        culprits = []

        def check(name: str, value: Any) -> None:
            try:
                extra_state.encode(name, value)
            except InvalidArgumentError:
                culprits.append(f"a {type(value).__name__} at {name.removeprefix('optimizer/')!r}")

        _mapped(rest, "optimizer", check)
        culprit = culprits[0] if culprits else "a key"
        return (
            f"the state_dict of {type(self._optimizer).__name__} holds {culprit} "
            "that could reach other workers only as a pickle: make it return tensors, numbers and "
            "strings, in lists and dicts"
        )


def _parts_of(name: str, value: torch.Tensor) -> State:
    """Keeps a sparse tensor exactly as it is, because coalescing would change later sums."""
    if not value.is_sparse:
        return {name: value}
    form = torch.tensor([value.is_coalesced(), *value.shape], device="cpu")
    return {
        f"{name}/indices": value._indices(),
        f"{name}/values": value._values(),
        f"{name}/form": form,
    }


def _tensor_in(state: State, name: str, otherwise: Any) -> Any:
    """Undoes `_parts_of`. In the JSON, None stands in the place of each tensor."""
    if otherwise is not None or (form := state.get(f"{name}/form")) is None:
        return state.get(name, otherwise)
    is_coalesced, *shape = form.tolist()
    parts = state[f"{name}/indices"], state[f"{name}/values"], shape
    return torch.sparse_coo_tensor(*parts, is_coalesced=bool(is_coalesced), check_invariants=True)


def _mapped(value: Any, name: str, convert: Callable[[str, Any], Any]) -> Any:
    """Returns a copy of nested containers, with `convert(name, item)` in place of each item."""
    if isinstance(value, Mapping):
        return {key: _mapped(each, f"{name}/{key}", convert) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(each, f"{name}/{i}", convert) for i, each in enumerate(value))
    return convert(name, value)


def _copy_of(group: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in group.items() if key != "params"}
    return _mapped(settings, "", lambda _, value: value)  # type: ignore[no-any-return]


def _is_same(value: Any, first: Any) -> bool:
    # A value that holds a tensor never counts as the same, because it may have changed in place.
    tensors = []
    _mapped(value, "", lambda _, each: tensors.append(torch.is_tensor(each)))
    return not any(tensors) and (value is first or (type(value) is type(first) and value == first))
