"""Fine-tunes DistilGPT2 with LoRA under Trainer, while one worker is killed and another joins.

It then trains in one process on the joined batches, and prints both held-out losses. DistilGPT2 is
by Hugging Face, under the Apache License 2.0, and is downloaded on first use (350 MB). The text is
Python's language reference, by the Python Software Foundation, from the module `pydoc_data`.
"""

import argparse
import tempfile
from pydoc_data.topics import topics
from typing import Any

import launch
import peft
import torch
import transformers

import gradwire
from gradwire.integrations.transformers import GradwireTrainer, Run

MODEL = "distilbert/distilgpt2"
WORKERS, BATCH, LENGTH, HELD_OUT = 2, 2, 32, 48

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def passages() -> list[dict[str, torch.Tensor]]:
    """Returns the text's distinct passages in a fixed random order, the held-out ones first."""
    # Some topics repeat others, which would put held-out text into the training data.
    paragraphs = (" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer("\n".join(dict.fromkeys(paragraphs))).input_ids)
    rows = tokens.unfold(0, LENGTH, LENGTH)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows[order]]


def network() -> Any:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    return peft.get_peft_model(model, lora)


def settings(folder: str, steps: int, batch: int) -> dict[str, Any]:
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=batch,
        learning_rate=2e-3,
        use_cpu=True,
        disable_tqdm=True,
    )
    return {"model": network(), "args": arguments, "train_dataset": passages()[HELD_OUT:]}


@torch.no_grad()
def held_out_loss(model: Any) -> float:
    batches = torch.utils.data.DataLoader(passages()[:HELD_OUT], 8)  # type: ignore[arg-type, var-annotated]
    return sum(float(model.eval()(**batch).loss) for batch in batches) / len(batches)


def work(number: int, folder: str, steps: int) -> None:
    run = Run("lora", workers=WORKERS, client=gradwire.connect(worker=f"worker-{number}"))
    GradwireTrainer(run=run, **settings(folder, steps, BATCH)).train()


def main(steps: int) -> None:
    launch.PROCESSES.set_forkserver_preload(["peft", "gradwire.integrations.transformers"])
    with launch.server() as client, tempfile.TemporaryDirectory() as folder:
        print(f"held-out loss before training: {held_out_loss(model := network()):.4f}")
        workers = [launch.start(work, number, folder, steps) for number in range(WORKERS)]
        client.pull("lora", names=[next(iter(model.state_dict()))], wait=600)
        for record in client.history("lora", follow=True):
            print(f"step {record.number}: {record.metrics['loss']:.3f} from", *record.workers)
            if record.number == steps // 4:
                print("killing worker-0, and starting worker-2")
                workers[0].kill()
                workers.append(launch.start(work, 2, folder, steps))
            if record.number == steps:
                break
        launch.finish(workers[1:])
        client.pull("lora", into=model)
        print(f"held-out loss of the workers: {held_out_loss(model):.4f}")
        alone = transformers.Trainer(**settings(folder, steps, WORKERS * BATCH))
        alone.train()
        print(f"held-out loss of one process: {held_out_loss(alone.model):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    main(parser.parse_args().steps)
