"""Counts the steps of the script's inner optimizers, which Gradwire is not given."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, MutableMapping

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradwire._transport.weak_set import WeakSet

_counters: WeakSet[InnerSteps] = WeakSet()


class InnerSteps:
    """Calls `on_due` once every optimizer of `module` has stepped `delay` times since `restart`."""

    def __init__(self, module: torch.nn.Module, delay: int, on_due: Callable[[], None]) -> None:
        self._module, self._delay, self._on_due = module, delay, weakref.WeakMethod(on_due)
        self._is_inner: MutableMapping[torch.optim.Optimizer, bool] = weakref.WeakKeyDictionary()
        self._steps: MutableMapping[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()
        if delay:
            _counters.add(self)
            _install_hook()

    def restart(self) -> None:
        """Counts from 0 again, for the optimizers that have stepped since the last restart."""
        self._steps = weakref.WeakKeyDictionary({each: 0 for each, n in self._steps.items() if n})

    def close(self) -> None:
        _counters.discard(self)

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._is_inner:
            own = {id(each) for group in optimizer.param_groups for each in group["params"]}
            self._is_inner[optimizer] = not own.isdisjoint(map(id, self._module.parameters()))
        if not self._is_inner[optimizer]:
            return
        self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if min(self._steps.values()) >= self._delay and (on_due := self._on_due()):
            on_due()


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for counter in _counters:
        counter.note_step(optimizer)


@functools.cache
def _install_hook() -> None:
    """All counters share one hook, because a change of hooks makes a concurrent step raise."""
    register_optimizer_step_post_hook(_after_step)
