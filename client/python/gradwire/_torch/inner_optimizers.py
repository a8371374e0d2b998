"""Finds the script's inner optimizers, which Gradwire is not given, by watching for their steps."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, MutableMapping

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradwire._transport.weak_set import WeakSet

_watchers: WeakSet[InnerOptimizers] = WeakSet()


class InnerOptimizers:
    """The optimizers that have stepped any of a module's parameters."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._delay = module, 0
        self._on_due: Callable[[], Callable[[], None] | None] = lambda: None
        self._is_inner: MutableMapping[torch.optim.Optimizer, bool] = weakref.WeakKeyDictionary()
        self._steps: MutableMapping[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()
        _watchers.add(self)
        _install_hook()

    def call_after(self, delay: int, on_due: Callable[[], None]) -> None:
        """Calls the method `on_due` once each optimizer has stepped `delay` more times.

        It does not wait for an optimizer that has not stepped since the last such call.
        """
        self._delay, self._on_due = delay, weakref.WeakMethod(on_due)
        self._steps = weakref.WeakKeyDictionary({each: 0 for each, n in self._steps.items() if n})

    def reset(self) -> bool:
        """Makes each optimizer's state start afresh. Returns whether any had state."""
        found = [each for each, is_inner in self._is_inner.items() if is_inner and each.state]
        for optimizer in found:
            if isinstance(optimizer, torch.optim.Adagrad):
                _reset_adagrad(optimizer)
            else:
                optimizer.state.clear()
        return bool(found)

    def close(self) -> None:
        _watchers.discard(self)

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._is_inner:
            own = {id(each) for group in optimizer.param_groups for each in group["params"]}
            self._is_inner[optimizer] = not own.isdisjoint(map(id, self._module.parameters()))
        if not self._is_inner[optimizer]:
            return
        self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if min(self._steps.values()) >= self._delay and (on_due := self._on_due()):
            on_due()


def _reset_adagrad(optimizer: torch.optim.Adagrad) -> None:
    """Adagrad makes its state in its constructor, so it could not step after a `clear`."""
    start = optimizer.defaults["initial_accumulator_value"]
    for state in optimizer.state.values():
        state["step"].zero_()
        state["sum"].fill_(complex(start, start) if state["sum"].is_complex() else start)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for watcher in _watchers:
        watcher.note_step(optimizer)


@functools.cache
def _install_hook() -> None:
    """All watchers share one hook, because a change of hooks makes a concurrent step raise."""
    register_optimizer_step_post_hook(_after_step)
