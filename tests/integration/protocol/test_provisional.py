"""Provisional contributions, on stock stubs."""

import itertools
import math

import pytest
import torch
from support.bundles import Alias, Buffer, chunks, same_bits, unpack
from support.metrics import scrape
from support.server import STALL, eventually
from support.stubs import TIMEOUT, Stream, Stubs, refused, reply_of, seconds, sgd

from gradwire.v1 import reduce_pb2 as pb

SLICE = 65536
# Each tensor fills one chunk of the reply.
SIZE = 4 * SLICE
ADAM = pb.ParameterGroup(all_remaining=True, learning_rate=0.1, adam={"amsgrad": True})


def filled(value, names="zyx", dtype=torch.float32):
    return {name: torch.full([SIZE], value, dtype=dtype) for name in names}


def train(api, *groups, tensors=None, **policy):
    policy = {"size": 2, "overlap": True, **policy}
    return api.train(tensors or filled(0, "xyz"), *groups, round=policy)


def offer(api, worker, tensors, base, count=None, **header):
    """A provisional step that has sent `count` chunks. `rest` is what is left to send."""
    pieces = chunks(tensors, chunk_bytes=4 * SIZE)
    messages = Stubs.step_requests(
        None, worker, pieces=pieces, base=base, provisional=True, **header
    )
    stream = Stream(api.reduce.Step).send(*messages[:count])
    stream.rest = messages[count:] if count else []
    return stream


def confirm(stream, **metrics):
    return stream.send(*stream.rest, pb.StepRequest(confirmation={"metrics": metrics}))


def seated(api, *workers):
    eventually(lambda: api.model_status().open_round.arrived == list(workers))


def withdrawn(stream, *words):
    with refused("ABORTED", "WITHDRAWN", *words):
        reply_of(stream.call)
    stream.close()


def state_of(api):
    call = api.reduce.GetOptimizerState(pb.GetOptimizerStateRequest(model="m"), timeout=TIMEOUT)
    return unpack([response.chunk for response in call if response.HasField("chunk")])


def test_weights_come_down_in_the_uploads_order_and_count_once_all_have_confirmed(api):
    base = train(api, tensors=filled(0, "wxyz") | {"tie": Alias("z"), "mean": Buffer([0.0])})
    a = offer(api, "a", filled(1) | {"mean": Buffer([2.0])}, base, 2, metrics={"early": 1})
    b = offer(api, "b", filled(5, "zy"), base, 1, weight=3)
    early = [next(b.call), next(b.call)]
    assert [each.name for each in early[0].chunk.tensors] == [*"wzyx", "mean", "tie"]
    assert early[1].chunk.data[:4] == torch.tensor(-4.0).numpy().tobytes()
    confirm(a, loss=1)
    b.send(*b.rest)
    eventually(lambda: api.model_status().open_round.awaited == ["b"])
    assert api.pull().model.version.number == 1
    b.rest = []
    confirm(b, loss=5)
    for reply in reply_of(a.call), reply_of(itertools.chain(early, b.call)):
        assert (reply.outcome, dict(reply.round.metrics)) == ("APPLIED", {"loss": 4})
        firsts = {name: values[0].item() for name, values in reply.tensors.items()}
        assert firsts == {"w": 0, "z": -4, "y": -4, "x": -0.25, "mean": 2, "tie": -4}
        assert all(
            same_bits(each, reply.tensors[name]) for name, each in api.pull().tensors.items()
        )
    a.close(), b.close()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("group", [ADAM, sgd(0.1, momentum=0.9, dampening=0.5)])
def test_a_withdrawn_round_leaves_no_trace(api, group, steps, dtype):
    gradients = [{name: torch.randn(SIZE).to(dtype) for name in "zyx"} for _ in range(steps + 1)]
    faster = pb.ParameterGroup()
    faster.CopyFrom(group)
    faster.learning_rate, faster.all_remaining = 9, False
    runs = []
    for disturbed in False, True:
        train(api, group, tensors=filled(1, "xyz", dtype), size=1)
        for step, gradient in enumerate(gradients):
            if disturbed and step == steps:
                base = api.pull().model.version
                stream = offer(api, "a", filled(7, dtype=dtype), base, groups=[faster])
                next(stream.call)
                stream.cancel()
            assert api.step(gradient).outcome == "APPLIED"
        runs.append(api.pull().tensors | state_of(api))
        assert len(api.history()) == steps + 1
        api.delete()
    assert runs[0].keys() == runs[1].keys()
    assert all(same_bits(runs[0][name], runs[1][name]) for name in runs[0])


