"""Sparse gradients, on one server and on shards, against PyTorch in one process."""

import copy
import random

import numpy as np
import pytest
import torch
from support.training import assert_same, each, through_a_file
from torch import nn, optim
from torch.testing import assert_close

import gradwire

KINDS = {
    "SGD": lambda parameters: optim.SGD(parameters, 0.1),
    "momentum": lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9),
    "Adagrad": lambda parameters: optim.Adagrad(parameters, 0.1, lr_decay=0.01),
    "SparseAdam": lambda parameters: optim.SparseAdam(list(parameters), 0.1),
}


@pytest.fixture(params=[1, 2], ids=["one server", "shards"])
def pair(request, addresses, connect):
    return [connect(addresses(request.param)) for _ in range(2)]


def table(rows=300, width=7, **options):
    """With two shards, a row lies across their border."""
    return nn.Embedding(rows, width, sparse=True, **options)


def lookups(steps, rows=300):
    borders = torch.tensor([146, 292]) % rows
    return [[torch.cat([torch.randint(rows, [n]), borders]) for n in (3, 6)] for _ in range(steps)]


def train(model, optimizer, inputs, **options):
    for rows in inputs:
        optimizer.zero_grad()
        (model(rows) - 1).square().mean().backward()
        optimizer.step(
            **({"weight": len(rows), **options} if hasattr(optimizer, "step_on") else {})
        )
    return model


def sparse(shape, count, dims=1, dtype=torch.float32):
    indices = torch.stack([torch.randint(size, [count]) for size in shape[:dims]])
    values = torch.randn(count, *shape[dims:], dtype=dtype)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


@pytest.mark.parametrize(
    ("kind", "step_on"),
    [*((kind, None) for kind in KINDS), ("momentum", "workers"), ("Adagrad", "workers")],
)
def test_two_workers_equal_one_process(pair, kind, step_on):
    model, inputs = table(), lookups(5)

    def work(client, number):
        own = copy.deepcopy(model)
        with client.optimizer(
            "m", own, KINDS[kind](own.parameters()), workers=2, step_on=step_on
        ) as o:
            return train(own, o, [step[number] for step in inputs])

    first, second = each(work, pair, [0, 1])
    train(model, KINDS[kind](model.parameters()), map(torch.cat, inputs))
    assert_same(first, model)
    assert_same(first, second, rtol=0, atol=0)
    assert_close(pair[0].pull("m").tensors["weight"], first.weight, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "SparseAdam"])
def test_two_rows_of_many_cost_little_each_way(pair, kind):
    model, totals = table(100_000, 16), []
    optimizer = pair[0].optimizer("m", model, KINDS[kind](model.parameters()), workers=1)
    inputs = [torch.tensor([5, 99_999]), torch.tensor([7, 7, 8])]
    train(model, optimizer, inputs, progress=lambda _, total: totals.append(total))
    assert 0 < max(totals) <= 2 * (16 * 4 + 8)


def test_a_worker_that_is_behind_gets_every_row_that_it_missed(connect):
    pair = connect(), connect()
    models = [table(3000), table(3000)]
    optimizers = [
        client.optimizer("m", model, KINDS["SGD"](model.parameters()), workers=1)
        for client, model in zip(pair, models, strict=True)
    ]
    draw, totals = random.Random(0), []
    for rows, _ in lookups(20, 3000):
        number = draw.randrange(2)
        train(models[number], optimizers[number], [rows], progress=lambda _, n: totals.append(n))
        assert models[number].weight.equal(pair[0].pull("m").tensors["weight"])
    assert max(totals) < models[0].weight.nbytes / 20


def test_writes_ties_and_a_push_reach_every_row(pair):
    def build():
        torch.manual_seed(0)
        shared = table()
        return nn.ModuleDict({"a": shared, "b": shared, "c": nn.Linear(7, 1)})

    def run(model, optimizer, pushes):
        for step, (rows, _) in enumerate(inputs):
            optimizer.zero_grad()
            model["c"](model["a"](rows) + model["b"](rows + 1 - (rows == 299) * 2)).sum().backward()
            optimizer.step()
            if step == 1:
                model["a"].weight.data[200] = 5
            if step == 3:
                model["a"].weight.data[100] = 6
                if pushes:
                    pair[1].push("m", model)
                    optimizer.pull()
        return model

    inputs, ours, theirs = lookups(6), build(), build()
    run(ours, pair[0].optimizer("m", ours, optim.SGD(ours.parameters(), 0.01), workers=1), True)
    assert_same(ours, run(theirs, optim.SGD(theirs.parameters(), 0.01), False))


