"""Norms, outliers and their limits on a model that is split across three servers."""

import json

import pytest
import torch
from support.robust import combined, norm_of
from support.server import run
from support.training import each
from torch import nn

SIZE = 300_000


def test_norms_add_in_squares_and_a_median_is_that_of_one_server(cluster):
    sent = [{"w": torch.randn(SIZE)} for _ in range(3)]
    # Only the last shard can see this.
    sent[1]["w"][-1] = 1e6

    def work(client, gradients):
        model = nn.ParameterDict({"w": torch.zeros(SIZE)})
        local = torch.optim.SGD(model.parameters(), 1)
        with client.optimizer("m", model, local, workers=3, combine="median") as optimizer:
            model["w"].grad = gradients["w"]
            return model["w"], optimizer.step().round

    clients, reader = [cluster.connect() for _ in sent], cluster.connect()
    weights, record = each(work, clients, sent)[0]
    assert torch.equal(weights, -combined(sent, "median")["w"])
    norms = pytest.approx([norm_of(tensors) for tensors in sent], rel=1e-5)
    (kept,) = reader.history("m")
    assert next(reader.history("m", follow=True)) == kept
    assert (record.norms, record.outliers) == (kept.norms, kept.outliers) == (norms, ["b"])
    command = run("gradwire", "history", "m", "--json", "--server", ",".join(cluster.addresses))
    (printed,) = json.loads(command.stdout)
    assert (printed["norms"], printed["weights"], printed["outliers"]) == (norms, [1] * 3, ["b"])


@pytest.mark.parametrize("sparse", [False, True])
def test_max_norm_bounds_the_whole_contribution(cluster, group, sparse):
    # Rows of 7 elements straddle the ends of the shards' parts.
    values = torch.full([SIZE // 7, 7], 1e3)
    sent = {"x": values.to_sparse(1) if sparse else values}
    result = cluster.connect().all_reduce(group, sent, workers=1, max_norm=2)
    assert result.round.norms == pytest.approx([norm_of({"x": values})], rel=1e-4)
    assert norm_of({"x": result["x"].to_dense()}) == pytest.approx(2, rel=1e-4)
