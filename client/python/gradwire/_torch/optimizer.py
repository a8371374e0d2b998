"""The `Optimizer` that `Client.optimizer` returns: torch.optim's interface on top of a `Trainee`.

The *local optimizer* is the torch.optim optimizer that the script passed in. This module needs
PyTorch, so `import gradwire` does not load it.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, overload

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from gradwire._services.options import TrainingOptions
from gradwire._services.shards import Shards
from gradwire._torch import param_groups
from gradwire._torch.gradients import Gradients
from gradwire._torch.redirect import redirect_state_methods
from gradwire._torch.team.find import team_for
from gradwire._torch.trainee import Trainee
from gradwire._torch.workers.stepping import step_without_hooks
from gradwire._torch.workers.trainee import WorkerTrainee
from gradwire._transport.messages import Reply, choose, invalid
from gradwire._transport.progress import Progress
from gradwire.errors import UnsupportedError
from gradwire.results import StepResult, Version

Loss = TypeVar("Loss")


class Optimizer(torch.optim.Optimizer):
    """Steps a torch.optim optimizer on the workers' mean gradient. Created by `Client.optimizer`.

    This wrapper is an instance of the local optimizer's class, and shares the local optimizer's
    `param_groups`, hooks and other attributes, so a scheduler or a hook may be attached to either.
    Step only the wrapper, and use it from one thread at a time.
    """

    def __init__(self, trainee: Trainee) -> None:
        # All mutable state is in the trainee, because frameworks make proxies of an optimizer that
        # share its class and forward only the attributes that they lack.
        self._trainee = trainee
        redirect_state_methods(trainee.optimizer, self)

    @property
    def step_on(self) -> Literal["server", "workers"]:
        """Whether the server takes each step, or each worker's own optimizer does."""
        return self._trainee.step_on

    @property
    def version(self) -> Version:
        """The version of the weights that this worker holds."""
        return self._trainee.replica.held.version

    @property
    def steps(self) -> int:
        """The model's step count at `version`, or that of a checkpoint that was just loaded."""
        return self._trainee.steps()

    @property
    def members(self) -> list[str]:
        """The names of the workers that are currently members of the model."""
        return self._trainee.membership.members

    def pull(self, *, wait: float = 0, progress: Progress = False) -> bool:
        """Loads the newest version, uncompressed, waiting up to `wait` seconds for a new one.

        Returns False if there was nothing to load, because this worker holds the newest version.
        """
        return self._trainee.pull(wait, progress)

    def state_dict(self) -> dict[str, Any]:
        """Returns the server's optimizer state, in the format of the local optimizer.

        If other workers have stepped the model since this worker did, the newer weights are loaded
        into the module too, so that the weights and the state belong to the same step.
        """
        return self._trainee.state.state_dict(self, self._trainee.take)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the run on the server from a saved optimizer state.

        Weights that are loaded into the module before or after this call are restored with it. If
        this worker has taken no step yet and other workers are training, it ignores the checkpoint
        and continues from their state instead.
        """
        self._trainee.state.load_state_dict(self, state_dict)

    def close(self) -> None:
        """Leaves the model, so that no round waits for this worker.

        The last worker to leave first sends any changes that the script has made to the weights
        since the last step.
        """
        self._trainee.close()

    def __enter__(self) -> Optimizer:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._trainee.close(send_changes=kind is None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_trainee" not in vars(self):
            raise AttributeError(name)
        return getattr(self._trainee.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass's own methods run on the wrapper, and must change the local optimizer.
        trainee = vars(self).get("_trainee")
        if trainee and name in vars(trainee.optimizer) and not hasattr(type(self), name):
            setattr(trainee.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def last_result(self) -> StepResult | None:
        """The last step's result. Useful with a closure, when `step` returns the loss instead."""
        return self._trainee.last_result

    @property
    def defaults(self) -> dict[str, Any]:
        return self._trainee.optimizer.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self._trainee.optimizer.defaults = defaults

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._trainee.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._trainee.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        """A copy of the server's, fetched when it is first read after a step. Edits take effect."""
        return self._trainee.state.read()

    @state.setter
    def state(self, state: Mapping[torch.Tensor, Any]) -> None:
        entries, ours = dict(state), self.state
        ours.clear()
        ours.update(entries)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """True only when GradScaler is the caller.

        True makes GradScaler call `step` even after an overflow, so the round is not left waiting
        for this worker. Other callers would take True to mean that they cannot unscale the
        gradients, and would refuse to clip them.
        """
        caller: Any = sys._getframe(1)
        while caller.f_code.co_name == "__getattr__":
            caller = caller.f_back
        return isinstance(caller.f_locals.get("self"), GradScaler)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._trainee.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._trainee.optimizer.zero_grad(set_to_none)

    @overload  # type: ignore[override]
    def step(
        self,
        closure: None = None,
        *,
        weight: float = 1.0,
        metrics: Mapping[str, Any] | None = None,
        reply: Reply | None = None,
        request_id: str | None = None,
        progress: Progress = False,
    ) -> StepResult: ...
    @overload
    def step(self, closure: Callable[[], Loss], **options: Any) -> Loss: ...
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, *arguments: Any, **options: Any) -> Any:
        """Sends the gradients and the buffers, and loads the server's answer into the model.

        `weight` is this worker's share of the mean, such as its number of examples. With a weight
        of 0 the worker sends no tensors, but still receives the new weights. A step that the server
        does not count is logged rather than raised: see the result's `outcome`. Given a closure,
        this method returns the closure's loss instead of the result.
        """
        # A scheduler warns unless this flag is set on the optimizer that the scheduler was given.
        self._trainee.optimizer._opt_called = True  # type: ignore[attr-defined]
        overflowed = bool(vars(self).get("found_inf", False))
        scale = None if overflowed else vars(self).get("grad_scale")
        if scale is not None:
            self._scale_gradients(factor := 1 / float(scale))
            if early := self._trainee.early:
                early.factor = factor
        try:
            # After an overflow PyTorch takes no step, and so runs no hooks.
            run = _run_with_hooks if _is_observed(self) and not overflowed else Optimizer._run
            return run(self, *arguments, **options)
        except BaseException:
            # If the step is retried, GradScaler assumes that the gradients are still scaled.
            if scale is not None:
                self._scale_gradients(float(scale))
            # After an exception GradScaler does not remove these attributes, and would combine the
            # old scale with the new one in the next step.
            for left in "grad_scale", "found_inf":
                vars(self).pop(left, None)
            raise

    # Without this flag PyTorch would wrap `step` in the step hooks a second time.
    step.hooked = True  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.optim.Optimizer:
        """Returns a plain torch.optim optimizer with the current state, which steps locally."""
        self._trainee.state.read()
        return copy.deepcopy(self._trainee.optimizer, memo)

    def __getstate__(self) -> dict[str, Any]:
        raise UnsupportedError(
            "an optimizer holds a connection, and cannot be pickled: save its state_dict(), and "
            "call client.optimizer in each process"
        )

    def _run(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        weight: float = 1.0,
        metrics: Mapping[str, Any] | None = None,
        reply: Reply | None = None,
        request_id: str | None = None,
        progress: Progress = False,
    ) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._only_creates_state():
            # No round is needed. The next step sends the new state as an edit.
            return step_without_hooks(self._trainee.optimizer)
        overflowed = bool(vars(self).get("found_inf", False))
        result = self._trainee.exchange(
            weight, metrics, reply, request_id, progress, overflowed, closure and (closure, loss)
        )
        return result if closure is None else loss

    def _only_creates_state(self) -> bool:
        """Returns whether this step is only meant to initialize the optimizer's state.

        When torch.distributed.checkpoint finds an empty state, it creates one by taking a step with
        zero gradients and a learning rate of 0.
        """
        if not self._trainee.state.was_read or self._trainee.optimizer.state:
            return False
        return not any(
            group.get("lr", 1)
            or any(each.grad is not None and each.grad.any() for each in group["params"])
            for group in self.param_groups
        )

    @torch.no_grad()
    def _scale_gradients(self, factor: float) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)


