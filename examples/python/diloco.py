"""DiLoCo on a small byte-level transformer: workers synchronize only every 20 steps."""

import argparse
import dataclasses
from pydoc_data.topics import topics
from typing import Any

import launch
import torch
from torch import nn

import gradwire

LOCAL_STEPS, CONTEXT, WIDTH = 20, 32, 64
# The training text is Python's reference manual, which comes with every installation.
TEXT = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8).long()
TRAINING, HELD_OUT = TEXT.tensor_split([len(TEXT) * 4 // 5])


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The outer optimizer's settings, the options of `local_steps`, and the number of workers."""

    outer: dict[str, Any]
    options: dict[str, Any]
    workers: int = 4


FAST_LINK = Recipe({"lr": 0.7, "momentum": 0.9, "nesterov": True}, {"compression": "fp16"})
# The error feedback of topk takes the place of momentum.
SLOW_LINK = Recipe({"lr": 4.0}, {"fragments": 4, "delay": 1, "compression": "topk"})


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, 256)
        self.head.weight = nn.init.normal_(self.embed.weight, std=0.05)

    def loss(self, windows: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.block(self.embed(windows[:, :-1]) + self.positions, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).mT, windows[:, 1:])


def work(rank: int, rounds: int, recipe: Recipe) -> None:
    model, fragments = LanguageModel(), recipe.options.get("fragments", 1)
    windows = TRAINING.chunk(recipe.workers)[rank].unfold(0, CONTEXT + 1, 1)
    inner = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    sgd = torch.optim.SGD(model.parameters(), **recipe.outer)
    schedule = torch.optim.lr_scheduler.LinearLR(sgd, 1, 0.3, rounds * fragments)
    client = gradwire.connect(worker=f"island-{rank}")
    with client.local_steps("lm", model, sgd, workers=recipe.workers, **recipe.options) as outer:
        while outer.steps < rounds * fragments:
            for _ in range(LOCAL_STEPS // fragments):
                inner.zero_grad()
                loss = model.loss(windows[torch.randint(len(windows), (16,))])
                loss.backward()  # type: ignore[no-untyped-call]
                inner.step()
            outer.sync(metrics={"loss": loss})
            schedule.step()
            if not loss.isfinite():
                raise SystemExit("training has diverged: lower the outer learning rate")


@torch.no_grad()
def held_out_loss(client: gradwire.Client) -> float:
    client.pull("lm", into=(model := LanguageModel()))
    return model.loss(HELD_OUT.unfold(0, CONTEXT + 1, CONTEXT)).item()


def main(rounds: int, recipe: Recipe) -> None:
    with launch.server() as client:
        launch.finish([launch.start(work, rank, rounds, recipe) for rank in range(recipe.workers)])
        for record in client.history("lm"):
            print(f"round {record.number}: training loss {record.metrics['loss']:.3f}")
        print(f"held-out loss: {held_out_loss(client):.3f} nats a byte")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="syncs of the whole model")
    parser.add_argument("--slow-link", action="store_true", help="use fragments, a delay and topk")
    flags = parser.parse_args()
    main(flags.rounds, SLOW_LINK if flags.slow_link else FAST_LINK)
