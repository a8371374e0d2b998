"""Converts optimizer state between torch.optim's format and the protocol's named tensors.

The protocol names each tensor "KEY/PARAMETER", such as "exp_avg/fc.weight". `RemoteState` is the
main user of this module.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from gradwire._tensors.convert import slots_of
from gradwire._tensors.torch_slots import local_of
from gradwire._torch.digest import digest_of_all
from gradwire._torch.placing import match_strides
from gradwire._torch.server_state import State
from gradwire._transport import messages

# The `state_dict` key for the float32 master weights of 16-bit parameters. It is a top-level key
# beside "state", where torch.optim ignores it.
MASTER_WEIGHTS = "master_weights"
# The server has two kinds of state that torch.optim lacks. This maps each to its top-level key in a
# `state_dict`. With topk, "unpublished" has the changes that the model has yet to get.
_BESIDE = {"master": MASTER_WEIGHTS, "unpublished": "unpublished_changes"}
_PREFIXES_BESIDE = tuple(f"{key}/" for key in _BESIDE)
# The keys of a parameter's state that the server stores. Any other key belongs to the script, and
# stays in the local optimizer.
_SERVERS_KEYS = frozenset(
    (
        "step",
        "momentum_buffer",
        "exp_avg",
        "exp_avg_sq",
        "max_exp_avg_sq",
        "square_avg",
        "grad_avg",
        "sum",
    )
)

# The optimizer's parameters in its own order, each with its name on the server.
Parameters = list[tuple[str, torch.Tensor]]


@dataclasses.dataclass
class Saved:
    """Optimizer state that a script has loaded."""

    state: State
    # The run's step count and a checksum of its trained parameters, at the time when the state was
    # saved. Each is None if it is unknown.
    steps: int | None
    weights: str | None = None


class LocalState:
    """Manages a temporary copy of the server's state inside the local optimizer's `state`."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._masters: State = {}
        self._marks: list[object] = []
        # The checksum of the copy as it was fetched. None while there is no copy.
        self.digest: str | None = None

    def fill(self, state: State, parameters: Parameters) -> None:
        """Replaces the copy with `state`, which was fetched from the server."""
        self.drop()
        by_name = dict(parameters)
        for name, value in state.items():
            key, owner = name.split("/", 1)
            if key in _BESIDE:
                self._masters[name] = value
            elif owner in by_name:
                self._optimizer.state[by_name[owner]][key] = (
                    value.float() if key == "step" else value
                )
        match_strides(self._optimizer)
        self.digest, self._marks = digest_of(state := self.read(parameters)), _marks_of(state)

    def drop(self) -> None:
        """Removes the copy, but keeps the entries that the script has added under its own keys."""
        self.digest, self._masters = None, {}
        for owner, entries in list(self._optimizer.state.items()):
            if isinstance(owner, torch.Tensor):
                for key in entries.keys() & _SERVERS_KEYS:
                    del entries[key]
                if not entries:
                    del self._optimizer.state[owner]

    def read(self, parameters: Parameters) -> State:
        """Returns the copy's current contents, under the protocol's names."""
        entries = [self._optimizer.state.get(parameter, {}) for _, parameter in parameters]
        masters = [
            {key: self._masters.get(f"{key}/{name}") for key in _BESIDE} for name, _ in parameters
        ]
        return _flatten(parameters, entries, masters)

    def is_unmodified_copy(self, state: State) -> bool:
        """Returns whether `state` has the copy's own tensors, unmodified since `fill`."""
        return _marks_of(state) == self._marks

    def is_edited(self, parameters: Parameters) -> bool:
        """Returns whether the script has changed the copy."""
        return self.digest is not None and digest_of(self.read(parameters)) != self.digest

    def move_to_devices(self, parameters: Parameters) -> None:
        """Puts the copy where torch.optim would keep it. That does not count as a modification."""
        misplaced = []
        for group in self._optimizer.param_groups:
            steps_on_device = group.get("fused") or group.get("capturable")
            keys = _SERVERS_KEYS if steps_on_device else _SERVERS_KEYS - {"step"}
            for owner in group["params"]:
                entries = self._optimizer.state.get(owner, {})
                misplaced += [
                    (entries, key, owner.device)
                    for key in entries.keys() & keys
                    if torch.is_tensor(entries[key]) and entries[key].device != owner.device
                ]
        # This runs whenever the script looks at `state`, and usually has nothing to move.
        if not misplaced:
            return
        was_unmodified = self.is_unmodified_copy(self.read(parameters))
        for entries, key, device in misplaced:
            entries[key] = entries[key].to(device)
        if was_unmodified:
            self._marks = _marks_of(self.read(parameters))

    def to_state_dict(self, parameters: Parameters, steps: int, weights: str) -> dict[str, Any]:
        """Returns the copy in torch.optim's format. `weights` is a checksum of the parameters."""
        numbers = {id(parameter): number for number, (_, parameter) in enumerate(parameters)}
        saved: Any = collections.OrderedDict(
            state={
                numbers[id(owner)] if isinstance(owner, torch.Tensor) else owner: copy.copy(entries)
                for owner, entries in self._optimizer.state.items()
            },
            param_groups=[
                _settings_in(group) | {"params": [numbers[id(each)] for each in group["params"]]}
                for group in self._optimizer.param_groups
            ],
        )
        for number, (name, _) in enumerate(parameters):
            for key, place in _BESIDE.items():
                if (master := self._masters.get(f"{key}/{name}")) is not None:
                    saved.setdefault(place, {})[number] = master
        # As in a module's `state_dict`, the metadata is an attribute, so that it is saved without
        # adding a key.
        saved._metadata = {"steps": steps, "weights": weights}
        return saved  # type: ignore[no-any-return]

    def keep_own_entries(self, saved: Mapping[str, Any], parameters: Parameters) -> None:
        """Replaces the local `state` with the entries of `saved` that the server does not store."""
        owners = dict(zip(_numbers_in(saved), (each for _, each in parameters), strict=True))
        self._optimizer.state.clear()
        for number, entries in saved["state"].items():
            if number not in owners:
                self._optimizer.state[number] = entries
            elif own := {k: v for k, v in entries.items() if k not in _SERVERS_KEYS}:
                self._optimizer.state[owners[number]] = own


