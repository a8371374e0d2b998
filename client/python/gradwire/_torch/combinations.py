"""Refuses, when an optimizer is wrapped, the settings that cannot work together.

The server refuses most of these too, but only at the first step: Configure carries neither `reply`
nor the layout of the gradients. docs/combinations.md lists every refusal.
"""

from __future__ import annotations

import torch

from gradwire._services import configure
from gradwire._services.options import TrainingOptions
from gradwire._services.shards import Shards
from gradwire._transport import messages
from gradwire.errors import UnsupportedError


def check(
    shards: Shards, options: TrainingOptions, module: torch.nn.Module, sends_gradients: bool
) -> None:
    policy = configure.training_of(options, []).round
    configure.check_topk(
        shards, policy.overlap, options.get("compression"), options.get("reply_encoding")
    )
    if messages.reply(options.get("reply", "wait")):
        if policy.combine:
            raise messages.invalid(
                f"a {options['combine']} gives each worker one vote, and one that does not wait "
                "could fill every seat: leave out `reply`, or use max_norm"
            )
        if policy.overlap or shards.several:
            where = "with overlap" if policy.overlap else "on shards"
            raise messages.invalid(f"{where} every step waits for its round: leave `reply` unset")
    if not sends_gradients:
        return
    for name, layer in module.named_modules():
        is_table = isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag)
        if not (is_table and layer.sparse and layer.weight.requires_grad):
            continue
        if policy.combine:
            raise messages.invalid(
                f"a {options['combine']} of sparse tensors would be zero wherever most workers "
                f"sent nothing, and layer {name!r} has sparse gradients: set its sparse=False, or "
                "use max_norm"
            )
        if shards.is_team:
            raise UnsupportedError(
                f"layer {name!r} has sparse gradients, and a team sends dense tensors: build the "
                "embedding with sparse=False"
            )
