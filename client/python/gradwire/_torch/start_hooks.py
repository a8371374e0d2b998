"""Module hooks that report `load_state_dict` calls and forward passes before a worker's first step.

`Resume` uses them to notice that the script has loaded a checkpoint, and that training has begun.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle


class StartHooks:
    """Installs and removes the hooks on a module and all its submodules.

    The hooks hold their callbacks weakly, and are left out when the module is copied or pickled.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._on_load: list[RemovableHandle] = []
        self._on_forward: list[RemovableHandle] = []

    def call_after_load(self, method: Callable[[torch.nn.Module], None]) -> None:
        hook = _Hook(method)
        self._on_load += [
            _add(each._load_state_dict_post_hooks, hook) for each in self._module.modules()
        ]

    def call_before_load(self, method: Callable[[Any], None]) -> None:
        hook = _Hook(method)
        self._on_load += [
            _add(each._load_state_dict_pre_hooks, hook) for each in self._module.modules()
        ]

    def call_before_forward(self, method: Callable[[torch.nn.Module], None]) -> None:
        """Hooks every submodule, because a script may call submodules and never the root module.

        The hook runs before the module's others, such as the one in which FSDP2 gathers weights.
        """
        if not self._on_forward:
            hook = _Hook(method)
            self._on_forward = [
                _add(each._forward_pre_hooks, hook, first=True) for each in self._module.modules()
            ]

    def remove_from_forward(self) -> None:
        while self._on_forward:
            _remove(self._on_forward.pop())

    def remove(self) -> None:
        self.remove_from_forward()
        while self._on_load:
            _remove(self._on_load.pop())


def users_load_hooks(module: torch.nn.Module) -> list[Any]:
    """Returns the module's `load_state_dict` post-hooks, except those installed by this file."""
    return [each for each in module._load_state_dict_post_hooks.values() if type(each) is not _Hook]


class _Hook:
    def __init__(self, method: Callable[[torch.nn.Module], None]) -> None:
        self._method = weakref.WeakMethod(method)

    def __call__(self, subject: Any, *_: object) -> None:
        if not torch.compiler.is_compiling() and (method := self._method()):
            method(subject)


def _add(hooks: Any, hook: _Hook, first: bool = False) -> RemovableHandle:
    """Adds `hook` to a module's dict of hooks, and makes copies of that dict leave it out."""
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    hooks.move_to_end(handle.id, last=not first)

    def without_ours(_protocol: int) -> tuple[Any, ...]:
        others = [(key, each) for key, each in hooks.items() if type(each) is not _Hook]
        return collections.OrderedDict, (), None, None, iter(others)

    # Both deepcopy and pickle look up `__reduce_ex__` on the instance, so this overrides it.
    hooks.__reduce_ex__ = without_ours
    return handle


def _remove(handle: RemovableHandle) -> None:
    handle.remove()
    hooks = handle.hooks_dict_ref()
    if hooks is not None and _Hook not in map(type, hooks.values()):
        vars(hooks).pop("__reduce_ex__", None)
