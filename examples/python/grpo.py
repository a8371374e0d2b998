"""GRPO on a small language model, with a trainer, two samplers and a scorer.

The model learns to answer a sum at once, where it used to begin an explanation. One sampler is
killed on the way, and started again. SmolLM2-135M-Instruct is by Hugging Face, under the Apache
License 2.0, and is downloaded on first use (270 MB).
"""

import argparse
import contextlib
import difflib
import re
import uuid
from typing import Any

import launch
import torch
import transformers

import gradwire

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "<|im_start|>user\nWhat is {} + {}?<|im_end|>\n<|im_start|>assistant\n"
GROUP, BATCH, NEW_TOKENS, TRAINED_LAYERS = 8, 16, 9, 8
# The most versions by which a rollout may lag, and how far its probabilities may drift meanwhile.
MAX_LAG, CLIP = 3, 0.2

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def network(dtype: torch.dtype) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


def log_probs(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def complete(model: Any, prompt: torch.Tensor, end: int) -> list[dict[str, torch.Tensor]]:
    """Returns a group of completions, each cut off after the token `end`."""
    output = model.generate(
        prompt[None],
        do_sample=True,
        top_k=0,
        max_new_tokens=NEW_TOKENS,
        num_return_sequences=GROUP,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[:, len(prompt) :]
    chances = log_probs(torch.stack(output.logits, 1), tokens)
    lengths = ((tokens == end).cumsum(1) == 0).sum(1) + 1
    return [
        {"prompt": prompt, "completion": row[:length], "log_probs": row_chances[:length]}
        for row, row_chances, length in zip(tokens, chances, lengths, strict=True)
    ]


def sample(_seed: int, worker: str) -> None:
    client, model = gradwire.connect(worker=worker), network(torch.bfloat16)
    rollouts, tokenizer = (
        client.queue("rollouts"),
        transformers.AutoTokenizer.from_pretrained(MODEL),
    )
    # The trainer deletes the queue when it has finished.
    with (
        client.subscribe("policy", into=model) as policy,
        contextlib.suppress(gradwire.NotFoundError),
    ):
        while rollouts.has_room(group_size=GROUP, wait=600):
            version = policy.update()
            a, b = torch.randint(1, 5, (2,)).tolist()
            prompt, name = torch.tensor(tokenizer.encode(PROMPT.format(a, b))), uuid.uuid4().hex
            for fields in complete(model, prompt, tokenizer.eos_token_id):
                rollouts.put(
                    fields,
                    metadata={"answer": f"{a} + {b} = {a + b}", "sampler": worker},
                    produced_by=version,
                    group=name,
                    group_size=GROUP,
                    wait=600,
                )


def likeness(text: str, answer: str) -> float:
    """Returns the share of words, numbers and signs that the two have in common, from 0 to 1."""
    words = re.compile(r"\w+|[+=]").findall
    return difflib.SequenceMatcher(None, words(text), words(answer)).ratio()


def score(_seed: int) -> None:
    rollouts = gradwire.connect(worker="scorer").queue("rollouts")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with contextlib.suppress(gradwire.NotFoundError):
        while True:
            with rollouts.drain(lacking="reward", fields="completion", wait=600) as items:
                for item in items:
                    text = tokenizer.decode(item.tensors["completion"], skip_special_tokens=True)
                    items.add_fields(item, {"reward": likeness(text, item.metadata["answer"])})


def loss_of(model: Any, batch: gradwire.Collated) -> torch.Tensor:
    """Returns GRPO's clipped loss, as a mean over the completions' tokens."""
    tensors, masks = batch
    # A group's items come one after another.
    rewards = tensors["reward"].view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    logits = model(
        torch.cat([tensors["prompt"], tensors["completion"]], 1),
        attention_mask=torch.cat([masks["prompt"], masks["completion"]], 1),
        logits_to_keep=tensors["completion"].shape[1] + 1,
    ).logits[:, :-1]
    ratios = (log_probs(logits, tensors["completion"]) - tensors["log_probs"]).exp()
    advantages = advantages.view(-1, 1)
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -gains[masks["completion"]].mean()


def publish(client: gradwire.Client, model: Any) -> gradwire.Version:
    """Sends only the elements that have changed in the samplers' type."""
    return client.push("policy", model, delta=True, dtype=torch.bfloat16).version


def train(client: gradwire.Client, steps: int) -> None:
    # The spare group's places keep the run going until a dead sampler's last group has expired.
    rollouts = client.queue("rollouts", capacity=BATCH + GROUP, group_timeout=30)
    model = network(torch.float32).requires_grad_(False)
    # Training only the last layers halves the time of a step.
    trained = model.model.layers[-TRAINED_LAYERS:].requires_grad_()
    adamw = torch.optim.AdamW(trained.parameters(), lr=2e-4, weight_decay=0, fused=True)
    version = publish(client, model)
    workers = [launch.start(sample, seed, f"sampler-{seed}") for seed in range(2)]
    workers.append(launch.start(score, 2))
    for step in range(1, steps + 1):
        with rollouts.drain(
            BATCH,
            min_items=BATCH,
            having="reward",
            not_older_than=gradwire.Version(max(version.number - MAX_LAG, 0), version.epoch),
            wait=600,
        ) as items:
            assert items, "no scored rollouts came within 10 minutes"
            batch = gradwire.collate(items, left="prompt")
            adamw.zero_grad()
            loss_of(model, batch).backward()  # type: ignore[no-untyped-call]
            torch.nn.utils.clip_grad_norm_(trained.parameters(), 1)
            adamw.step()
        version = publish(client, model)
        samplers = sorted({item.metadata["sampler"] for item in items})
        print(
            f"step {step}: reward {batch.tensors['reward'].mean():.2f} from", *samplers, flush=True
        )
        if step == steps // 4:
            print("killing sampler-0, and starting it again")
            workers[0].kill()
            workers[0] = launch.start(sample, 3, "sampler-0")
    info = rollouts.info()
    print(
        f"rollouts: {info.removed} used, {info.dropped_stale} stale, {info.dropped_expired} expired"
    )
    client.delete_table("rollouts")
    launch.finish(workers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    steps = parser.parse_args().steps
    launch.PROCESSES.set_forkserver_preload(
        ["transformers.models.llama.modeling_llama", "gradwire"]
    )
    # Leave a core to each sampler.
    torch.set_num_threads(max(torch.get_num_threads() - 2, 1))
    with launch.server() as client:
        train(client, steps)
