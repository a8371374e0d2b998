"""A refresh of the server's copy that reaches only some shards before the last worker dies."""

import copy

import pytest
import torch
from support.server import eventually
from support.training import train_on
from torch import nn, optim

import gradwire
from gradwire._transport.connection import Connection


def join(client):
    model = nn.Linear(5, 1000)
    return model, client.optimizer("m", model, optim.NAdam(model.parameters(), 0.01), timeout=30)


def copies_steps(client):
    return [each.model.steps for each in client.status().models]


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("later_steps", [0, 1])
def test_a_pull_refuses_the_mix_and_a_restart_reports_it(
    cluster, monkeypatch, caplog, earlier_steps, later_steps
):
    observer, dying = cluster.connect(retry_timeout=0), cluster.connect()
    model, optimizer = join(dying)
    train_on(model, optimizer, torch.randn(earlier_steps, 4, 5))
    join(cluster.connect())[1].close()
    train_on(model, optimizer, torch.randn(3, 4, 5))
    newer, exchange = earlier_steps + 3, Connection.exchange

    def lose_one_part(connection, method, upload, *arguments):
        if method == "Reduce/SetOptimizerState" and (
            connection.address == cluster.addresses[1]
            or upload.request.header.restore.steps != newer
        ):
            eventually(lambda: copies_steps(observer) == [newer, earlier_steps, newer])
            raise gradwire.UnavailableError("the link is down")
        return exchange(connection, method, upload, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Connection, "exchange", lose_one_part)
        # Before a load, the worker refreshes the copy.
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        train_on(model, optimizer, torch.randn(later_steps, 4, 5))
        dying._shards.close()
        eventually(lambda: not any(each.members for each in observer.status().models))
    with pytest.raises(gradwire.ConflictError) as refused:
        observer.pull("m")
    assert refused.value.reason == "SHARDS_DIFFER"

    model, optimizer = join(cluster.connect())
    assert "shard 1: shard 1:" not in caplog.text
    assert f"are from steps {newer}, {earlier_steps}, {newer}" in caplog.text
    assert ("state starts afresh" in caplog.text) == (not earlier_steps) == (not optimizer.state)
    train_on(model, optimizer, torch.randn(1, 4, 5))
    optimizer.close()
    assert copies_steps(observer) == [optimizer.steps] * 3
    torch.testing.assert_close(observer.pull("m").tensors, dict(model.state_dict()))
