"""Measures the DiLoCo example's held-out loss on slow links, and with a bad worker."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch

import gradwire
from gradwire._torch.local_steps import LocalSteps

sys.path.append(str(Path(__file__).parents[1] / "examples/python"))
import diloco
import launch

BLOCKING = replace(diloco.FAST_LINK, options={})
STREAMING = replace(BLOCKING, options={"fragments": 4, "delay": 1})
BOTH = diloco.SLOW_LINK


def of_five(recipe, **guard):
    return replace(recipe, workers=5, options=recipe.options | guard)


def garbage(synced, _own):
    return synced + 1e6 * torch.randn_like(synced)


def flipped(synced, own):
    return 2 * synced - own


# Each row has a recipe, and what the last worker claims to have reached, if it is bad.
ROWS = {
    "blocking": (BLOCKING, None),
    "streaming": (STREAMING, None),
    "streaming-topk": (BOTH, None),
    "five": (of_five(STREAMING), None),
    "five-garbage-mean": (of_five(STREAMING), garbage),
    "five-garbage-trimmed": (of_five(STREAMING, combine="trimmed_mean"), garbage),
    "five-flipped-trimmed": (of_five(STREAMING, combine="trimmed_mean"), flipped),
    "five-flipped-median": (of_five(STREAMING, combine="median"), flipped),
    "five-flipped-mean": (of_five(STREAMING), flipped),
    "five-topk": (of_five(BOTH), None),
    "five-topk-garbage-bounded": (of_five(BOTH, max_norm=1), garbage),
}


def work(rank, rounds, row, seed):
    recipe, lie = ROWS[row]
    honest = LocalSteps.sync

    def sync(outer, **arguments):
        trainee = outer._trainee
        own = {name: each.detach().clone() for name, each in trainee.replica.stepped.items()}
        for name, parameter in trainee.replica.stepped.items():
            parameter.data.copy_(lie(trainee._gradients.synced[name], own[name]))
        honest(outer, **arguments)
        for name, parameter in trainee.replica.stepped.items():
            parameter.data.copy_(own[name])

    if lie and rank == recipe.workers - 1:
        LocalSteps.sync = sync
        if lie is garbage:
            # With topk, the unsent noise stays in its own weights, and their loss would stop it.
            diloco.LanguageModel.loss = lambda model, _: 0 * model.positions.sum()
    torch.manual_seed(100 * seed + rank)
    diloco.work(rank, rounds, recipe)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=ROWS)
    parser.add_argument("--rounds", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    job = parser.parse_args()
    with gradwire.serve(log_file=os.devnull) as server, gradwire.connect(server.address) as client:
        os.environ["GRADWIRE_SERVER"] = server.address
        for row in job.rows or ROWS:
            # Whichever worker comes first would otherwise choose the first weights.
            torch.manual_seed(job.seed)
            client.push("lm", diloco.LanguageModel())
            ranks = range(ROWS[row][0].workers)
            # With no defence, the loss would soon overflow, which stops the workers.
            rounds = 5 if row == "five-garbage-mean" else job.rounds
            launch.finish([launch.start(work, rank, rounds, row, job.seed) for rank in ranks])
            norms = torch.tensor([record.norms[0] for record in client.history("lm")])
            print(
                f"{row}: {diloco.held_out_loss(client):.4f}; the first worker's norms have "
                f"median {norms.median():.3g} and maximum {norms.max():.3g}",
                flush=True,
            )
            client.delete_model("lm")


if __name__ == "__main__":
    main()
