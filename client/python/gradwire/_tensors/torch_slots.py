"""Wraps PyTorch tensors and modules as slots, whose bytes the transport can read or fill.

Contiguous CPU tensors are read and filled in place, and `device` moves those on a GPU in packs.
Other tensors go through a copy on the host.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from gradwire._tensors import extra_state
from gradwire._tensors.device import packed
from gradwire._tensors.device.runs import Run, whole
from gradwire._tensors.slots import ScatteredRun, Slot
from gradwire._transport import dtypes
from gradwire._transport.interface import Divisible, Encoded, Source, Spec
from gradwire.errors import InvalidArgumentError

NOT_FOR_DTENSORS = "is a DTensor, which this call does not take: call full_tensor()"
_PLAIN = {torch.Tensor, torch.nn.Parameter}
_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


class TorchSlot:
    """Implements `Slot` for a dense PyTorch tensor on any device."""

    def __init__(self, name: str, value: torch.Tensor, is_buffer: bool = False) -> None:
        _check_dense(name, value)
        self.value = value
        type_number = dtypes.number_of(str(value.dtype).removeprefix("torch."), name)
        self.spec = Spec(name, type_number, tuple(value.shape), "", is_buffer)
        self.address = value.data_ptr() if _is_plain(value) and value.numel() else 0
        # This keeps the memory alive even if the script assigns to `value.data`.
        self._owner = value.detach() if self.address else None
        self._memory: memoryview | None = None

    @property
    def _in_place(self) -> memoryview | None:
        if self._memory is None and self._owner is not None:
            self._memory = _memory_of(self._owner)
        return self._memory

    @staticmethod
    def note_filled(targets: Sequence[TorchSlot]) -> None:
        # Autograd did not see the write. This makes it refuse a graph built on the old values.
        torch.autograd.graph.increment_version([target.value for target in targets])

    def identity(self) -> Hashable:
        value = self.value
        flags = value.dtype, value.device, value.is_conj(), value.is_neg()
        return value.data_ptr(), self.spec.shape, value.stride(), flags

    def part(self, first: int, stop: int) -> Slot:
        return part_of(self.spec.name, self.value, first, stop)

    def run(self) -> Run:
        return whole(self.value)

    def read(self) -> memoryview:
        return self._in_place or _memory_of(self._new_plain().copy_(self.value.detach()))

    def open(self) -> memoryview:
        return self._in_place or _memory_of(self._new_plain())

    def commit(self, memory: memoryview) -> None:
        if self.address:
            self.note_filled([self])
            return
        with torch.inference_mode(self.value.is_inference()):
            plain = torch.frombuffer(memory, dtype=self.value.dtype)
            self.value.detach().copy_(plain.view(self.spec.shape))

    def _new_plain(self) -> torch.Tensor:
        return torch.empty(self.spec.shape, dtype=self.value.dtype, device="cpu")


class ShardSlot(TorchSlot):
    """A slot for this rank's shard of the DTensor `whole`. Only a team can move it."""

    def __init__(self, name: str, whole: torch.Tensor, is_buffer: bool = False) -> None:
        super().__init__(name, local_of(whole), is_buffer)
        self.whole = whole

    def identity(self) -> Hashable:
        # An empty shard must be tied as the other ranks' shards are.
        memory = self.value.untyped_storage().data_ptr() or id(self.whole)
        return memory, self.value.storage_offset(), self.whole.shape, self.value.dtype


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's shard of a DTensor, which is always the same object, or else `tensor`."""
    return getattr(tensor, "_local_tensor", tensor)


def slot_of(name: str, value: torch.Tensor, is_buffer: bool = False) -> TorchSlot:
    """Returns a slot for a tensor, or for this rank's shard of a DTensor."""
    return (TorchSlot if local_of(value) is value else ShardSlot)(name, value, is_buffer)


class Gradient:
    """A source for a parameter's gradient during one step. It reuses the parameter's spec."""

    __slots__ = "address", "spec", "value"

    def __init__(self, spec: Spec, value: torch.Tensor) -> None:
        self.spec, self.value = spec, value
        self.address = value.data_ptr() if _is_plain(value) else 0

    def part(self, first: int, stop: int) -> Source:
        return part_of(self.spec.name, self.value, first, stop)

    def run(self) -> Run:
        return whole(self.value)

    def read(self) -> memoryview:
        value = self.value
        return _memory_of(value) if _is_plain(value) else TorchSlot(self.spec.name, value).read()


def part_of(name: str, value: torch.Tensor, first: int, stop: int) -> Slot:
    """Returns a slot for the elements [first, stop) of `value`, in row-major order."""
    if value.is_contiguous():
        return TorchSlot(name, value.detach().view(-1)[first:stop])
    return ScatteredRun(functools.partial(TorchSlot, name), value.detach(), first, stop)


def gradient_of(parameter: Slot, value: torch.Tensor) -> Divisible | None:
    """Returns a source for `value.grad`, or None if there is none.

    `parameter` is `value`'s slot.
    """
    if (gradient := value.grad) is None:
        return None
    if isinstance(parameter, ShardSlot):
        whole: Any = parameter.whole
        gradient = local_of(gradient.redistribute(placements=whole.placements))  # type: ignore[attr-defined]
    if (
        gradient.dtype is value.dtype
        and gradient.shape == parameter.spec.shape
        and gradient.layout is torch.strided
    ):
        return Gradient(parameter.spec, gradient)
    return TorchSlot(parameter.spec.name, gradient)


