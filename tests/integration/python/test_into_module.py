"""`pull(into=module)`, beside that module's `load_state_dict`."""

import collections
import copy

import numpy as np
import pytest
import torch
from support.training import assert_same, network, train_on
from torch import nn, optim
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gradwire


class Fused(nn.Module):
    """Holds one matrix, and saves its columns as two."""

    def __init__(self):
        super().__init__()
        self.both, self.bias = nn.Parameter(torch.randn(4, 5)), nn.Parameter(torch.randn(4))
        self.register_state_dict_post_hook(Fused._split)
        self.register_load_state_dict_pre_hook(Fused._merge)

    def forward(self, batch):
        return batch @ self.both.T + self.bias

    def _split(self, state, prefix, _):
        state[prefix + "left"], state[prefix + "right"] = state.pop(prefix + "both").chunk(2, 1)

    def _merge(self, state, prefix, *_):
        halves = [state.pop(prefix + "left"), state.pop(prefix + "right")]
        state[prefix + "both"] = torch.cat(halves, 1)


class Blending(nn.Linear):
    """Its load reads the values that it had."""

    def _load_from_state_dict(self, state, prefix, *others):
        state[prefix + "weight"] = (state[prefix + "weight"] + self.weight) / 2
        super()._load_from_state_dict(state, prefix, *others)


def caching():
    layer = nn.Linear(2, 2)
    layer.register_buffer("cache", torch.zeros(2), persistent=False)
    layer.register_load_state_dict_post_hook(fill_cache)
    return layer


def fill_cache(layer, _keys):
    layer.cache.copy_(layer.bias.data)


def tied():
    model = nn.Sequential(nn.Embedding(700, 4), nn.Linear(4, 700))
    model[1].weight = model[0].weight
    return model


def observed():
    (observer := PerChannelMinMaxObserver())(torch.randn(3, 4))
    return observer


def untied(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


# What is pushed, and what it is pulled into.
CASES = {
    "hooks that split": (lambda: nn.Sequential(Fused()),) * 2,
    "a load that blends": (lambda: Blending(2, 2),) * 2,
    "a hook afterwards": (caching,) * 2,
    "hooks that rename": (network, lambda: checkpoint_wrapper(network())),
    "buffers that change shape": (observed, PerChannelMinMaxObserver),
    "a lazy module": (lambda: nn.Linear(3, 2), lambda: nn.LazyLinear(2)),
    "bfloat16": (tied, lambda: tied().bfloat16()),
    "float64, channels last": (
        lambda: nn.Conv2d(30, 20, 2).half(),
        lambda: nn.Conv2d(30, 20, 2).to(torch.float64, memory_format=torch.channels_last),
    ),
    "tied, from untied": (lambda: untied(tied()), tied),
    "tied bfloat16, from untied": (lambda: untied(tied()), lambda: tied().bfloat16()),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),) * 2,
}


def tensors_of(module):
    return dict(module.named_parameters()) | dict(module.named_buffers())


