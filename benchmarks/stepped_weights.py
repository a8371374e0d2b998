"""Makes the weights that benchmarks/deltas.py moves, from real optimizer steps of SmolLM2-135M.

AdamW trains float32 masters for a few steps on Python's reference, and each version is their
cast to BF16. The last step's learning rate is chosen so that a given share of the elements changes.
The first use downloads the model. The versions are then kept in build/stepped-weights.
"""

from pathlib import Path
from pydoc_data.topics import topics

import safetensors.torch
import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build/stepped-weights"
LEARNING_RATE = 5e-6
PERCENTS = 1, 3


def load(name):
    """`name` is "before", "after-1" or "after-3" for that percentage, or "lora-0" or "lora-1"."""
    if not (FOLDER / "lora-1").exists():
        make()
    return {k: v.clone() for k, v in safetensors.torch.load_file(FOLDER / name).items()}


def new_model():
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)


def save(name, tensors):
    FOLDER.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file({k: v.detach() for k, v in tensors.items()}, FOLDER / name)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch, labels=batch).loss.backward()
    optimizer.step()


def scale_for(percent, before, updates):
    """Finds by bisection the multiple of the learning rate that changes `percent` of a sample."""
    start, update = (
        torch.cat([each.flatten()[::31] for each in tensors.values()])
        for tensors in (before, updates)
    )
    low, high = 0.0, 16.0
    for _ in range(20):
        middle = (low + high) / 2
        changed = ((start + middle * update).bfloat16() != start.bfloat16()).float().mean()
        low, high = (middle, high) if 100 * changed < percent else (low, middle)
    return high


def make():
    import peft
    import transformers

    torch.manual_seed(0)
    text = topics["assignment"]
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    *batches, last = tokens[0, : 8 * 128].view(8, 2, 64)
    model = new_model().float()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    for batch in batches:
        step(model, optimizer, batch)
    before = {name: value.detach().clone() for name, value in model.named_parameters()}
    step(model, optimizer, last)
    updates = {name: value.detach() - before[name] for name, value in model.named_parameters()}
    save("before", {name: value.bfloat16() for name, value in before.items()})
    for percent in PERCENTS:
        scale = scale_for(percent, before, updates)
        save(
            f"after-{percent}", {k: (v + scale * updates[k]).bfloat16() for k, v in before.items()}
        )

    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    adapter = {name: value for name, value in adapted.named_parameters() if value.requires_grad}
    optimizer = torch.optim.AdamW(adapter.values(), 1e-4)
    for number in range(2):
        step(adapted, optimizer, batches[number])
        save(f"lora-{number}", adapter)
