"""`GradwireStrategy`: a Lightning strategy that makes a Trainer one worker of a run."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import _atomic_save, _load, get_filesystem
from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from gradwire import UnsupportedError
from gradwire.integrations._run import Run
from gradwire.integrations._shares import Shares

__all__ = ["GradwireStrategy", "Run"]

# The file beside the checkpoints that tells a new main worker which of them is the best.
_CALLBACKS = "gradwire.pt"


class GradwireStrategy(SingleDeviceStrategy):
    """Trains on one device, and takes each step together with the other workers of `run`.

    It starts no processes and forms no process group. Under a launcher, each process takes the
    device of its local rank.
    """

    strategy_name = "gradwire"
    is_distributed = False
    optimizers: list[torch.optim.Optimizer]
    _optimizers: list[torch.optim.Optimizer]

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
        # Trainer fills these in, because the strategy has them.
        self.parallel_devices: list[torch.device] = []
        self.cluster_environment: Any = None
        self._layer_sync: Any = None
        self._is_fitting = False

    @property
    def root_device(self) -> torch.device:
        if not self.parallel_devices:
            return super().root_device
        index: int = self.cluster_environment.local_rank() % len(self.parallel_devices)
        return self.parallel_devices[index]

    @property
    def is_global_zero(self) -> bool:
        return self.run.is_main

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module
        return self.lightning_module.trainer

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._trainer.state.fn == TrainerFn.FITTING:
            self._check_settings()
            self.run.join()
            self._is_fitting = True
            # Loggers write only where this is 0.
            rank_zero_only.rank = 0 if self.run.is_main else max(self.run.rank, 1)

    def _check_settings(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        tuners = BatchSizeFinder, LearningRateFinder
        for is_set, setting, mend in [
            (
                not module.automatic_optimization,
                "manual optimization",
                "wrap each optimizer with client.optimizer instead",
            ),
            (
                is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True),
                "a training_step that takes dataloader_iter",
                "take a batch",
            ),
            (self._layer_sync, "sync_batchnorm", "turn it off"),
            (
                any(isinstance(each, tuners) for each in trainer.callbacks),
                "the Tuner",
                "tune in one process first",
            ),
        ]:
            if is_set:
                raise UnsupportedError(f"GradwireStrategy cannot be used with {setting}: {mend}")
        if trainer.gradient_clip_val:
            _check_algorithm(trainer.gradient_clip_algorithm)

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if self._is_fitting:
            (local,) = self.optimizers
            optimizer = self.run.wrap(trainer.lightning_module, local, trainer.gradient_clip_val)
            self.optimizers = [optimizer]
            # All of Lightning's clipping ends in this method, whichever plugin has it.
            self.precision_plugin.clip_gradients = self._clip_gradients

    def _clip_gradients(
        self, optimizer: object, clip_val: float = 0.0, gradient_clip_algorithm: Any = None
    ) -> None:
        if clip_val > 0:
            _check_algorithm(gradient_clip_algorithm)
            self.run.check_clipping(clip_val, "clip_gradients")

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        # Wrapping has replaced the checkpoint's weights if the server already had the model.
        self.load_model_state_dict(checkpoint, self._trainer.lightning_module.strict_loading)
        self.run.optimizer.load_state_dict(checkpoint["optimizer_states"][0])
        self.run.resume(self._trainer.global_step)

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
        # Every worker builds a checkpoint, but only the main one needs to download the state.
        return super().optimizer_state(optimizer) if self.run.is_main else {}

    def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        super().save_checkpoint(*arguments, **keywords)
        if self._is_fitting and self.run.is_main and (path := self._callbacks_path()):
            states = {each.state_key: each.state_dict() for each in self._judges()}
            get_filesystem(path).makedirs(os.path.dirname(path), exist_ok=True)
            _atomic_save({self.run.id: states}, path)

    def _recall(self, callbacks: list[Any]) -> None:
        """Gives `callbacks` the state that the main worker's had at its last checkpoint."""
        if (path := self._callbacks_path()) and get_filesystem(path).exists(path):
            states = _load(path, "cpu", weights_only=True).get(self.run.id, {})
            for each in callbacks:
                if each.state_key in states:
                    each.load_state_dict(states[each.state_key])

    def _judges(self) -> list[Any]:
        """Returns the callbacks that remember the best result so far."""
        return [*self._trainer.checkpoint_callbacks, *self._trainer.early_stopping_callbacks]

    def _callbacks_path(self) -> str | None:
        folder = getattr(self._trainer.checkpoint_callback, "dirpath", None)
        return os.path.join(folder, _CALLBACKS) if folder else None

    def process_dataloader(self, dataloader: object) -> object:
        if not self._trainer.training:
            return dataloader
        _auto_add_worker_init_fn(dataloader, self.run.rank)
        return _TrainingData(dataloader, self.run, self._trainer)

    def on_train_start(self) -> None:
        trainer, fit = self._trainer, self._trainer.fit_loop
        self._accumulation = trainer.accumulate_grad_batches
        self._turns = trainer.num_training_batches
        # The run's step replaces whatever progress a checkpoint has recorded.
        for loop in fit, fit.epoch_loop, fit.epoch_loop.val_loop:
            loop.on_iteration_done()
        epoch = self.run.steps // self._adopt_data().steps_per_epoch
        self.run.begin()
        if self.run.steps > trainer.global_step:
            self._recall(self._judges())
        _set(fit.epoch_progress.total, epoch)
        _set(fit.epoch_progress.current, epoch)
        _set_steps(trainer, self.run.steps)

    def _adopt_data(self) -> _TrainingData:
        """Gives the run the training data, which Lightning may have loaded anew for this epoch."""
        trainer = self._trainer
        assert trainer.fit_loop._combined_loader
        data, *others = trainer.fit_loop._combined_loader.flattened
        if others:
            raise UnsupportedError(
                "GradwireStrategy divides one training DataLoader: combine the datasets"
            )
        if (trainer.accumulate_grad_batches, trainer.num_training_batches) != (
            self._accumulation,
            self._turns,
        ):
            raise UnsupportedError(
                "a late worker could not find its place in the data if the length of an epoch or "
                "accumulate_grad_batches changed during the run: keep them constant"
            )
        # This applies limit_train_batches.
        data.turns = int(self._turns)
        self.run.shares = data
        return data

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._weight = self._adopt_data().weight

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        # Without this, `self.log` drops `sync_dist`. Elsewhere, it would add a DistributedSampler.
        self.is_distributed = True
        try:
            return super().training_step(*arguments, **keywords)
        finally:
            self.is_distributed = False

    def reduce(self, tensor: Any, *arguments: Any, **keywords: Any) -> Any:
        # Lightning's own call, which adds up the loaders' lengths, names no group.
        if "group" in keywords:
            self.run.note_collective("self.log(sync_dist=True) in training_step")
        return tensor

    def all_gather(self, tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
        if self._trainer.training:
            self.run.note_collective("self.all_gather")
        return tensor

    def backward(self, closure_loss: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        output = self._backward(closure_loss, self._weight, *arguments, **keywords)
        loop, module = self._trainer.fit_loop.epoch_loop, self._trainer.lightning_module
        # Lightning counts one batch a turn, so the further ones do not pass through its loop.
        for batch in self.run.shares.extra:
            weight = self.run.weigh(batch)
            batch = module._on_before_batch_transfer(self.precision_plugin.convert_input(batch))
            inputs = loop._build_kwargs(OrderedDict(), self.batch_to_device(batch), loop.batch_idx)
            loss = loop.automatic_optimization._training_step(inputs).closure_loss
            if loss is not None:
                self._backward(loss, weight, *arguments, **keywords)
        return output

    def _backward(self, loss: torch.Tensor, weight: float, *arguments: Any, **keywords: Any) -> Any:
        accumulation = self.run.accumulation
        if not weight:
            return super().backward(accumulation.nothing(), *arguments, **keywords)
        accumulation.add(weight, self._accumulation)
        accumulation.add_loss(loss)
        return super().backward(loss, *arguments, **keywords)

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> Any:
        output = super().optimizer_step(*arguments, **keywords)
        # Lightning is about to count this step.
        _set_steps(self._trainer, self.run.steps - 1)
        if self.run.shares.must_repeat:
            self._go_back()
        if self.run.took_over:
            self._recall(self._trainer.checkpoint_callbacks)
        return output

    def _go_back(self) -> None:
        """Puts Lightning's loop before the run's next step, without ending the current epoch."""
        trainer, fit, shares = self._trainer, self._trainer.fit_loop, self.run.shares
        epoch, step = divmod(self.run.steps, shares.steps_per_epoch)
        if epoch < shares.epoch and trainer.reload_dataloaders_every_n_epochs:
            self.run.stop_to_repeat()
        _set(fit.epoch_progress.total, epoch)
        _set(fit.epoch_progress.current, epoch)
        fit.epoch_progress.increment_ready()
        fit.epoch_progress.increment_started()
        _set(fit.epoch_loop.batch_progress.current, step * shares.accumulation)
        assert fit._data_fetcher
        fit._data_fetcher.done = fit.epoch_loop.batch_progress.is_last_batch = False
        fit.epoch_loop._skip_next_val = True
        for each in trainer.checkpoint_callbacks:
            vars(each)["_last_global_step_saved"] = self.run.steps

    def teardown(self) -> None:
        if self._is_fitting:
            self._is_fitting = False
            self.precision_plugin.__dict__.pop("clip_gradients", None)
            self.run.close()
        # Lightning would download the server's optimizer state, only to move it to the CPU.
        optimizers = self._optimizers
        self._optimizers = [o for o in optimizers if getattr(o, "step_on", None) != "server"]
        try:
            super().teardown()
        finally:
            self._optimizers = optimizers


class _TrainingData(Shares):
    """A worker's shares, which move Lightning's counters to each batch's place in the run."""

    def __init__(self, loader: object, run: Run, trainer: Trainer) -> None:
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        accumulation, max_steps = trainer.accumulate_grad_batches, max(trainer.max_steps, 0)
        super().__init__(loader, run, accumulation, max_steps, seed)
        self._weigh, self._trainer = run.weigh, trainer
        self.weight = 0.0

    def __iter__(self) -> Iterator[Any]:
        trainer, fit = self._trainer, self._trainer.fit_loop
        # This applies limit_train_batches to a loader that was loaded anew for this epoch.
        self.turns = int(trainer.num_training_batches)
        self.set_epoch(trainer.current_epoch)
        for batch in super().__iter__():
            self.weight = self._weigh(batch) if self.is_real else 0.0
            _set(fit.epoch_loop.batch_progress.current, self.turn)
            _set(fit.epoch_loop.batch_progress.total, self.epoch * self.turns + self.turn)
            assert fit._data_fetcher
            fit._data_fetcher.fetched = self.turn
            yield batch


def _check_algorithm(algorithm: object) -> None:
    if algorithm == "value":
        raise UnsupportedError(
            "the combined gradient can be clipped only by its norm: leave out "
            "gradient_clip_algorithm"
        )


def _set_steps(trainer: Trainer, steps: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    _set(loop.automatic_optimization.optim_progress.optimizer.step.total, steps)
    loop._batches_that_stepped = steps


def _set(tracker: Any, count: int) -> None:
    """Sets every counter of one of Lightning's progress trackers."""
    tracker.reset()
    tracker.increment_by(count)
