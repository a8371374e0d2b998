"""How batches are divided and weighed, for loaders and batches of other kinds. No framework."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import gradwire
from gradwire.integrations._shares import Shares
from gradwire.integrations._weights import count

DATA = list(range(20))


class Shuffling(IterableDataset):
    def __len__(self):
        return len(DATA)

    def __iter__(self):
        return iter(torch.randperm(len(DATA)))


LOADERS = {
    "stream": lambda: DataLoader(Shuffling(), 3),
    "shuffled": lambda: DataLoader(DATA, 3, shuffle=True),
    "own generator": lambda: DataLoader(DATA, 3, shuffle=True, generator=torch.Generator()),
    "weighted": lambda: DataLoader(DATA, 3, sampler=WeightedRandomSampler([1] * 20, 20, False)),
    "no batches": lambda: DataLoader(list(torch.arange(20).split(3)), None, shuffle=True),
    "subprocess": lambda: DataLoader(DATA, 3, True, num_workers=1, persistent_workers=True),
    "list": lambda: list(torch.arange(20).split(3)),
}


def train(loader, rank, steps=0, count=3):
    """Returns the real batches of each of two epochs, for one of `count` workers on three ranks."""
    torch.manual_seed(rank + steps)
    run = SimpleNamespace(part=(rank, count), workers=3, steps=steps)
    shares, epochs = Shares(loader, run, 1, None, seed=0), [[], []]
    for batches in epochs:
        for batch in shares:
            batches += [each.tolist() for each in (batch, *shares.extra)] * shares.is_real
            run.steps += 1
    assert run.steps == 2 * len(shares)
    return epochs


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("kind", LOADERS)
def test_workers_see_each_example_once_an_epoch_and_a_late_one_finds_its_place(kind):
    workers = [train(LOADERS[kind](), rank) for rank in range(3)]
    for epoch in zip(*workers, strict=True):
        assert sorted(each for batches in epoch for batch in batches for each in batch) == DATA
    assert (workers[0][0] == workers[0][1]) == (kind == "list")
    assert train(LOADERS[kind](), 0, steps=4) == [[], workers[0][1][1:]]


@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_two_workers_take_the_batches_of_three_ranks(kind):
    def batches(count):
        workers = [train(LOADERS[kind](), index, count=count) for index in range(count)]
        return [
            sorted(each for own in epoch for each in own) for epoch in zip(*workers, strict=True)
        ]

    assert batches(2) == batches(3)


def test_drop_last_drops_the_last_joined_batch():
    loader = DataLoader(DATA, 4, drop_last=True)
    assert [train(loader, rank)[0] for rank in (0, 2)] == [[DATA[:4]], [DATA[8:12]]]
    with pytest.raises(gradwire.InvalidArgumentError, match="too few batches"):
        train(DataLoader(DATA, 7, drop_last=True), 0)


@dataclasses.dataclass
class Pair:
    name: str
    values: np.ndarray


LABELS = torch.tensor([[1, 2, -100], [-100, 3, 4]])


@pytest.mark.parametrize(
    ("batch", "is_causal", "weight"),
    [
        ({"labels": LABELS}, False, 4),
        ({"labels": LABELS}, True, 3),
        ({"labels": LABELS, "shift_labels": LABELS[:1]}, True, 2),
        ({"labels": torch.tensor([0, -100, 2])}, True, 2),
        ({"names": ["a"], "labels": torch.ones(5, 2)}, False, 5),
        ([torch.ones(7, 2), torch.ones(7)], False, 7),
        (Pair("a", np.ones((6, 2))), False, 6),
    ],
)
def test_a_batch_weighs_its_labels_or_its_examples(batch, is_causal, weight):
    assert count(batch, is_causal) == weight


def test_a_batch_with_no_tensor_needs_a_function_to_weigh_it():
    with pytest.raises(gradwire.InvalidArgumentError, match="weigh="):
        count(["some", "text"], False)