@pytest.mark.parametrize("step_on", ["server", "workers"])
def test_sparse_momentum_resumes_and_is_clipped(client, step_on):
    def clipped(optimizer, *_):
        (gradient,) = (each.grad for each in optimizer.param_groups[0]["params"])
        gradient.mul_(min(1, 0.1 / (gradient.to_dense().norm().item() + 1e-6)))

    inputs, plain = [rows for rows, _ in lookups(6)], table()
    (local := KINDS["momentum"](plain.parameters())).register_step_pre_hook(clipped)
    train(plain, local, inputs[:2])
    weights, state = through_a_file((plain.state_dict(), local.state_dict()))
    for part, loads in (inputs[2:4], True), (inputs[4:], False):
        model = table()
        options = {"workers": 1, "step_on": step_on, "clip_norm": 0.1}
        with client.optimizer("m", model, KINDS["momentum"](model.parameters()), **options) as o:
            if loads:
                model.load_state_dict(weights)
                o.load_state_dict(state)
            train(model, o, part)
    assert_same(model, train(plain, local, inputs[2:]))


@pytest.mark.parametrize("seed", range(6))
def test_all_reduce_equals_the_dense_sum(pair, group, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    types = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]
    forms = {
        "rows": ((draw.randint(1, 900), draw.randint(1, 9)), 1),
        "elements": ((40, 70), 2),
        "blocks": ((9, 50, 3, 2), 2),
        "vector": ((5000,), 1),
        "wide": ((3, 1500), 1),
    }
    kinds = {name: draw.choice(types) for name in forms}
    sent = [
        {
            name: sparse(shape, draw.choice([0, 1, 200]), dims, kinds[name]).coalesce()
            for name, (shape, dims) in forms.items()
        }
        | {"dense": torch.randn(3000), "mixed": sparse((700, 3), 9), "mine": sparse((6, 2), 2)}
        for _ in pair
    ]
    sent[1] |= {"mixed": sent[1]["mixed"].to_dense(), "mine": None}
    options = {"workers": 2, "sum": seed % 2 == 0, "overlap": seed % 3 == 0}
    weights = [1, 3] if options["sum"] else [0.25, 0.75]
    results = each(lambda c, s, w: c.all_reduce(group, s, weight=w, **options), pair, sent, [1, 3])
    for name, first in sent[0].items():
        terms = [
            (own[name], w) for own, w in zip(sent, weights, strict=True) if own[name] is not None
        ]
        expected = sum(term.to_dense().to(torch.complex128) * weight for term, weight in terms)
        for result in results:
            found = result[name]
            assert found.is_sparse == (name not in ("dense", "mixed"))
            assert_close(
                found.to_dense(),
                (expected if first.is_complex() else expected.real).to(first.dtype),
            )
            if found.is_sparse:
                union = sum(
                    (term.to(torch.complex128) for term, _ in terms[1:]), first.to(torch.complex128)
                )
                assert found.is_coalesced()
                assert found.indices().equal(union.coalesce().indices())


@pytest.mark.parametrize("compression", ["fp16", "bf16", "int8"])
def test_rows_are_compressed(pair, group, compression):
    for _ in range(2):
        sent = sparse((5000, 8), 300).coalesce()
        options = {"workers": 1, "compression": compression, "error_feedback": True}
        found = pair[0].all_reduce(group, {"x": sent}, **options)["x"]
        assert not found.values().equal(sent.values())
        assert_close(found, sent, rtol=0, atol=0.05)


def test_into_takes_either_layout(client, group):
    sent = {"same": sparse((9, 2), 3), "a": sparse((9, 2), 3), "b": torch.ones(9, 2)}
    sent["c"] = sparse((9, 2), 3)
    expected = {name: value.to_dense() for name, value in sent.items()}
    into = {"same": sent["same"], "a": torch.ones(9, 2), "b": sparse((9, 2), 1)}
    into["c"] = np.ones((9, 2), np.float32)
    before = dict(into)
    reduced = client.all_reduce(group, sent, into=into, workers=1)
    assert all(reduced[name] is into[name] is before[name] for name in sent)
    assert_close({name: torch.as_tensor(v).to_dense() for name, v in into.items()}, expected)


def test_bad_rows_are_explained(pair, group):
    nan = torch.sparse_coo_tensor([[1]], [[torch.nan]], (4, 1), check_invariants=True)
    assert pair[0].all_reduce(group, {"x": nan}, workers=1).outcome == "not_finite"
    with pytest.raises(gradwire.InvalidArgumentError, match=r"x. is sparse.*send it dense"):
        pair[0].all_reduce(group, {"x": torch.eye(2).long().to_sparse()}, workers=1)
    with pytest.raises(gradwire.InvalidArgumentError, match=r"only a gradient.*to_dense"):
        pair[0].push("m", {"x": torch.eye(2).to_sparse()})