def fingerprint(module: torch.nn.Module) -> list[object]:
    """Returns a value that changes when one of the module's tensors is added, replaced or moved.

    Comparing fingerprints is faster than calling `state_of`.
    """
    # The list is flat, because a tuple for each tensor would keep the cycle collector busy.
    marks: list[object] = []
    modules: list[Any] = [module]
    for each in modules:
        if each is None:
            continue
        modules += each._modules.values()
        for tensors in each._parameters, each._buffers:
            for name, tensor in tensors.items():
                if tensor is not None and tensor.layout is torch.strided:
                    local = tensor if type(tensor) in _PLAIN else local_of(tensor)
                    marks += name, id(local), local.data_ptr(), local.dtype
                    marks += local.shape
                    marks += local.stride()
    return marks


def new_slot(spec: Spec, device: Any) -> TorchSlot:
    if (dtype := getattr(torch, name := dtypes.name_of(spec), None)) is None:
        raise InvalidArgumentError(
            f"tensor {spec.name!r} is {name}, which this PyTorch lacks: upgrade PyTorch",
            "INVALID_TENSOR",
        )
    return TorchSlot(spec.name, torch.empty(spec.shape, dtype=dtype, device=device))


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Returns the module inside any DistributedDataParallel or DataParallel wrappers."""
    while isinstance(inner := getattr(module, "_orig_mod", module), _PARALLEL):
        module = inner.module
    return module


def plain_name(key: str) -> str:
    """Returns a `state_dict()` key without the prefixes that torch.compile adds."""
    return key.replace("_orig_mod.", "")


def state_of(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the module's `state_dict()`, with the keys it has without torch.compile or DDP."""
    entries = unwrapped(module).state_dict(keep_vars=True)
    return {plain_name(key): value for key, value in entries.items()}


def slot_of_entry(name: str, value: Any, at_least: int = 0) -> TorchSlot:
    """Returns a slot for one entry of a module's `state_dict()`.

    Extra state that is not a tensor is encoded as JSON, and padded to `at_least` bytes or more.
    """
    is_extra = name.endswith(extra_state.KEY)
    if isinstance(value, torch.Tensor):
        # Extra state is a buffer only if it is floating point. Other types often hold packed bytes,
        # which rounds must not combine.
        is_buffer = (
            value.is_floating_point() if is_extra else not isinstance(value, torch.nn.Parameter)
        )
        return slot_of(name, value, is_buffer)
    if is_extra:
        text = bytearray(extra_state.encode(name, value, at_least))
        return TorchSlot(name + extra_state.SUFFIX, torch.frombuffer(text, dtype=torch.uint8))
    raise InvalidArgumentError(
        f"the module's {name!r} is a {type(value).__name__}: pass a dict of its tensors",
        "INVALID_TENSOR",
    )


def host_copy(value: torch.Tensor) -> torch.Tensor:
    return local_of(value).detach().to("cpu", copy=True)


def host_copies(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns a `host_copy` of each tensor. Those on a GPU cross the bus in packs."""
    copies, tensors = {}, {name: local_of(value) for name, value in tensors.items()}
    sources = packed([TorchSlot(*each) for each in tensors.items()])
    for (name, value), source in zip(tensors.items(), sources, strict=True):
        if not isinstance(source, Encoded):
            copies[name] = host_copy(value)
            continue
        copies[name] = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        memory = _memory_of(copies[name])
        for piece in source.encoded(0):
            memory[: len(piece)], memory = piece, memory[len(piece) :]
    return copies


def assign(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Copies `values` into `tensor` in place, or replaces its data if the shape or type differs."""
    tensor, values = local_of(tensor), local_of(values)
    if (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(values)
    else:
        tensor.data = values.to(tensor.device, copy=True)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor's memory holds exactly its row-major bytes, on the host."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _memory_of(tensor: torch.Tensor) -> memoryview:
    # Go through DLPack, because calling `numpy()` on the tensor would prevent it from ever being
    # resized.
    if not tensor.dim() or tensor.stride(-1) != 1:
        tensor = tensor.detach().as_strided((tensor.numel(),), (1,))
    return from_dlpack(to_dlpack(tensor.view(torch.uint8))).numpy().data.cast("B")


def _check_dense(name: str, tensor: torch.Tensor) -> None:
    if isinstance(tensor, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
        problem = "has no shape yet: run the lazy module on one batch first"
    elif tensor.layout != torch.strided or tensor.is_nested:
        problem = (
            "is sparse or nested, and only a gradient in the COO layout may be: call to_dense()"
        )
    elif local_of(tensor) is not tensor:
        problem = NOT_FOR_DTENSORS
    elif tensor.numel() and not tensor.data_ptr():
        problem = "has no values here: call to_empty() on a meta tensor"
    else:
        return
    raise InvalidArgumentError(f"tensor {name!r} {problem}", "INVALID_TENSOR")
