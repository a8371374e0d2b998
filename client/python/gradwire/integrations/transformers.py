"""`GradwireTrainer`: Hugging Face's Trainer, as one worker of a run."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState

from gradwire import UnsupportedError
from gradwire.integrations import _accelerate_state
from gradwire.integrations._run import Run
from gradwire.integrations._shares import Shares

__all__ = ["GradwireTrainer", "Run"]


class GradwireTrainer(Trainer):
    """A Trainer that takes its steps together with the other workers of `run`.

    It takes Trainer's arguments. To use it with a subclass of Trainer, derive a class from both,
    and list this one first.
    """

    optimizer: Any

    def __init__(self, *arguments: Any, run: Run, **keywords: Any) -> None:
        self.run = run
        # For each micro-batch still to come in this step: whether it counts, and its weight and
        # divisor if it needs its own.
        self._plan: collections.deque[tuple[bool, tuple[float, int] | None]] = collections.deque()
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
        self.state.global_step = run.steps
        self.state.epoch = run.steps / run.shares.steps_per_epoch
        return model, run.shares

    def _run_epoch(self, *, epoch: int, **keywords: Any) -> None:
        if self.run.steps >= self.state.max_steps:
            self.control.should_training_stop = True
        elif self.run.steps < (epoch + 1) * self.run.shares.steps_per_epoch:
            # The shares skip the batches that the run has seen, so Trainer must not.
            keywords["steps_trained_in_current_epoch"] = 0
            super()._run_epoch(epoch=epoch, **keywords)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        run, batches = self.run, []
        for batch in epoch_iterator:
            if run.shares.is_real:
                batches.append(batch)
            if run.shares.ends_step:
                break
        items = self._get_num_items_in_batch(batches, device)
        if items is None:
            weights = map(run.weigh, batches)
            self._plan = collections.deque((each > 0, (each, num_batches)) for each in weights)
        else:
            # Trainer itself divides each loss by the items of all the micro-batches.
            self._plan = collections.deque([(bool(items), None)] * len(batches))
            if items:
                run.accumulation.add(float(items), 1)
        # Trainer steps after `num_batches`, and does not know that this worker may have fewer.
        padding = num_batches - len(batches)
        self._plan.extend([(False, None)] * padding)
        return batches + [{}] * padding, items

    def _weighed_training_step(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        accumulation, (counts, weighing) = self.run.accumulation, self._plan.popleft()
        if not counts:
            self.accelerator.backward(nothing := accumulation.nothing())
            return nothing.detach().to(self.args.device)
        if weighing:
            accumulation.add(*weighing)
        accumulation.add_loss(loss := self._own_training_step(*arguments, **keywords))
        return loss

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
        if self.run.is_main:
            super()._save_checkpoint(*arguments, **keywords)

    def _finalize_training(self, *arguments: Any, **keywords: Any) -> Any:
        # The best checkpoint, which Trainer may load now, must not replace the run's weights.
        self.run.close()
        if not self.run.is_main:
            # Trainer would delete the main worker's checkpoints, or read one that is half written.
            self.state.best_model_checkpoint = None
        return super()._finalize_training(*arguments, **keywords)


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
        if record := result and result.round:
            if "loss" in record.metrics:
                trainer._tr_loss.copy_(self._loss_before + record.metrics["loss"])
            if record.gradient_norm is not None:
                trainer._combined_norm.fill_(record.gradient_norm)
        # Steps that this worker has missed must not dilute the mean of the logged loss.
        trainer._globalstep_last_logged += run.steps - state.global_step
        state.global_step = run.steps
        state.epoch = shares.epoch + (shares.turn + 1) / shares.turns
        if run.steps >= (shares.epoch + 1) * shares.steps_per_epoch:
            control.should_epoch_stop = True
