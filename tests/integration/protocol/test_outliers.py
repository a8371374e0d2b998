"""Each worker's norm and weight in a round's record, and who is named as an outlier."""

import csv
import io
import json
import math

import pytest
import torch
from support.bundles import BF16, FP16, INT8, Buffer, chunks, unpack
from support.robust import norm_of, results
from support.server import run
from support.stubs import background, together

from gradwire.v1 import reduce_pb2 as reduce

ZERO = {"w": [0.0]}


def one_round(api, values, weights=None, name="w"):
    calls = [
        background(api.step, {name: [float(value)]}, worker, weight=weight)
        for worker, value, weight in zip("abcde", values, weights or [1] * 5, strict=False)
    ]
    return results(calls)[0]


@pytest.mark.parametrize(
    ("encoding", "options"),
    [(0, {}), (FP16, {}), (BF16, {}), (INT8, {}), (0, {"overlap": True}), (0, {"max_norm": 1})],
)
def test_a_record_has_the_norm_of_what_each_worker_sent(api, encoding, options):
    def tensors(scale):
        return {
            "large": scale * torch.randn(70_001),
            "small": scale * torch.randn(3),
            "half": scale * torch.randn(9).bfloat16(),
            "wide": scale * torch.randn(1030).double(),
            "complex": scale * torch.randn(5, dtype=torch.cfloat),
        }

    api.train({**tensors(0), "stats": Buffer([0.0])}, round={"size": 3, **options})
    sent = [tensors(1), tensors(2), {"small": torch.randn(3)}]
    calls = [
        background(api.step, {**each, "stats": Buffer([1e9])}, name, weight=w, encoding=encoding)
        for each, name, w in zip(sent, "cab", (5, 7, 0.5), strict=True)
    ]
    record = results(calls)[0].round
    norms = [norm_of(unpack(chunks(sent[i], encoding))) for i in (1, 2, 0)]
    assert (record.workers, record.weights) == (["a", "b", "c"], [7, 0.5, 5])
    assert (list(record.norms), record.outliers) == (pytest.approx(norms, rel=1e-5), [])
    assert api.history() == [record]


def test_folded_contributions_keep_their_norms(start):
    api, size = start("--memory-limit=24MiB"), 2**20
    api.train({"w": torch.zeros(size)}, round={"size": 8})
    values = [1, 2, 1, 1e6, 2, 1, 2, 1]
    record = api.round(*({"w": torch.full([size], float(value))} for value in values))[0].round
    assert (record.summed_on_arrival, record.outliers) == (True, ["d"])
    assert list(record.norms) == pytest.approx([1024 * value for value in values], rel=1e-4)


@pytest.mark.parametrize("workers", [2, 3, 5])
@pytest.mark.parametrize("value", [1e6, 1e30])
def test_the_first_round_names_a_worker_that_sends_a_huge_value(api, workers, value):
    api.train(ZERO, round={"size": workers})
    record = one_round(api, [1, value, 2, 3, 0.5][:workers]).round
    assert (record.outliers, record.norms[1]) == (["b"], pytest.approx(value))


@pytest.mark.parametrize("settings", [{}, {"clip_norm": 1}], ids=["a moment", "the sum"])
def test_a_round_that_overflows_names_the_cause(api, settings):
    adam = reduce.ParameterGroup(all_remaining=True, learning_rate=1, adam={})
    api.train(ZERO, adam, round={"size": 3, "sum": True}, **settings)
    reply = one_round(api, [1, 3e38, 2], weights=[1, 2 if settings else 1, 1])
    assert (reply.outcome, reply.round.outliers) == ("SKIPPED", ["b"])
    assert list(reply.round.norms) == pytest.approx([1, 3e38, 2])


def test_a_nan_or_an_empty_contribution_makes_nobody_an_outlier(api):
    api.train(ZERO, round={"size": 4})
    record = one_round(api, [1, math.nan, 5, 0], weights=[2, 2, 0, 2]).round
    assert (record.norms, record.weights) == ([1, math.inf, 0, 0], [2, 0, 0, 2])
    assert record.outliers == []