def from_state_dict(
    saved: Mapping[str, Any],
    metadata: Mapping[str, Any],
    optimizer: torch.optim.Optimizer,
    parameters: Parameters,
) -> Saved:
    """Checks that a saved `state_dict` fits the optimizer, and converts it for the server."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise messages.invalid(
            "an optimizer's state must have the keys 'state' and 'param_groups': pass the result "
            "of the optimizer's state_dict()"
        )
    theirs, ours = (
        [len(group["params"]) for group in g]
        for g in (saved["param_groups"], optimizer.param_groups)
    )
    if theirs != ours:
        raise messages.invalid(
            f"the state has groups of {theirs} parameters, but this optimizer has {ours}: "
            "build the optimizer with the same parameter groups as the one that was saved"
        )
    numbers = _numbers_in(saved)
    state = _flatten(
        parameters,
        [saved["state"].get(number, {}) for number in numbers],
        [{key: saved.get(at, {}).get(number) for key, at in _BESIDE.items()} for number in numbers],
    )
    return Saved(state, metadata.get("steps", steps_in(state)), metadata.get("weights"))


def steps_in(state: State) -> int | None:
    """Returns the highest step count in the state, or None if there is none, as with SGD."""
    counts = [int(v) for k, v in state.items() if k.startswith("step/") and v.numel() == 1]
    return max(0, *counts) if counts else None


def digest_of(state: State) -> str:
    """Returns a checksum of the state. It omits master weights, which a framework may drop."""
    moments = {
        name: value for name, value in state.items() if not name.startswith(_PREFIXES_BESIDE)
    }
    return digest_of_all(slots_of(moments, tie_dicts=False, dtensors=True))


def settings_of(groups: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [copy.deepcopy(_settings_in(group)) for group in groups]


def _marks_of(state: State) -> list[object]:
    """Returns each moment's address and version counter, which identify it without reading it."""
    moments = (
        value for name, value in state.items() if not name.startswith(("step/", *_PREFIXES_BESIDE))
    )
    return [(local_of(each).data_ptr(), each.is_inference() or each._version) for each in moments]


def _settings_in(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _numbers_in(saved: Mapping[str, Any]) -> list[Any]:
    return [number for group in saved["param_groups"] for number in group["params"]]


def _flatten(parameters: Parameters, entries: list[Any], masters: list[Any]) -> State:
    """Names each parameter's state as the protocol does, and converts it to the server's types."""
    state = {}
    for (name, parameter), found, master in zip(parameters, entries, masters, strict=True):
        if not (parameter.is_floating_point() or parameter.is_complex()):
            continue
        wide = parameter.dtype if parameter.element_size() >= 4 else torch.float32
        for key, value in {**found, **master}.items():
            if value is not None and (key in _SERVERS_KEYS or key in _BESIDE):
                dtype = torch.int64 if key == "step" else wide
                tensor = value if torch.is_tensor(value) else torch.as_tensor(value, device="cpu")
                state[f"{key}/{name}"] = _dense(tensor.detach()).to(dtype)
    return state


def _dense(value: torch.Tensor) -> torch.Tensor:
    """SGD's momentum is sparse if the gradients are, and the server keeps it dense."""
    return value.to_dense() if value.is_sparse else value
