"""Rounds give PyTorch's numbers. tests/unit/aggregator has every optimizer option."""

import copy
import itertools
import math

import pytest
import torch
from support.bundles import BF16, FP16, Buffer, raw
from support.stubs import background, refused, sgd

from gradwire.v1 import reduce_pb2 as pb


def adam(**fields):
    return pb.ParameterGroup(all_remaining=True, learning_rate=0.1, adam={}, **fields)


@pytest.mark.parametrize("value", [40000.0, 70000.0, 1e-9])
def test_fp16_keeps_large_and_small_values(api, value):
    api.train({"w": torch.zeros(2000)}, round={"size": 2})
    gradient = {"w": torch.full([2000], value)}
    reply, _ = api.round(gradient, gradient, encoding=FP16, reply_encoding=FP16)
    torch.testing.assert_close(-reply.tensors["w"], gradient["w"], rtol=1e-3, atol=0)


@pytest.mark.parametrize(("up", "down"), [(FP16, 0), (0, FP16), (BF16, 0), (0, BF16)])
def test_each_direction_is_compressed_on_its_own(api, up, down):
    api.train({"w": [0.0]})
    reply = api.step({"w": [1 + 2**-12]}, encoding=up, reply_encoding=down)
    assert reply.tensors["w"].item() == -1
    assert api.pull().tensors["w"].item() == (-1 if up else -1 - 2**-12)


def test_bfloat16_gradients_are_summed_in_float32(api):
    api.train({"w": [0.0]}, round={"size": 8})
    gradients = [{"w": torch.tensor([value], dtype=torch.bfloat16)} for value in [256] + [1] * 7]
    assert api.round(*gradients)[0].tensors["w"].item() == -32.875


def test_a_bfloat16_model_has_float32_master_weights(api):
    api.train({"w": torch.ones(1, dtype=torch.bfloat16)})
    for _ in range(64):
        reply = api.step({"w": [2.0**-10]})
    assert reply.tensors["w"].dtype == torch.bfloat16
    assert reply.tensors["w"].item() == 1 - 2**-4


@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_non_finite_gradient_fills_its_seat_and_counts_for_nothing(api, fault):
    size = 3 * 2**19
    api.train({"w": torch.zeros(size)}, adam(), round={"size": 3})
    spoiled = torch.ones(size)
    spoiled[-1] = fault
    a, b, c = api.round({"w": torch.ones(size)}, {"w": torch.full([size], 3.0)}, {"w": spoiled})
    assert [a.outcome, b.outcome, c.outcome] == ["APPLIED", "APPLIED", "NOT_FINITE"]
    assert '"w"' in c.reason
    assert a.round.gradient_norm == pytest.approx(2 * math.sqrt(size))
    assert torch.equal(a.tensors["w"], c.tensors["w"])
    following = api.round(*[{"w": torch.full([size], 2.0)}] * 3)[0]
    torch.testing.assert_close(following.tensors["w"], torch.full([size], -0.2))


def weighted(api, *weights):
    futures = [
        background(api.step, {"w": [value]}, worker, weight=weight)
        for worker, value, weight in zip("ab", [1.0, 5.0], weights, strict=True)
    ]
    return futures[0].result(), futures[1].result()


@pytest.mark.parametrize(("summed", "expected"), [(False, -2), (True, -8)])
def test_weights(api, summed, expected):
    api.train({"w": [0.0]}, round={"size": 2, "sum": summed})
    reply, _ = weighted(api, 3, 1)
    assert (reply.tensors["w"].item(), reply.round.total_weight) == (expected, 4)


def test_a_round_of_weight_zero_changes_nothing(api):
    api.train({"w": [1.0]}, round={"size": 2})
    for reply in weighted(api, 0, 0):
        assert (reply.outcome, reply.model.version.number) == ("SKIPPED", 1)
        assert reply.tensors["w"].item() == 1


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf])
def test_a_bad_weight_is_refused(api, weight):
    api.train({"w": [0.0]})
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "weight"):
        api.step({"w": [1.0]}, weight=weight)
    assert api.version() == 1


def test_a_mean_of_huge_values_fits_and_their_sum_is_skipped(api):
    api.train({"w": [0.0]}, round={"size": 2})
    assert api.round({"w": [3e38]}, {"w": [3e38]})[0].tensors["w"].item() == pytest.approx(-3e38)
    api.train({"w": [0.0]}, model="summed", round={"size": 2, "sum": True})
    reply, _ = api.round({"w": [3e38]}, {"w": [3e38]}, model="summed")
    assert (reply.outcome, reply.tensors["w"].item()) == ("SKIPPED", 0)


