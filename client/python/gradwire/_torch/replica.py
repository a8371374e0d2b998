"""A worker's copy of a model, and the calls that keep it consistent with the server's.

Each `Trainee` owns one `Replica`. A *slot* is a tensor of the module, wrapped with its name, type
and shape. A *restore* is a call that replaces weights or optimizer state on the server.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import xxhash

from gradwire._services import configure, recovery, team_weights, weights_calls
from gradwire._services.options import TrainingOptions
from gradwire._services.puller import Order
from gradwire._services.shards import Shards
from gradwire._tensors.parts import Assembly
from gradwire._tensors.placement import owner_of
from gradwire._tensors.slots import Slot
from gradwire._tensors.torch_slots import TorchSlot, host_copy, local_of
from gradwire._torch import param_groups, server_state
from gradwire._torch.digest import digest_of_all
from gradwire._torch.into_module import IntoModule
from gradwire._torch.module_tensors import IntoTensors, ModuleTensors, run_load_hooks
from gradwire._torch.server_state import Restore, Restored
from gradwire._torch.state_dict import Parameters, digest_of
from gradwire._torch.writes import Writes, is_sent_every_step
from gradwire._transport.interface import Spec
from gradwire._transport.interrupts import UninterruptedWrite
from gradwire._transport.weak_set import WeakSet
from gradwire.errors import ConflictError, Error, InvalidArgumentError, NotFoundError
from gradwire.results import ModelInfo, Version
from gradwire.v1 import reduce_pb2

_ATTEMPTS_TO_START = 8
# What a replica holds until it has created or loaded the model. The server counts from version 1.
_NO_VERSION = ModelInfo(
    name="",
    version=Version(0),
    metadata={},
    tensor_count=0,
    size_bytes=0,
    kept_versions=[],
    steps=0,
    id="",
)
# All open replicas in this process, tracked because several optimizers may share a module.
_open: WeakSet[Replica] = WeakSet()


class Replica:
    """Tracks which version a module holds, and how its tensors differ from the server's.

    `stepped` maps the server's name of each parameter that the optimizer steps to that parameter.
    """

    # True if `start` found weights left by an earlier run, rather than initial weights that were
    # pushed for this run.
    is_of_earlier_run: bool

    def __init__(
        self,
        shards: Shards,
        name: str,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        options: TrainingOptions,
        masks_writes: bool,
    ) -> None:
        self.shards, self.name, self.optimizer, self._options = shards, name, optimizer, options
        # The version that the module holds.
        self.held = _NO_VERSION
        self.tensors = ModuleTensors(module)
        self.writes = Writes(masks_writes, shards)
        # True if the weights arrived compressed, and so differ slightly from their version's.
        self.rounded = False
        # True if a reply was interrupted, which left the weights a mix of two versions.
        self.torn = False
        # The values that the script had put in the tensors that `start` overwrote.
        self.values_before_wrap: dict[str, torch.Tensor] = {}
        # The entries of `values_before_wrap` that came from another replica of the same module.
        self._inherited: dict[str, torch.Tensor] = {}
        # The buffers as the last round left them, for the trainees that keep the run's weights. A
        # forward pass may have changed the module's since.
        self.buffers: dict[str, torch.Tensor] = {}
        # Called after a load or a restore, outside a step, has synced the module with the server.
        self.after_load: Callable[[Replica], None] = lambda _: None
        # The specs of the tensors that the server stores.
        self._layout: dict[str, Spec] = {}
        self._structure: list[object] = []
        self._configured: list[object] = []
        self._layout_may_differ = False
        self._reply: tuple[set[int], Assembly] | None = None
        # The version held after the last restore, and how many restores in a row have led to it.
        # The count goes into the next request id, because a restore need not change the version.
        self._restores: tuple[Version | None, int] = None, 0
        self.refresh()

    @property
    def slots(self) -> dict[str, Slot]:
        return self.tensors.slots

    def start(self, is_first: bool) -> None:
        """Creates the model on the server or loads the existing one, and then configures it.

        `is_first` means that this worker is the model's only member.
        """
        # A worker deletes the model that it has just created if its settings are refused. The model
        # can therefore vanish during this call, once for each such worker.
        for _ in range(0 if self.shards.several else _ATTEMPTS_TO_START - 1):
            with contextlib.suppress(NotFoundError):
                return self._start(is_first)
            self.put_back()
            self.held = _NO_VERSION
        self._start(is_first)

    def put_back(self) -> None:
        """Undoes a failed `start`, giving the module back the values that it had before."""
        for name, values in self.values_before_wrap.items():
            if name not in self._inherited:
                self.tensors.set(name, values)
        self.values_before_wrap = {}

    def _start(self, is_first: bool) -> None:
        options, progress = self._options, self._options.get("progress", False)
        expected, metadata = Version(0), options.get("metadata")
        self._inherited = self._replaced_by_siblings()
        while True:
            pushed = team_weights.push(
                self.shards,
                self.name,
                list(self.slots.values()),
                progress=progress,
                expected=expected,
                metadata=metadata,
                keep_versions=options.get("keep_versions"),
            )
            if pushed.accepted:
                self.held = pushed.model
                self._layout = {name: slot.spec for name, slot in self.slots.items()}
                self.writes.note_current(self.slots.values())
                break
            if self._load_first(progress):
                break
            expected, metadata = self.held.version, self.held.metadata
        self.is_of_earlier_run = self.held.steps > 0 or bool(
            is_first
            and self.values_before_wrap
            and server_state.is_configured(self.shards, self.name)
        )
        self.values_before_wrap |= self._inherited
        try:
            self._configure(options.get("replace", False))
        except Error as error:
            if error.reason and pushed.accepted and self.held.version.number == 1:
                with contextlib.suppress(Error):
                    self.shards.lead(
                        "delete", lambda alone: weights_calls.delete_unless_in_use(alone, self.held)
                    )
            raise
        _open.add(self)

    def close(self) -> None:
        _open.discard(self)
        self.values_before_wrap = {}

    def refresh(self) -> None:
        """Inspects the module and the optimizer again for changed tensors and parameter groups."""
        optimizer = self.optimizer
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        if moved := self.tensors.refresh(parameters, self._layout):
            self._reply, self._layout_may_differ, self._structure = None, True, []
            self.writes.forget_slots()
        if moved or self._structure != param_groups.structure_of(optimizer):
            slots = list(self.slots.values())
            groups, self.stepped = param_groups.parameter_groups(optimizer, slots, self._settings())
            # What a step sends: buffers, paired with None, and the gradients of these parameters.
            self.contributors = [
                (slot, None if is_buffer else self.stepped[slot.spec.name])
                for slot in slots
                if not slot.spec.alias_of
                and ((is_buffer := is_sent_every_step(slot)) or slot.spec.name in self.stepped)
            ]
            self._grouping: list[object] = [
                (list(each.names), each.all_remaining, each.WhichOneof("algorithm"))
                for each in groups
            ]
            self._structure = param_groups.structure_of(optimizer)
            if self.shards.is_team:
                wholes = {name: getattr(s, "whole", s.value) for name, s in self.slots.items()}
                self.shards.follow(wholes, [each for _, each in self.parameters()])

    def update_server(self) -> None:
        """Tells the server about tensors that were added, removed, reshaped or regrouped."""
        self.refresh()
        if self._layout_may_differ:
            self._send_layout()
            self._layout_may_differ = False
        if self._configured != self._grouping:
            self._configure(replace=True)

    def parameters(self) -> Parameters:
        """Returns the optimizer's parameters in order, each with its name on the server."""
        names = {id(slot.value): owner_of(slot.spec) for slot in self.slots.values()}
        groups = self.optimizer.param_groups
        return [(names[id(local_of(each))], each) for group in groups for each in group["params"]]

    def trained(self) -> list[Slot]:
        """Returns the slots of the optimizer's parameters that are not frozen."""
        return [self.slots[name] for name, each in self.stepped.items() if each.requires_grad]

    def digest(self, values: Mapping[str, torch.Tensor] | None = None) -> str:
        """Returns a checksum of the trained parameters, with `values` in place of some."""
        slots = (
            TorchSlot(name, values[name]) if values and (name := slot.spec.name) in values else slot
            for slot in self.trained()
        )
        first, *others = self.shards.gather("digest", digest_of_all(slots))
        return xxhash.xxh3_64_hexdigest(repr([first, *others]).encode()) if others else first

    def foreign_parameter_ids(self) -> set[int]:
        """Returns the ids of the parameters that another wrapped optimizer steps, and not ours."""
        theirs = {id(local_of(p)) for other in self._siblings() for p in other.stepped.values()}
        return theirs and theirs - {id(local_of(each)) for each in self.stepped.values()}

    def shares_tensors(self) -> bool:
        """Returns whether another wrapped optimizer's module has any of these tensors."""
        theirs = {id(slot.value) for other in self._siblings() for slot in other.slots.values()}
        return bool(theirs) and any(id(slot.value) in theirs for slot in self.slots.values())

    def is_stored(self, slot: Slot) -> bool:
        """Returns whether the server has a tensor with this slot's name, type and shape."""
        known = self._layout.get(slot.spec.name)
        return bool(known and known.dtype == slot.spec.dtype and known.shape == slot.spec.shape)

    def written(self) -> list[Slot]:
        """Returns the tensors that the script has changed, except buffers that every step sends."""
        return self.writes.find(self.slots.values())

    def keep_buffers(self) -> None:
        """Copies the module's buffers to `buffers`. Call it while they are the run's."""
        self.buffers = {
            slot.spec.name: host_copy(slot.value)
            for slot, parameter in self.contributors
            if parameter is None
        }

    def reply_destination(self) -> Assembly:
        """Returns the destination that writes a step's reply into the module, reusing the last."""
        foreign = self.foreign_parameter_ids()
        if self._reply is None or self._reply[0] != foreign:
            destination = IntoTensors(self.tensors, False, foreign)
            self._reply = foreign, Assembly(destination, len(self.shards), rows_as_dense=True)
        return self._reply[1]

    def note_filled(
        self,
        destination: Any,
        model: ModelInfo,
        rounded: bool,
        checksums: dict[int, int] | None = None,
    ) -> None:
        """Records that `destination` has filled the module with the version in `model`.

        `checksums` are those that the transport found meanwhile.
        """
        self.held, self.rounded, self.torn = model, rounded, False
        if self.tensors.extras or destination.reshaped:
            self._layout |= {spec.name: spec for spec in destination.specs}
            self.refresh()
            # Setting extra state runs the script's code, which may have changed any tensor.
            checksums = None
        self.writes.note_current(map(self.slots.__getitem__, destination.filled), checksums)

    def load(self, replaced: dict[str, torch.Tensor] | None = None, **fields: Any) -> bool:
        """Pulls the model into the module. `fields` are options of `Order`.

        Returns False if nothing was loaded, because the version `have` is still the newest. If
        `replaced` is given, it receives the old values of the tensors that change.
        """
        self.refresh()
        weights = IntoTensors(self.tensors, True, self.foreign_parameter_ids(), replaced)
        if self.torn:
            fields.pop("have", None)
        fields.setdefault("reunite", functools.partial(recovery.undo_crash, self.held.version))
        order = Order(self.name, model_id=self.held.id, trains=True, **fields)
        with (write := UninterruptedWrite(self.held.version.number or None)):
            try:
                model = team_weights.pull(self.shards, order, weights, write)
            finally:
                self.torn |= bool(write.mixed)
            if weights.specs is None:
                self.held = model
                return False
            self._layout = {spec.name: spec for spec in weights.specs}
            self._layout_may_differ = True
            self.note_filled(weights, model, bool(order.encoding))
            self._note_load()
        return True

    def take(self, model: ModelInfo, values: dict[str, torch.Tensor]) -> None:
        """Like `load`, but for a version whose tensors have already been fetched into `values`."""
        foreign = self.foreign_parameter_ids()
        ours = {name: slot for name, slot in self.slots.items() if id(slot.value) not in foreign}
        if any(
            name not in values
            or (not slot.spec.is_buffer and slot.value.shape != values[name].shape)
            for name, slot in ours.items()
            if not self.tensors.is_extra(name)
        ):
            raise ConflictError(
                f"model {self.name!r} on the server now has different tensors from this worker's "
                "module: build the same model on every worker",
                "TENSOR_MISMATCH",
            )
        with (write := UninterruptedWrite(self.held.version.number)):
            write.begin(model.version.number)
            for name in ours.keys() & values.keys():
                self.tensors.set(name, values[name])
            write.note_whole()
            self.held, self.rounded, self.torn = model, False, False
            self.refresh()
            self.writes.note_current(self.slots[name] for name in ours)
            self._note_load()

    def restore(self, order: Restore, kind: str, retry: bool = True) -> Restored:
        """Sends a restore to the server, and updates `held` if the server accepts it.

        The request id is derived from `kind` and the held version. When several workers make the
        same kind of change to the same version, the server therefore applies it only once.
        """
        version, count = self._restores
        count = count if version == self.held.version else 0
        key = repr((kind, self.held.version, count)).encode()
        order.request_id = f"restore-{xxhash.xxh3_128_hexdigest(key)}"
        restored = server_state.restore(self.shards, self.name, order, retry)
        if restored.model:
            self.held = restored.model
            self._restores = self.held.version, count + 1
        return restored

    def restore_checkpoint(self, order: Restore) -> Restored:
        """Restores a checkpoint. Workers that send identical checkpoints share one request id."""
        parameters = [slot for slot in order.values if slot.spec.name in self.stepped]
        kind = repr((digest_of_all(parameters), digest_of(order.state or {}), order.steps))
        if (restored := self.restore(order, kind)).model and order.values:
            self.writes.note_current(order.values)
            self.after_load(self)
        return restored

    def _note_load(self) -> None:
        run_load_hooks(self.tensors.module)
        self.after_load(self)

    def _load_first(self, progress: Any) -> bool:
        """Loads the existing model at the start, and keeps the values that this overwrites.

        Returns False if the model must be pushed again, in the form that training needs.
        """
        try:
            self.load(self.values_before_wrap, progress=progress)
        except InvalidArgumentError as error:
            # A model that was pushed as a `state_dict()` may have lost its weight ties, or been
            # changed by hooks. If it has not been trained yet, load it as `load_state_dict` would.
            order = Order(self.name, progress=progress, trains=True)
            if error.reason != "TENSOR_MISMATCH" or self.shards.lead(
                "steps", lambda alone: next(weights_calls.watch(alone, self.name)).steps
            ):
                raise
            into = IntoModule(
                self.tensors.module, fill_all=True, convert=False, dtensors=self.shards.is_team
            )
            self.held = team_weights.pull(self.shards, order, into)
            self.refresh()
            return False
        before, slots = self.values_before_wrap, self.slots
        own = [
            name
            for name, was in before.items()
            if was.shape != (now := slots[name].value).shape or not was.equal(now.cpu())
        ]
        self.values_before_wrap = {
            name: before[name] if name in before else host_copy(slots[name].value)
            for name in dict.fromkeys(itertools.chain(*self.shards.gather("replaced", own)))
        }
        # A model that was pushed from a dict or a file does not mark which tensors are buffers.
        return all(
            self._layout[name].is_buffer
            for name, slot in self.slots.items()
            if slot.spec.is_buffer and name in self._layout
        )

    def _siblings(self) -> Iterable[Replica]:
        """Returns this process's open replicas of other models, which may share this module."""
        return [other for other in _open if other.name != self.name]

    def _replaced_by_siblings(self) -> dict[str, torch.Tensor]:
        """Returns the script's values of the tensors that another replica's `start` overwrote."""
        theirs = {
            id(other.slots[name].value): values
            for other in self._siblings()
            for name, values in list(other.values_before_wrap.items())
        }
        return {
            name: theirs[id(s.value)] for name, s in self.slots.items() if id(s.value) in theirs
        }

    def _send_layout(self) -> None:
        """Updates the server's model if the module has added, removed or reshaped tensors."""
        slots = list(self.slots.values())
        specs = {slot.spec.name: slot.spec for slot in slots}
        changed = [s for s in slots if not _is_stored_as(s.spec, specs, self._layout)]
        removed = self._layout.keys() - specs.keys()
        if not (changed or removed):
            return
        # A partial push that sends only some names of a tied tensor would break the tie.
        tied = {
            name
            for s in (*specs.values(), *self._layout.values())
            if s.alias_of
            for name in (s.name, s.alias_of)
        }
        whole = bool(removed) or any(slot.spec.name in tied for slot in changed)
        phase = reduce_pb2.PHASE_UNSPECIFIED
        order = Restore(phase, self.held.version, slots if whole else changed, whole)
        if not self.restore(order, repr([each.spec for each in changed])).model:
            raise ConflictError(
                f"this worker has added, removed or reshaped tensors of model {self.name!r}, which "
                f"has moved on from version {self.held.version.number}: make the same change on "
                "every worker after the same step",
                "SETTINGS_CONFLICT",
            )
        self._layout = specs

    def _settings(self) -> list[reduce_pb2.ParameterGroup]:
        param_groups.check_supported(self.optimizer)
        return param_groups.current_settings(self.optimizer)

    def _training(self) -> reduce_pb2.Training:
        slots = list(self.slots.values())
        groups, _ = param_groups.parameter_groups(self.optimizer, slots, self._settings())
        return configure.training_of(self._options, groups)

    def _configure(self, replace: bool) -> None:
        training = self._training()
        self.shards.lead(
            "configure", lambda alone: configure.configure(alone, self.name, training, replace)
        )
        self._configured = self._grouping


def _is_stored_as(spec: Spec, ours: dict[str, Spec], theirs: dict[str, Spec]) -> bool:
    """Returns whether the server's specs, `theirs`, have this tensor's type, shape and ties.

    It does not matter which name of a tied tensor holds the bytes, and a model from a file may have
    only one of the names.
    """
    if (known := theirs.get(spec.name) or theirs.get(spec.alias_of)) is None:
        return False
    our_owner, their_owner = theirs.get(owner_of(spec)), ours.get(owner_of(known))
    return (
        (known.dtype, known.shape) == (spec.dtype, spec.shape)
        and (our_owner is not None and owner_of(our_owner) == owner_of(known))
        and (their_owner is not None and owner_of(their_owner) == owner_of(spec))
    )