_run_with_hooks = torch.optim.Optimizer.profile_hook_step(Optimizer._run)


def _is_observed(optimizer: Optimizer) -> bool:
    """Returns whether a hook or a profiler needs PyTorch's wrapper, which slows a small step."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
    )


def join(
    shards: Shards,
    name: str,
    module: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    options: TrainingOptions,
    gradients: Gradients,
    on_server: type[Trainee] = Trainee,
) -> Trainee:
    """Joins the model `name`. An optimizer that is already wrapped first leaves its own model.

    `on_server` is the kind of trainee to make if the server takes the steps.
    """
    if not isinstance(module, torch.nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
        raise invalid(
            "wrong argument types: pass a name, a torch.nn.Module and its optimizer, in that order"
        )
    local = optimizer._trainee.unwrap(name) if isinstance(optimizer, Optimizer) else optimizer
    step_on = options.get("step_on") or ("workers" if param_groups.lack_for(local) else "server")
    kind: type[Trainee] = choose(
        "step_on", step_on, {"server": on_server, "workers": WorkerTrainee}
    )
    shards = team_for(shards, module, options.get("process_group"))
    return kind(shards, name, module, local, options, gradients)


def wrap(
    shards: Shards,
    name: str,
    module: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    options: TrainingOptions,
) -> Optimizer:
    """Joins the model `name`, and returns an `Optimizer` that trains it."""
    trainee = join(shards, name, module, optimizer, options, Gradients())
    kind: Any = type(trainee.optimizer)
    return _wrapper_of(kind)(trainee)


@functools.cache
def _wrapper_of(kind: type) -> type[Optimizer]:
    """Returns a subclass of both `Optimizer` and `kind`, so that `isinstance` checks still pass."""
    return type(
        kind.__name__, (Optimizer, kind), {"__module__": __name__, "__doc__": Optimizer.__doc__}
    )
