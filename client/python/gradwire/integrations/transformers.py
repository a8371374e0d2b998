"""`GradwireTrainer`: Hugging Face's Trainer, as one worker of a run."""

from __future__ import annotations

import collections
import contextlib
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import ExportableState

from gradwire import UnsupportedError
from gradwire.integrations import _accelerate_state
from gradwire.integrations._run import Run
from gradwire.integrations._shares import Shares

__all__ = ["GradwireTrainer", "Run"]

# The file in a checkpoint that says which run it belongs to.
_RUN_ID = "gradwire_run.txt"


class GradwireTrainer(Trainer):
    """A Trainer that takes its steps together with the other workers of `run`.

    It takes Trainer's arguments. To use it with a subclass of Trainer, derive a class from both,
    and list this one first.
    """

    optimizer: Any
    control: TrainerControl

    def __init__(self, *arguments: Any, run: Run, **keywords: Any) -> None:
        self.run = run
        # The micro-batches still to come in this step. Each is a list of batches, with their weight
        # and divisor if they need their own.
        self._plan: collections.deque[list[tuple[Any, Any]]] = collections.deque()
        # The step of the last checkpoint that this worker left to the main one.
        self._left_to_main = 0
        # The step count and loss after each of this worker's steps that has not been undone.
        self._losses: list[tuple[int, float]] = []
        super().__init__(*arguments, **keywords)
        # The other callbacks must see the run's step count, so this one comes first.
        self.callback_handler.callbacks.insert(0, _FollowRun(self))

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        _accelerate_state.refuse_engines(
            deepspeed=args.deepspeed,
            fsdp=args.fsdp,
            parallelism_config=args.parallelism_config
            or (getattr(self.model, "tp_size", None) or 1) > 1,
        )
        config: Any = args.accelerator_config
        for is_set, setting, mend in [
            (args.n_gpu > 1, "several GPUs in one process", "start one worker for each GPU"),
            (args.auto_find_batch_size, "auto_find_batch_size", "set the batch size"),
            (config.split_batches, "split_batches", "set the batch size of one worker"),
            (
                any(word in args.optim for word in ("lomo", "layerwise")),
                "an optimizer that steps during the backward pass",
                "choose another `optim`",
            ),
        ]:
            if is_set:
                raise UnsupportedError(f"GradwireTrainer cannot be used with {setting}: {mend}")
        _accelerate_state.work_alone(args.use_cpu)
        super().create_accelerator_and_postprocess()

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        # A subclass may override `training_step`, so it is wrapped rather than overridden.
        self._own_training_step = self.training_step
        try:
            self.run.join()
            self._losses.clear()
            self.__dict__["training_step"] = self._weighed_training_step
            return super().train(*arguments, **keywords)
        finally:
            self.__dict__.pop("training_step", None)
            self.run.close()

    def hyperparameter_search(self, *_: Any, **__: Any) -> Any:
        raise UnsupportedError(
            "all the trials would continue the same run: make a trainer for each trial, and give "
            "each run its own name"
        )

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) * self.run.workers

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self.run.shares = shares = Shares(
            getattr(dataloader, "base_dataloader", dataloader),
            self.run,
            args.gradient_accumulation_steps,
            max(args.max_steps, 0),
            args.seed if args.data_seed is None else args.data_seed,
        )
        return super().set_initial_training_values(args, shares)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> tuple[Any, Shares]:
        run = self.run
        while hasattr(self.optimizer, "accelerator_state"):
            self.optimizer = self.optimizer.optimizer
        model, _ = super()._prepare_for_training(max_steps, run.shares, None)
        prepared: Any = self.optimizer
        module: Any = self.model
        optimizer = run.wrap(module, prepared.optimizer, max(self.args.max_grad_norm, 0))
        _accelerate_state.replace_optimizer(prepared, optimizer)
        if resume_from_checkpoint:
            # Wrapping has replaced the checkpoint's weights if the server already had the model.
            self._load_from_checkpoint(resume_from_checkpoint)
            self._load_optimizer_and_scheduler(resume_from_checkpoint)
            self._load_scaler(resume_from_checkpoint)
            run.resume(self.state.global_step)
        run.begin()
        if run.steps > self.state.global_step and (saved := self._recall_best()):
            self._recall_progress(saved)
        self.state.global_step = run.steps
        self.state.epoch = run.steps / run.shares.steps_per_epoch
        return model, run.shares

    def _recall_best(self) -> TrainerState | None:
        """Takes up the best checkpoint that the run's last one names, and returns the last's state.

        Trainer deletes old checkpoints, except the one that it knows to be the best.
        """
        folders = Path(self._get_output_dir(None)).glob("checkpoint-*")
        by_step = {int(n): each for each in folders if (n := each.name.partition("-")[2]).isdigit()}
        for step, folder in sorted(by_step.items(), reverse=True):
            # The main worker may be writing or deleting the checkpoint, or have died in it.
            with contextlib.suppress(FileNotFoundError, ValueError):
                if step <= self.run.steps and (folder / _RUN_ID).read_text() == self.run.id:
                    saved: TrainerState = TrainerState.load_from_json(
                        str(folder / "trainer_state.json")
                    )
                    for name in "best_metric", "best_global_step", "best_model_checkpoint":
                        setattr(self.state, name, getattr(saved, name))
                    return saved
        return None

    def _recall_progress(self, saved: TrainerState) -> None:
        """Takes up a checkpoint's logs, and what its callbacks count, as for early stopping."""
        self.state.log_history = saved.log_history
        states: Any = saved.stateful_callbacks
        for each in self.callback_handler.callbacks:
            state = states.get(type(each).__name__)
            if isinstance(each, ExportableState) and isinstance(state, dict):
                vars(each).update(state.get("attributes", {}))

    def _run_epoch(self, *, epoch: int, **keywords: Any) -> None:
        """Trains to the end of `epoch`, from an earlier epoch if the run goes back to one."""
        run, per_epoch = self.run, self.run.shares.steps_per_epoch
        # The shares skip the batches that the run has seen, so Trainer must not.
        keywords["steps_trained_in_current_epoch"] = 0
        if run.steps >= self.state.max_steps:
            self.control.should_training_stop = True
        while run.steps < (epoch + 1) * per_epoch and not self.control.should_training_stop:
            with contextlib.suppress(_RepeatError):
                super()._run_epoch(epoch=run.steps // per_epoch, **keywords)
                if run.shares.epoch >= epoch or self.control.should_training_stop:
                    return
                self.control = self.callback_handler.on_epoch_begin(
                    self.args, self.state, self.control
                )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        run, turns = self.run, []
        for batch in epoch_iterator:
            if run.shares.is_real:
                turns.append([batch, *run.shares.extra])
            if run.shares.ends_step:
                break
        items = self._get_num_items_in_batch([each for turn in turns for each in turn], device)
        if items:
            # Trainer itself divides each loss by the items of all the micro-batches.
            run.accumulation.add(float(items), 1)

        def planned(turn: list[Any]) -> list[tuple[Any, Any]]:
            if items is None:
                return [(each, (w, num_batches)) for each in turn if (w := run.weigh(each)) > 0]
            return [(each, None) for each in turn if items]

        # Trainer steps after `num_batches`, and does not know that this worker may have fewer.
        turns += [[]] * (num_batches - len(turns))
        self._plan = collections.deque(map(planned, turns))
        return [turn[0] if turn else {} for turn in turns], items

    def _weighed_training_step(
        self, model: Any, inputs: Any, *arguments: Any, **keywords: Any
    ) -> torch.Tensor:
        accumulation, losses = self.run.accumulation, []
        for batch, weighing in self._plan.popleft():
            if weighing:
                accumulation.add(*weighing)
            losses.append(self._own_training_step(model, batch, *arguments, **keywords))
            accumulation.add_loss(losses[-1])
        if not losses:
            self.accelerator.backward(nothing := accumulation.nothing())
            return nothing.detach().to(self.args.device)
        return sum(losses[1:], losses[0])

    def _clip_grad_norm(self, model: Any) -> None:
        """Does nothing, because the run clips the combined gradient."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> torch.Tensor:
        """Returns a tensor that receives the norm of the combined gradient after the step."""
        self.accelerator.unscale_gradients()
        self._combined_norm = torch.tensor(math.nan)
        return self._combined_norm

    def is_world_process_zero(self) -> bool:
        return self.run.is_main

    def is_local_process_zero(self) -> bool:
        return self.run.is_main

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        if self.run.is_main:
            super().save_model(*arguments, **keywords)

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        if not self.run.is_main:
            self._left_to_main = self.state.global_step
            return
        folder = Path(self._get_output_dir(None), f"checkpoint-{self.state.global_step}")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _RUN_ID).write_text(self.run.id)
        self._left_to_main = 0
        super()._save_checkpoint(*arguments, **keywords)

    def _finalize_training(self, *arguments: Any, **keywords: Any) -> Any:
        # The best checkpoint, which Trainer may load now, must not replace the run's weights.
        self.run.close()
        if not self.run.is_main:
            # Trainer would delete the main worker's checkpoints, or read one that is half written.
            self.state.best_model_checkpoint = None
        output = super()._finalize_training(*arguments, **keywords)
        return output._replace(training_loss=output.metrics["train_loss"])

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        # Trainer's own mean would count undone steps, and those from before this worker joined.
        if "train_loss" in logs and self._losses:
            logs["train_loss"] = statistics.fmean(loss for _, loss in self._losses)
        super().log(logs, *arguments, **keywords)


class _RepeatError(Exception):
    """Leaves Trainer's loop after a step that must be repeated, with nothing logged or saved."""


class _FollowRun(TrainerCallback):
    """Gives Trainer the run's step count, loss and gradient norm in place of this worker's."""

    def __init__(self, trainer: GradwireTrainer) -> None:
        self._trainer = trainer

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._loss_before = self._trainer._tr_loss.clone()

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        trainer, run, shares = self._trainer, self._trainer.run, self._trainer.run.shares
        result = run.optimizer.last_result
        if shares.must_repeat:
            self._forget_undone_losses(state)
            raise _RepeatError
        record = result and result.round
        if record and "loss" in record.metrics:
            loss = record.metrics["loss"]
            trainer._tr_loss.copy_(self._loss_before + loss)
        else:
            loss = float(trainer._tr_loss - self._loss_before)
        trainer._losses.append((run.steps, loss))
        if record and record.gradient_norm is not None:
            trainer._combined_norm.fill_(record.gradient_norm)
        # Steps that this worker has missed must not dilute the mean of the logged loss.
        trainer._globalstep_last_logged += run.steps - state.global_step
        state.global_step = run.steps
        if run.took_over:
            saved = trainer._recall_best()
            if trainer._left_to_main > (saved.global_step if saved else 0):
                control.should_save = True
        state.epoch = shares.epoch + (shares.turn + 1) / shares.turns
        if run.steps >= (shares.epoch + 1) * shares.steps_per_epoch:
            control.should_epoch_stop = True

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        # Trainer's own callbacks print only on the worker that started as the main one.
        if self._trainer.run.is_main and not state.is_world_process_zero:
            print(given["logs"], flush=True)

    def _forget_undone_losses(self, state: TrainerState) -> None:
        """Leaves in the next logged loss only those steps since the last that still stand."""
        trainer, losses, steps = self._trainer, self._trainer._losses, self._trainer.run.steps
        # Trainer has counted the step that must be repeated.
        first_unlogged = len(losses) - (state.global_step - 1 - trainer._globalstep_last_logged)
        while losses and losses[-1][0] > steps:
            losses.pop()
        unlogged = losses[first_unlogged:]
        trainer._tr_loss.fill_(sum(loss for _, loss in unlogged))
        trainer._globalstep_last_logged = steps - len(unlogged)
        state.global_step = steps
