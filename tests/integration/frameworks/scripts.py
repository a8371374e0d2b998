"""The same job under each framework: as a worker if it has a run's name, and else as one process.

One process trains on the joined batch, with no accumulation and no Gradwire.
"""

import dataclasses
import itertools
import json
import os
import signal
import sys
import types
from pathlib import Path

import accelerate
import lightning
import peft
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from support.devices import best_device
from support.server import eventually
from torch.utils.data import DataLoader, IterableDataset
from transformers import LlamaConfig, LlamaForCausalLM

import gradwire
from gradwire.integrations import Run
from gradwire.integrations.accelerate import GradwireAccelerator
from gradwire.integrations.lightning import GradwireStrategy
from gradwire.integrations.transformers import GradwireTrainer

RATE, CLIP, BATCH, WORKERS, EPOCHS = 0.01, 1.0, 2, 2, 2


def examples(count):
    generator = torch.Generator().manual_seed(1)
    rows = []
    for tokens in torch.randint(32, (count, 10), generator=generator):
        length = int(torch.randint(2, 11, (), generator=generator))
        labels = tokens.masked_fill(torch.arange(10) >= length, -100)
        rows.append({"input_ids": tokens, "labels": labels})
    return rows


class Stream(IterableDataset):
    def __iter__(self):
        return iter(examples(64))


class SharedOrder:
    """The order in which the manual says that workers shuffle under Accelerate and Lightning."""

    def __init__(self, data):
        self.sampler, self.epoch = torch.utils.data.RandomSampler(data), 0

    def __len__(self):
        return len(self.sampler)

    def __iter__(self):
        torch.manual_seed(self.epoch)
        self.epoch += 1
        yield from list(self.sampler)