@pytest.mark.parametrize("cause", ["cut off", "not finite", "another call", "timeout"])
def test_one_contribution_that_fails_withdraws_the_others(api, cause):
    base = train(api, timeout=seconds(STALL if cause == "timeout" else 60))
    a = offer(api, "a", filled(1), base)
    b = offer(api, "b", filled(1, "zy") | filled(math.nan, "x"), base, 2)
    next(b.call)
    confirm(a)
    if cause == "cut off":
        b.cancel()
    elif cause == "not finite":
        confirm(b)
    elif cause == "another call":
        assert state_of(api) == {}
    withdrawn(a, "cut off" if cause == "timeout" else cause)
    b.cancel()
    assert (api.version(), api.history()) == (1, [])


def test_provisional_and_ordinary_contributions_never_share_a_round(api):
    base = train(api)
    a = confirm(offer(api, "a", filled(9), base))
    seated(api, "a")
    b = api.start_step(filled(1), "b")
    withdrawn(a, "ordinary")
    withdrawn(offer(api, "a", filled(9), base), "ordinary")
    assert api.step(filled(3), "a").tensors["x"][0] == b.result().tensors["x"][0] == -2
    withdrawn(offer(api, "a", filled(9), base), "`base`")
    a = offer(api, "a", filled(9), api.pull().model.version)
    seated(api, "a")
    api.push(filled(0, "xyz"))
    withdrawn(a, "pushed")


def test_a_confirmed_request_is_not_counted_again_by_its_retry(api):
    base = train(api, size=1)
    stream = confirm(offer(api, "a", filled(1), base, request_id="r"))
    assert reply_of(stream.call).outcome == "APPLIED"
    stream.close()
    again = api.step(filled(1), request_id="r", base=base)
    assert (again.outcome, again.tensors["x"][0], api.version()) == ("APPLIED", -1, 2)


def test_the_timeout_starts_at_the_first_confirmation(api):
    base = train(api, timeout=seconds(0.2))
    a = offer(api, "a", filled(1), base)
    eventually(lambda: api.model_status().open_round.age.ToTimedelta() > seconds(0.5))
    with refused("ABORTED", "ROUND_TIMED_OUT"):
        reply_of(confirm(a).call)
    a.close()


def test_a_server_without_room_for_the_saved_state_withdraws_and_steps_as_usual(start):
    api = start("--device=cpu", "--memory-limit=64MiB", "--http-listen=127.0.0.1:0")
    weights = {"x": torch.zeros(2 << 20)}
    train(api, ADAM, tensors=weights, size=1)
    gradient = {"x": torch.ones(2 << 20)}
    base = api.step(gradient).model.version
    withdrawn(confirm(offer(api, "a", gradient, base)), "no room")
    assert api.step(gradient).outcome == "APPLIED"
    assert scrape(api.server)['refusals_total{reason="WITHDRAWN"}'] == 1


def test_wrong_uses_are_refused_and_count_nothing(api):
    base = train(api, size=1)
    write = filled(1) | {"value/x": Buffer(torch.ones(SIZE))}
    for tensors, header in (write, {}), (filled(1), {"weight": 0}):
        with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "provisional"):
            api.step(tensors, base=base, provisional=True, **header)
    with refused("INVALID_ARGUMENT", "INCOMPLETE_UPLOAD", "confirmation"):
        api.step(filled(1), base=base, provisional=True)
    with refused("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED", "metric"):
        reply_of((stream := confirm(offer(api, "a", filled(1), base), **{"x" * 5000: 1})).call)
    stream.close()
    api.configure(replace=True)
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "overlap"):
        api.step(filled(1), base=base, provisional=True)
    assert api.version() == 1