def test_a_huge_weight_is_named_even_if_it_is_bounded(api):
    api.train(ZERO, round={"size": 3, "max_weight": 50})
    assert one_round(api, [0, 0, 0], weights=[1, 32, 32]).round.outliers == []
    reply = one_round(api, [1, 1, 3], weights=[25, 25, 1e20])
    assert (reply.round.weights, reply.round.outliers) == ([25, 25, 50], ["c"])
    assert (reply.round.total_weight, reply.tensors["w"].tolist()) == (100, [-2])


def test_rounds_of_one_seat_are_judged_by_the_other_workers_recent_ones(api):
    api.train(ZERO)

    def named(worker, value):
        return api.step({"w": [float(value)]}, worker).round.outliers

    assert [named(*each) for each in zip("abab", (1, 3, 0.01, 2), strict=True)] == [[]] * 4
    # It never becomes usual, even when nobody else has contributed for a long time.
    assert [named("bad", 1e6) for _ in range(300)] == [["bad"]] * 300
    assert (named("a", 5), named("c", 90)) == ([], ["c"])


def test_a_lone_worker_is_judged_by_itself_and_a_lasting_change_becomes_usual(api):
    api.train(ZERO)
    named = [api.step({"w": [value]}).round.outliers for value in [1.0] * 4 + [1e6] * 6]
    assert named == [[]] * 4 + [["a"]] * 4 + [[]] * 2


def test_tensors_that_take_turns_are_judged_apart(api):
    api.train({"large": [0.0], "small": [0.0]}, round={"size": 3})
    for _ in range(2):
        assert one_round(api, [1e4, 2e4, 1e4], name="large").round.outliers == []
        assert one_round(api, [1, 2, 1], name="small").round.outliers == []
    assert one_round(api, [1, 2, 30], name="small").round.outliers == ["c"]


def test_honest_workers_with_tiny_batches_are_not_named(api):
    """Near convergence, one hard example gives a norm that is many times the other workers'."""
    labels = torch.randint(10, [500])
    inputs = torch.randn(10, 32)[labels] + 1.5 * torch.randn(500, 32)
    adam = reduce.ParameterGroup(all_remaining=True, learning_rate=0.02, adam={})
    weights = torch.zeros(32, 10)
    api.train({"w": weights}, adam, round={"size": 3})
    for _ in range(150):
        weights.requires_grad_()
        losses = [
            torch.nn.functional.cross_entropy(inputs[batch] @ weights, labels[batch])
            for batch in torch.randint(500, [3, 4])
        ]
        gradients = [{"w": torch.autograd.grad(loss, weights)[0]} for loss in losses]
        weights = api.round(*gradients)[0].tensors["w"]
    records = api.history()
    assert max(max(each.norms) / sorted(each.norms)[1] for each in records) > 10
    assert [each.number for each in records if each.outliers] == []


def test_an_all_reduce_names_its_outlier(api):
    sent = {"a": 1.0, "b": 1e6, "c": 2.0}
    calls = [lambda n=n: api.all_reduce({"x": [sent[n]]}, n, 3, group="named") for n in sent]
    record = together(*calls)[0].round
    assert (list(record.norms), record.outliers) == (pytest.approx([1, 1e6, 2]), ["b"])


def test_the_log_and_the_history_name_the_outlier(start):
    api = start()
    api.train(ZERO, round={"size": 2})
    one_round(api, [1, 2])
    for _ in range(20):
        one_round(api, [1, 2**20], weights=[3, 4])
    lines = [line for line in api.server.log().splitlines() if "outlier" in line]
    assert "model m: worker b is an outlier in round 2: it sent a norm of 1.05e+06" in lines[0]
    assert len(lines) < 10

    def history(*flags):
        return run("gradwire", "history", "m", "--server", api.address, *flags).stdout

    header, quiet, named, *_ = history().splitlines()
    assert (header.split()[-1], quiet.split()[-1]) == ("OUTLIERS", "-")
    assert named.endswith("b (norm 1.0486e+06, weight 4)")
    row = list(csv.DictReader(io.StringIO(history("--csv"))))[1]
    assert (row["weights"], row["norms"], row["outliers"]) == ("3 4", "1 1048576", "b")
    found = json.loads(history("--json"))[1]
    assert (found["weights"], found["norms"], found["outliers"]) == ([3, 4], [1, 2**20], ["b"])
