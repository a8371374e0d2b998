"""What limits and names a bad worker survives a restart of the server."""

import math

import pytest
from support.bundles import Buffer
from support.stubs import refused

from gradwire.v1.reduce_pb2 import COMBINE_MEDIAN, REPLY_NONE


def test_the_policy_and_the_records_are_stored(start, tmp_path):
    api = start(f"--state-dir={tmp_path}")
    policy = {"size": 4, "combine": COMBINE_MEDIAN, "max_norm": 8, "max_weight": 0.5}
    api.train({"w": [0.0]}, round=policy)
    api.round(*({"w": [value]} for value in (1.0, 1e6, math.nan, 2.0)))
    (record,) = api.history()
    assert (record.outliers, record.norms[2]) == (["b"], math.inf)
    api.server.stop()

    api = start(f"--state-dir={tmp_path}")
    (stored,) = api.history()
    for field in ("weights", "norms", "outliers"):
        assert getattr(stored, field) == getattr(record, field)
    with refused("FAILED_PRECONDITION", "SETTINGS_CONFLICT", "median, max_norm 8, max_weight 0.5"):
        api.configure(round={"size": 4})


@pytest.mark.parametrize("max_norm", [0, 4])
def test_an_open_round_keeps_its_norms_and_its_bound(start, tmp_path, max_norm):
    def send(worker, value):
        tensors = {"w": [value], "stats": Buffer([value]), "value/v": Buffer([value])}
        return api.step(tensors, worker, reply=REPLY_NONE)

    api = start(f"--state-dir={tmp_path}")
    model = {"w": [0.0], "v": [0.0], "stats": Buffer([0.0])}
    api.train(model, round={"size": 4, "max_norm": max_norm})
    assert (send("a", 1.0).outcome, send("b", 1e6).outcome) == ("ACCEPTED", "ACCEPTED")
    api.server.stop()

    api = start(f"--state-dir={tmp_path}")
    send("c", 1.0)
    record = send("d", 2.0).round
    assert (list(record.norms), record.outliers) == (pytest.approx([1, 1e6, 1, 2]), ["b"])
    found = [api.pull().tensors[name].item() for name in model]
    assert found == pytest.approx([-2, 1, 1] if max_norm else [-250_001, 250_001, 250_001])