@pytest.mark.parametrize(("source", "target"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("shards", [1, 2])
def test_a_pull_does_what_load_state_dict_does(addresses, connect, source, target, shards):
    client = connect(addresses(shards))
    sent, expected = source(), target()
    pulled = copy.deepcopy(expected)
    expected.load_state_dict(sent if isinstance(sent, dict) else sent.state_dict())
    client.push("m", sent)
    client.pull("m", into=pulled)
    torch.testing.assert_close(tensors_of(pulled), tensors_of(expected), rtol=0, atol=0)


def test_the_modules_own_memory_is_filled_as_the_bytes_come(client):
    source, target = (nn.Sequential(nn.Linear(2048, 1024), Fused()) for _ in range(2))
    client.push("m", source)
    address, seen = target[0].weight.data_ptr(), []

    def look(done, total):
        seen.append(done < total and torch.equal(target[0].weight[0], source[0].weight[0]))

    client.pull("m", into=target, progress=look)
    assert (any(seen), target[0].weight.data_ptr()) == (True, address)


@pytest.mark.parametrize(
    "change",
    [{"1.left": torch.zeros(4, 9)}, {"1.more": torch.zeros(1)}, {"0.bias": torch.zeros(9)}],
)
def test_a_refused_load_changes_nothing(client, change):
    source, target = (nn.Sequential(nn.Linear(2, 2), Fused()) for _ in range(2))
    before = copy.deepcopy(target)
    client.push("m", source.state_dict() | change)
    with pytest.raises(gradwire.InvalidArgumentError, match=r"same model|this one does not"):
        client.pull("m", into=target)
    assert_same(target, before)


def test_tied_tensors_refuse_values_that_differ(client):
    target = tied()
    before = copy.deepcopy(target)
    client.push("m", untied(tied()) | {"1.weight": torch.zeros(700, 4)})
    with pytest.raises(gradwire.InvalidArgumentError, match="their values differ"):
        client.pull("m", into=target)
    assert_same(target, before)


class Remembering(nn.Linear):
    def __init__(self, extra=None):
        super().__init__(1, 1)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize(
    "extra",
    [
        torch.arange(3),
        7,
        {"a": [1.5, None, ("é", True)], 3: {b"\0", "x"}, "big": 2**70, "z": 1j, "i": -np.inf},
        collections.OrderedDict(t=torch.eye(2).bfloat16(), e=torch.empty(0), s=torch.tensor(2)),
        [np.arange(3), np.float32(2), torch.float16, torch.device("cpu"), torch.Size([2])],
    ],
    ids=["tensor", "number", "nested", "tensors", "others"],
)
def test_extra_state_travels(client, extra):
    target = Remembering()
    for sent in Remembering(extra), Remembering(extra).state_dict():
        client.push("m", sent)
        client.pull("m", into=target)
        for found in target.extra, client.pull("m").tensors["_extra_state"]:
            assert repr(found) == repr(extra) or found == extra


def test_extra_state_is_never_pickled(client):
    with pytest.raises(gradwire.InvalidArgumentError, match=r"holds a range.*get_extra_state"):
        client.push("m", Remembering([range(3)]))
    client.push("m", Remembering(1))
    for text in b'["exec", "1"]', b'["dtype", "load"]', b"[" * 100_000, b"\xff":
        client.push("m", {"_extra_state.json": text}, partial=True)
        with pytest.raises(gradwire.InvalidArgumentError, match="no extra state that"):
            client.pull("m", into=Remembering())


def test_a_file_may_lack_extra_state_and_a_ties_second_name(client):
    target = nn.ModuleList([tied(), Remembering("kept")])
    sent = untied(nn.ModuleList([tied(), nn.Linear(1, 1)]))
    del sent["0.1.weight"]
    client.push("m", sent)
    client.pull("m", into=target)
    assert (target[1].extra, torch.equal(target[0][1].weight, sent["0.0.weight"])) == ("kept", True)


@pytest.mark.parametrize("pushed_first", [False, True])
def test_a_module_with_hooks_trains_and_feeds_its_like(client, pushed_first):
    alone, actor, data = Fused(), Fused(), torch.randn(3, 2, 5)
    model = Fused() if pushed_first else copy.deepcopy(alone)
    if pushed_first:
        client.push("m", alone)
    train_on(model, client.optimizer("m", model, optim.Adam(model.parameters())), data)
    client.pull("m", into=actor)
    assert_same(actor, train_on(alone, optim.Adam(alone.parameters()), data))


def test_a_tied_model_trains_from_an_untied_file(client):
    alone, model, data = tied(), tied(), torch.randint(700, [3, 2])
    client.push("m", untied(alone))
    train_on(model, client.optimizer("m", model, optim.SGD(model.parameters(), 9)), data)
    assert_same(model, train_on(alone, optim.SGD(alone.parameters(), 9), data))
