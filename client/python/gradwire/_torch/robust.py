"""Refuses, when an optimizer is wrapped, what a median or a trimmed mean cannot work with.

The server refuses the same, but it learns of these two only from the first step.
"""

from __future__ import annotations

import torch

from gradwire._services import configure
from gradwire._services.options import TrainingOptions
from gradwire._transport import messages


def check(options: TrainingOptions, module: torch.nn.Module, sends_gradients: bool) -> None:
    if not configure.training_of(options, []).round.combine:
        return
    combine = options["combine"]
    if messages.reply(options.get("reply", "wait")):
        raise messages.invalid(
            f"a {combine} gives each worker one vote, and one that does not wait could fill every "
            "seat: leave out `reply`, or use max_norm"
        )
    for name, layer in module.named_modules() if sends_gradients else ():
        is_table = isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag)
        if is_table and layer.sparse and layer.weight.requires_grad:
            raise messages.invalid(
                f"a {combine} of sparse tensors would be zero wherever most workers sent nothing, "
                f"and layer {name!r} has sparse gradients: set its sparse=False, or use max_norm"
            )
