"""`GradwireAccelerator`: Accelerate's Accelerator, as one worker of a run."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import send_to_device

from gradwire import InvalidArgumentError, UnsupportedError
from gradwire.integrations import _accelerate_state
from gradwire.integrations._run import Run
from gradwire.integrations._shares import Shares

__all__ = ["GradwireAccelerator", "Run"]

# The file that `save_state` adds to a checkpoint, for the run's step count.
_PROGRESS = "gradwire.json"


class GradwireAccelerator(Accelerator):
    """An Accelerator that takes its steps together with the other workers of `run`.

    It takes Accelerator's keywords. The first DataLoader that it prepares is the training data,
    which it divides among the workers. Every worker reads the whole of any other loader.
    """

    def __init__(self, run: Run, **keywords: Any) -> None:
        _accelerate_state.refuse_engines(
            deepspeed=keywords.get("deepspeed_plugin") or keywords.get("deepspeed_plugins"),
            fsdp=keywords.get("fsdp_plugin"),
            megatron_lm=keywords.get("megatron_lm_plugin"),
            parallelism_config=keywords.get("parallelism_config"),
        )
        _accelerate_state.work_alone(keywords.get("cpu", False))
        self.run = run
        self._training: _TrainingData | None = None
        self._is_wrapped = self._prepares_loader = False
        # The step count of the checkpoint that the script has loaded, if it has loaded one.
        self._loaded_steps: int | None = None
        super().__init__(**keywords)
        for is_set, setting in [
            (self.split_batches, "split_batches=True"),
            (self.use_stateful_dataloader, "use_stateful_dataloader=True"),
            (not self.gradient_state.sync_with_dataloader, "sync_with_dataloader=False"),
        ]:
            if is_set:
                raise UnsupportedError(
                    f"GradwireAccelerator divides and resumes the data itself: leave out {setting}"
                )
        self.register_save_state_pre_hook(self._save_progress)
        self.register_load_state_pre_hook(self._load_progress)
        run.join()

    @property
    def num_processes(self) -> int:
        return 1 if self._prepares_loader else self.run.workers

    @property
    def process_index(self) -> int:
        return 0 if self._prepares_loader else self.run.rank

    @property
    def is_main_process(self) -> bool:
        return self.run.is_main

    @property
    def is_local_main_process(self) -> bool:
        return self.run.is_main

    def prepare_data_loader(self, data_loader: Any, *arguments: Any, **keywords: Any) -> Any:
        # Accelerate must not divide the data, so it sees a single process here.
        self._prepares_loader = True
        try:
            prepared = super().prepare_data_loader(data_loader, *arguments, **keywords)
        finally:
            self._prepares_loader = False
        if self._training is not None:
            return prepared
        self.run.shares = self._training = _TrainingData(prepared.base_dataloader, self)
        return self._training

    def prepare_model(self, *arguments: Any, **keywords: Any) -> Any:
        model = super().prepare_model(*arguments, **keywords)
        self._wrap()
        return model

    def prepare_optimizer(self, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._optimizers and optimizer not in self._optimizers:
            raise UnsupportedError(
                "GradwireAccelerator trains with one optimizer: use parameter groups, or wrap each "
                "optimizer with client.optimizer in your own loop"
            )
        prepared = super().prepare_optimizer(optimizer, *arguments, **keywords)
        self._wrap()
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if scheduler in self._schedulers:
            return scheduler
        prepared = _Scheduler(scheduler, self._optimizers, self.step_scheduler_with_optimizer)
        prepared.workers = self.run.workers
        self._schedulers.append(prepared)
        return prepared

    def _wrap(self) -> None:
        """Joins the run, once the optimizer and the model that it trains are both prepared."""
        if self._is_wrapped or not self._optimizers:
            return
        prepared = self._optimizers[0]
        trained = {id(each) for group in prepared.param_groups for each in group["params"]}
        for model in self._models:
            if trained <= set(map(id, model.parameters())):
                optimizer = self.run.wrap(model, prepared.optimizer)
                _accelerate_state.replace_optimizer(prepared, optimizer)
                self._is_wrapped = True
                return

    def backward(self, loss: torch.Tensor, **keywords: Any) -> None:
        """Like Accelerator's. `loss` must be the mean over the last batch of the training data."""
        if not self._is_wrapped:
            raise InvalidArgumentError(
                "no prepared model holds all of a prepared optimizer's parameters: put them in one "
                "module, and pass it and the optimizer to accelerator.prepare"
            )
        data, accumulation = self._training, self.run.accumulation
        if data is None or data.weight is None:
            raise InvalidArgumentError(
                "this loss is not from a batch of the training data: make that the first "
                "DataLoader that you pass to accelerator.prepare"
            )
        if data.is_new:
            data.note_backward()
            if data.weight:
                accumulation.add(data.weight, self.gradient_accumulation_steps)
        if data.weight:
            accumulation.add_loss(loss / self.gradient_accumulation_steps)
        super().backward(loss if data.weight else accumulation.nothing(), **keywords)
        data.after_backward()

    def _do_sync(self) -> None:
        """Does nothing, because the training data says which batch ends a step."""

    def gather(self, *arguments: Any, **keywords: Any) -> Any:
        self._note_collective("accelerator.gather")
        return super().gather(*arguments, **keywords)

    def reduce(self, *arguments: Any, **keywords: Any) -> Any:
        self._note_collective("accelerator.reduce")
        return super().reduce(*arguments, **keywords)

    def _note_collective(self, call: str) -> None:
        # Every worker reads the whole of any other loader, so its values are those of the run.
        if self._training is not None and self.gradient_state.active_dataloader is self._training:
            self.run.note_collective(call)

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        """Checks that the run clips the combined gradient so, and returns this worker's norm."""
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if max_norm != float("inf"):
            self.run.check_clipping(max_norm, "clip_grad_norm_")
            given, groups = set(map(id, parameters)), self.run.optimizer.param_groups
            if norm_type != 2 or any(
                each.grad is not None and id(each) not in given
                for group in groups
                for each in group["params"]
            ):
                raise UnsupportedError(
                    "the combined gradient can be clipped only by the 2-norm of all the "
                    "optimizer's parameters: pass them all, and leave out norm_type"
                )
        return super().clip_grad_norm_(parameters, float("inf"), norm_type)

    def clip_grad_value_(self, *_: Any, **__: Any) -> None:
        raise UnsupportedError(
            "the combined gradient can be clipped only by its norm: use Run(clip_norm=...)"
        )

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """Returns the training data as it is, because it starts at the run's step by itself."""
        if dataloader is self._training:
            return dataloader
        return super().skip_first_batches(dataloader, num_batches)

    def save_state(self, output_dir: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if not self.run.is_main:
            return output_dir
        project = self.project_configuration
        if project.automatic_checkpoint_naming:
            # A worker that takes over goes on from the last number that its predecessor used.
            for path in Path(self.project_dir, "checkpoints").glob("checkpoint_*"):
                if found := re.fullmatch(r"checkpoint_(\d+)", path.name):
                    project.iteration = max(project.iteration, int(found[1]) + 1)
        return super().save_state(output_dir, *arguments, **keywords)

    def load_state(self, *arguments: Any, **keywords: Any) -> None:
        super().load_state(*arguments, **keywords)
        if self._is_wrapped:
            if self._loaded_steps is None:
                self._loaded_steps = self.run.optimizer.steps
            self.run.resume(self._loaded_steps)
            if self._training is not None:
                # A script that resumes goes on with the checkpoint's epoch.
                self._training.set_epoch(self._loaded_steps // self._training.steps_per_epoch)

    def _save_progress(self, models: object, weights: object, folder: str) -> None:
        Path(folder, _PROGRESS).write_text(json.dumps({"steps": self.run.steps}))

    def _load_progress(self, models: object, folder: str) -> None:
        path = Path(folder, _PROGRESS)
        self._loaded_steps = int(json.loads(path.read_text())["steps"]) if path.exists() else None

    def save(self, *arguments: Any, **keywords: Any) -> None:
        if self.run.is_main:
            super().save(*arguments, **keywords)

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        if self.run.is_main:
            super().save_model(*arguments, **keywords)

    def print(self, *arguments: Any, **keywords: Any) -> None:
        if self.run.is_main:
            super().print(*arguments, **keywords)

    def on_main_process(self, function: Any = None) -> Callable[..., Any]:
        @functools.wraps(function)
        def if_main(*arguments: Any, **keywords: Any) -> Any:
            return function(*arguments, **keywords) if self.run.is_main else None

        return if_main

    def end_training(self) -> None:
        self.run.close()
        super().end_training()


class _TrainingData(Shares):
    """A worker's shares, with what Accelerate expects of a prepared DataLoader."""

    def __init__(self, loader: Any, accelerator: GradwireAccelerator) -> None:
        run, seed = accelerator.run, accelerator.dataloader_config.data_seed
        accumulation = accelerator.gradient_accumulation_steps
        super().__init__(loader, run, accumulation, run.options.get("max_steps"), seed or 0)
        self._accelerator = accelerator
        self.end_of_dataloader, self.remainder = False, -1
        self.total_batch_size = (loader.batch_size or 1) * run.workers
        # The current batch's weight, and whether it still awaits its first backward pass.
        self.weight: float | None = None
        self.is_new = False
        # How many of the current step's batches have been fetched, and have had a backward pass.
        self._fetched = self._accumulated = 0
        # In a turn of several batches: the rates and gradients that the last backward pass left.
        self._left: list[object] | None = None

    def __iter__(self) -> Iterator[Any]:
        accelerator, state = self._accelerator, self._accelerator.gradient_state
        self.end_of_dataloader = False
        if accelerator._is_wrapped:
            accelerator.run.begin()
        state._add_dataloader(self)
        try:
            for first in super().__iter__():
                if self.turn % self.accumulation == 0:
                    self._fetched = 0
                for number, batch in enumerate([first, *self.extra]):
                    ends_turn = number == len(self.extra)
                    self.end_of_dataloader = ends_turn and self.turn + 1 == self.turns
                    state._set_sync_gradients(ends_turn and self.ends_step)
                    self.weight = accelerator.run.weigh(batch) if self.is_real else 0.0
                    self.is_new, self._fetched = True, self._fetched + 1
                    if accelerator.device_placement:
                        batch = send_to_device(batch, accelerator.device, accelerator.non_blocking)
                    yield batch
        finally:
            state._remove_dataloader(self)

    def note_step(self) -> None:
        super().note_step()
        self._accumulated, self._left, run = 0, None, self._accelerator.run
        # The script counts the epochs, and may change anything between two of them.
        if run.steps < self.epoch * self.steps_per_epoch:
            run.stop_to_repeat()

    def note_backward(self) -> None:
        """Raises if the script's steps do not have the batches that the other workers assume."""
        self._accumulated, self.is_new = self._accumulated + 1, False
        found = self._accumulated, self._accelerator.gradient_accumulation_steps
        if found != (self._fetched, self.accumulation):
            raise InvalidArgumentError(
                f"each step must have gradient_accumulation_steps={self.accumulation} batches, and "
                "each batch its backward pass before the next is fetched: set that keyword, and "
                "train inside `with accelerator.accumulate(model)`"
            )
        if self._left is not None and self._left != self._progress():
            raise InvalidArgumentError(
                "this step also has the batches of a rank with no worker, and the script changed "
                "the learning rate or cleared the gradients between them: prepare the scheduler, "
                "and call the prepared optimizer's zero_grad"
            )

    def after_backward(self) -> None:
        self._left = self._progress() if self.extra else None

    def _progress(self) -> list[object]:
        groups = self._accelerator.run.optimizer.param_groups
        return [(repr(g.get("lr")), [each.grad is None for each in g["params"]]) for g in groups]


class _Scheduler(AcceleratedScheduler):
    """Advances once for each worker in every step, as Accelerate does for each process."""

    workers = 1

    def step(self, *arguments: Any, **keywords: Any) -> None:
        with_step = self.step_with_optimizer and self.gradient_state.sync_gradients
        for _ in range(self.workers if with_step else 1):
            super().step(*arguments, **keywords)