@dataclasses.dataclass
class Job:
    name: str | None = None
    address: str | None = None
    worker: str | None = None
    rank: int | None = None
    options: dict = dataclasses.field(default_factory=dict)
    accumulate: int = 1
    lora: bool = False
    bf16: bool = False
    scaler: bool = False
    logging_steps: int = 1
    adafactor: bool = False
    # Trainer then does not count the labels itself.
    plain_loss: bool = False
    stream: bool = False
    # The job evaluates after each epoch, and has a scheduler that advances with the epochs.
    evaluates: bool = False
    # Only the best checkpoint is kept, by a measure that makes it the first. Trainer ends with it.
    loads_best: bool = False
    # Each training step makes a call that would be a collective under DDP.
    reduces: bool = False
    folder: str = "saved"
    resume: str | None = None
    # Before the step with this many before it, the worker dies, or waits until it is told to go on.
    dies_at: int | None = None
    pauses_at: int | None = None
    # One process leaves out rank 0's examples in these steps.
    without_first: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.run, self.seen, self.losses, self.norms, self.rates = None, [], [], [], []
        self.held_out, self.evaluations = DataLoader(examples(5), 5), []
        self.batch, self.micro_batches = BATCH * WORKERS * self.accumulate, 1
        self.max_steps = 6 if self.stream else -1
        # An epoch has 11 batches, so its last turn has none for rank 1.
        self.data = Stream() if self.stream else examples(22)
        self._collated, self.best, self.mean_loss = itertools.count(), None, None
        if self.name:
            self.batch, self.micro_batches = BATCH, self.accumulate
            workers = None
            if self.rank is not None:
                os.environ["RANK"], workers = str(self.rank), WORKERS
            client = gradwire.connect(self.address, worker=self.worker)
            self.run = Run(self.name, workers=workers, client=client, **self.options)
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        config = LlamaConfig(vocab_size=32, num_hidden_layers=1, initializer_range=0.5, **sizes)
        self.model = self.inner = LlamaForCausalLM(config)
        if self.lora:
            config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
            self.model = peft.get_peft_model(self.model, config)
        self.inner.model.register_forward_pre_hook(self.before_forward)
        self.start = self.weights()
        # Workers must agree on the order of the data even so.
        torch.manual_seed(os.getpid())

    def weights(self):
        return torch.nn.utils.parameters_to_vector(self.model.parameters()).detach().cpu()

    def before_forward(self, *_):
        if self.run and torch.is_grad_enabled() and self.run.steps not in self.seen:
            self.seen.append(self.run.steps)
            if self.run.steps == self.dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
            if self.run.steps == self.pauses_at:
                Path("paused").touch()
                eventually(Path("go").exists, seconds=300)

    def collate(self, rows):
        batch = torch.utils.data.default_collate(rows)
        if next(self._collated) in self.without_first:
            batch["labels"][torch.arange(len(rows)) // BATCH % WORKERS == 0] = -100
        return batch

    def loader(self):
        order = {}
        if not self.stream:
            order = {"shuffle": True} if self.run else {"sampler": SharedOrder(self.data)}
        return DataLoader(self.data, self.batch, collate_fn=self.collate, **order)

    def optimizer(self):
        kind = torch.optim.Adafactor if self.adafactor else torch.optim.AdamW
        return kind([each for each in self.model.parameters() if each.requires_grad], RATE)

    def result(self, steps):
        keys = "start", "seen", "losses", "norms", "rates", "evaluations", "best", "mean_loss"
        return {
            **{key: getattr(self, key) for key in keys},
            "weights": self.weights(),
            "steps": steps,
        }


class Mixed(GradwireTrainer, transformers.Seq2SeqTrainer):
    pass


def trainer(job):
    more = {"optim": "adafactor"} if job.adafactor else {}
    if job.evaluates:
        more = {"eval_strategy": "epoch"}
    if job.loads_best:
        more = {"eval_strategy": "steps", "eval_steps": 4, "save_total_limit": 1}
        more |= {"load_best_model_at_end": True, "greater_is_better": True}
    arguments = transformers.Seq2SeqTrainingArguments(
        job.folder,
        per_device_train_batch_size=job.batch,
        gradient_accumulation_steps=job.micro_batches,
        learning_rate=RATE,
        num_train_epochs=EPOCHS,
        max_steps=job.max_steps,
        bf16=job.bf16,
        use_cpu=best_device() == "cpu",
        save_steps=4,
        logging_steps=job.logging_steps,
        **more,
    )
    job.inner.accepts_loss_kwargs = not job.plain_loss
    keywords = {"args": arguments, "train_dataset": job.data, "data_collator": job.collate}
    keywords["eval_dataset"] = job.held_out.dataset
    if job.run:
        trainer = (Mixed if job.evaluates else GradwireTrainer)(job.model, run=job.run, **keywords)
    else:
        trainer = transformers.Trainer(job.model, **keywords)
    if job.scaler:
        scale(trainer.accelerator)
    job.mean_loss = trainer.train(resume_from_checkpoint=job.resume).training_loss
    for entry in trainer.state.log_history[:-1]:
        if "eval_loss" in entry:
            job.evaluations.append(entry["eval_loss"])
            continue
        job.losses.append(entry["loss"])
        job.norms.append(entry["grad_norm"])
        job.rates.append(entry["learning_rate"])
    job.best = trainer.state.best_model_checkpoint
    return job.result(trainer.state.global_step)


def scale(accelerator):
    """Accelerate has a GradScaler only on a GPU."""
    accelerator.scaler = scaler = torch.amp.GradScaler(best_device())
    accelerator.unscale_gradients = lambda: scaler.unscale_(accelerator._optimizers[0].optimizer)


def accelerator(job):
    keywords = {"gradient_accumulation_steps": job.micro_batches}
    keywords["mixed_precision"] = "bf16" if job.bf16 else "no"
    if job.run:
        job.run.options |= {"clip_norm": CLIP, "max_steps": 6 if job.stream else None}
        accelerator = GradwireAccelerator(job.run, **keywords)
    else:
        accelerator = accelerate.Accelerator(**keywords)
    if job.scaler:
        scale(accelerator)
    optimizer = job.optimizer()
    length = 14 * accelerator.num_processes
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, length)
    if job.evaluates:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, loader, held_out = accelerator.prepare(
        job.model, optimizer, job.loader(), job.held_out
    )
    scheduler = scheduler if job.evaluates else accelerator.prepare(scheduler)
    steps = first = 0
    if job.resume:
        accelerator.load_state(job.resume)
        steps = int(job.resume.rpartition("-")[2])
        first = steps * job.micro_batches // len(loader)
    for _ in range(first, EPOCHS):
        for batch in loader:
            if steps == job.max_steps and not job.run:
                break
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch).loss)
                if job.reduces:
                    accelerator.reduce(loss.detach())
                if accelerator.sync_gradients:
                    job.norms.append(float(accelerator.clip_grad_norm_(model.parameters(), CLIP)))
                optimizer.step()
                rate = optimizer.param_groups[0]["lr"]
                if not job.evaluates:
                    scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                steps = job.run.steps if job.run else steps + 1
                job.losses.append(loss.item())
                job.rates.append(rate)
                if steps % 4 == 0:
                    accelerator.save_state(f"saved/checkpoint-{steps}")
        if job.evaluates:
            scheduler.step()
            with torch.no_grad():
                job.evaluations += [accelerator.gather(model(**b).loss).item() for b in held_out]
    accelerator.end_training()
    return job.result(job.run.steps if job.run else steps)


class Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.model = job, job.model

    def training_step(self, batch):
        self.job.losses.append((loss := self.model(**batch).loss).item())
        self.log("loss", loss, sync_dist=self.job.reduces)
        return loss

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.job.evaluations.append(self.model(**batch).loss.item())

    def on_before_optimizer_step(self, optimizer):
        gradients = [each.grad for each in self.parameters() if each.grad is not None]
        self.job.norms.append(float(torch.nn.utils.get_total_norm(gradients)))

    def optimizer_step(self, epoch, index, optimizer, closure):
        optimizer.step(closure)
        self.job.rates.append(optimizer.param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = self.job.optimizer()
        if self.job.evaluates:
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
        length = self.trainer.estimated_stepping_batches
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, length)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def strategy(job):
    keywords = {}
    if job.scaler:
        device = best_device()
        keywords["plugins"] = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))
        keywords["plugins"].autocast_context_manager = lambda: torch.autocast(device, enabled=False)
    elif job.bf16:
        keywords["precision"] = "bf16-mixed"
    kept = {"monitor": "step"} if job.loads_best else {"save_top_k": -1}
    saver = ModelCheckpoint(job.folder, "checkpoint-{step}", every_n_train_steps=4, **kept)
    saver.auto_insert_metric_name = False
    trainer = lightning.Trainer(
        strategy=GradwireStrategy(job.run) if job.run else "auto",
        accumulate_grad_batches=job.micro_batches,
        gradient_clip_val=CLIP,
        max_epochs=EPOCHS,
        max_steps=job.max_steps,
        callbacks=[saver],
        enable_model_summary=False,
        **keywords,
    )
    loaders = job.loader(), job.held_out if job.evaluates else None
    trainer.fit(Module(job), *loaders, ckpt_path=job.resume and f"{job.resume}.ckpt")
    job.best = saver.best_model_path
    return job.result(trainer.global_step)


def refusals(job):
    """Returns the error of each misuse."""

    def with_trainer(**keywords):
        arguments = transformers.TrainingArguments("saved", use_cpu=True, **keywords)
        GradwireTrainer(job.model, arguments, train_dataset=job.data, run=run()).train()

    def run(**options):
        return Run(f"{job.name}-{len(errors)}", workers=1, client=job.run.client, **options)

    def with_accelerator(use, loader=None, **keywords):
        accelerator = GradwireAccelerator(run(), cpu=True, **keywords)
        *_, loader = accelerator.prepare(job.model, job.optimizer(), loader or job.loader())
        for batch in loader:
            accelerator.backward(job.model(**batch).loss)
            use(accelerator)

    def short_handed(use):
        alone = Run(f"{job.name}-{len(errors)}", workers=2, client=job.run.client, start_timeout=0)
        accelerator = GradwireAccelerator(alone, cpu=True)
        model, optimizer, loader = accelerator.prepare(job.model, job.optimizer(), job.loader())
        for batch in loader:
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            use(model)

    def with_lightning(loader=None, manual=False, **keywords):
        module = Module(job)
        module.automatic_optimization = not manual
        trainer = lightning.Trainer(strategy=GradwireStrategy(run()), max_epochs=1, **keywords)
        trainer.fit(module, job.loader() if loader is None else loader)

    divided = torch.utils.data.DistributedSampler(job.data, 2, 0)
    errors = {}
    for words, misuse in {
        "pass `workers`": lambda: Run("m"),
        "leave out reply": lambda: run(reply="none"),
        "auto_find_batch_size": lambda: with_trainer(auto_find_batch_size=True),
        "split_batches": lambda: with_trainer(accelerator_config={"split_batches": True}),
        "FSDP": lambda: with_accelerator(None, fsdp_plugin=types.SimpleNamespace()),
        "DeepSpeed": lambda: with_accelerator(None, deepspeed_plugin=types.SimpleNamespace()),
        "Run(clip_norm=2)": lambda: with_accelerator(lambda a: a.clip_grad_norm_([], 2)),
        "only by its norm": lambda: with_accelerator(lambda a: a.clip_grad_value_([], 2)),
        "one optimizer": lambda: with_accelerator(lambda a: a.prepare(job.optimizer())),
        "accelerator.accumulate": lambda: with_accelerator(lambda _: None),
        "prepared optimizer's zero_grad": lambda: short_handed(lambda model: model.zero_grad()),
        "DistributedSampler": lambda: with_accelerator(
            None, DataLoader(job.data, 2, None, divided)
        ),
        "manual optimization": lambda: with_lightning(manual=True),
        "set max_steps": lambda: with_lightning(DataLoader(Stream())),
        "one training DataLoader": lambda: with_lightning([job.loader(), job.loader()]),
        "gradient_clip_algorithm": lambda: with_lightning(
            gradient_clip_val=1, gradient_clip_algorithm="value"
        ),
    }.items():
        try:
            misuse()
            errors[words] = "nothing was raised"
        except gradwire.Error as error:
            errors[words] = str(error)
    return errors


def manual(job):
    """Runs a block of the manual, with the names that it takes for granted."""
    loader, optimizer = job.loader(), job.optimizer()
    names = {"model": job.model, "dataset": job.data, "loader": loader, "optimizer": optimizer}
    names["scheduler"] = torch.optim.lr_scheduler.LinearLR(optimizer)
    names["args"] = transformers.TrainingArguments("saved", per_device_train_batch_size=BATCH)
    names |= {"lightning": lightning, "module": Module(job)}
    os.environ["GRADWIRE_SERVER"] = job.address
    exec(job.options["block"], names)
    return job.result(None)


if __name__ == "__main__":
    # Under torchrun.
    (folder := Path(os.environ["RANK"])).mkdir()
    os.chdir(folder)
    result = globals()[sys.argv[1]](Job(**json.loads(sys.argv[2])))
    assert not torch.distributed.is_initialized()
    torch.save(result, "result")