def test_buffers_are_combined_and_never_stepped(api):
    def state(count, seen, variance=None):
        tensors = {"w": [1.0], "count": Buffer([count]), "seen": Buffer([seen, False])}
        return tensors | ({"running_var": Buffer([variance])} if variance else {})

    api.train(state(0, False, 1.0), adam(weight_decay=0.5), round={"size": 3})
    sent = state(10, False, 0.001), state(13, True, 0.003), state(11, False)
    tensors = api.round(*sent, encoding=FP16, reply_encoding=FP16)[0].tensors
    assert tensors["count"].item() == 13
    assert tensors["seen"].tolist() == [True, False]
    assert tensors["running_var"].item() == pytest.approx(0.002, rel=1e-6)


def test_a_missing_gradient_is_zero_and_an_absent_one_is_no_step(api):
    group = sgd()
    group.weight_decay = 0.5
    api.train({"a": [0.0], "b": [0.0], "c": [8.0]}, group, round={"size": 2})
    tensors = api.round({"a": [2.0], "b": [4.0]}, {"a": [4.0]})[0].tensors
    assert {name: t.item() for name, t in tensors.items()} == {"a": -3, "b": -2, "c": 8}


def test_arrival_order_does_not_change_the_bits(api):
    results = set()
    for order in itertools.permutations(zip("abc", [1e8, 1.0, -1e8], strict=True)):
        api.train({"w": [0.0]}, round={"size": 3})
        futures = [api.start_step({"w": [value]}, worker) for worker, value in order]
        results.add(raw(futures[0].result().tensors["w"]))
    assert len(results) == 1


OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.1}),
    "adam": (torch.optim.Adam, {"eps": 1e-4, "amsgrad": True}),
    "adamw": (torch.optim.AdamW, {}),
    "rmsprop": (torch.optim.RMSprop, {"alpha": 0.9, "momentum": 0.5, "centered": True}),
    "adagrad": (torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
}


@pytest.mark.parametrize("algorithm", OPTIMIZERS)
def test_three_workers_equal_one_process_on_the_joined_batch(api, algorithm):
    kind, options = OPTIMIZERS[algorithm]
    layers = torch.nn.Linear(5, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2)
    alone = torch.nn.Sequential(*layers).double()
    worker = copy.deepcopy(alone)
    named = dict(alone.named_parameters())
    rates = {("0.weight", "2.weight"): 0.01, ("0.bias", "2.bias"): 0.03}
    optimizer = kind(
        [{"params": [named[n] for n in names], "lr": rate} for names, rate in rates.items()],
        **options,
    )
    groups = [
        pb.ParameterGroup(names=names, learning_rate=rate, **{algorithm: options})
        for names, rate in rates.items()
    ]
    api.train(alone.state_dict(), *groups, round={"size": 3}, clip_norm=0.4)

    def backward(model, inputs):
        model.zero_grad()
        (model(inputs) - inputs[:, :2].sin()).square().mean().backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    for _ in range(25):
        batch = torch.randn(12, 5, dtype=torch.float64)
        futures = [
            background(api.step, backward(worker, share), name, weight=len(share))
            for name, share in zip("abc", batch.split([2, 3, 7]), strict=True)
        ]
        backward(alone, batch)
        norm = torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.4)
        optimizer.step()
        reply = futures[0].result()
        worker.load_state_dict(reply.tensors)
        assert reply.round.gradient_norm == pytest.approx(norm.item())
    torch.testing.assert_close(worker.state_dict(), alone.state_dict(), rtol=1e-9, atol=1e-11)


def test_an_upload_may_repeat_all_or_part_of_the_last_uploads_specs(api):
    # The specs travel 5,000 to a message, so some uploads differ only in their second message.
    names = [f"w{i}" for i in range(5003)]
    api.train({name: [0.0] for name in names})
    expected = dict.fromkeys(names, 0)
    for sent in names, names, names[:-1], names[:5000], names, [*names[:5000], names[-1]]:
        reply = api.step({name: [1.0] for name in sent})
        for name in sent:
            expected[name] -= 1
        assert {name: value.item() for name, value in reply.tensors.items()} == expected
