"""Rounds with overlap, on stock stubs."""

import itertools
import math
import random
import time

import pytest
import torch
from support.bundles import FP16, INT8, Buffer, chunks, same_bits
from support.metrics import scrape
from support.server import STALL, eventually
from support.stubs import Stream, Stubs, background, refused, reply_of, requests, seconds, sgd

from gradwire.v1 import reduce_pb2 as pb

# The elements of a slice on the CPU.
SLICE = 65536
SLICES = 6


def filled(*values):
    """One value for each slice, the last for all that remain."""
    return (
        torch.tensor([*values, *values[-1:] * (SLICES - len(values))])
        .float()
        .repeat_interleave(SLICE)
    )


def by_slice(values, **fields):
    return chunks({"w": values}, chunk_bytes=4 * SLICE, **fields)


@pytest.fixture
def api(start):
    return start("--device=cpu", "--http-listen=127.0.0.1:0")


def train(api, size=2, **policy):
    return api.train({"w": filled(0)}, round={"size": size, "overlap": True, **policy})


def begin(api, worker, values, slices, **header):
    """A step whose first slices the server has read. `rest` is what is left to send."""
    messages = Stubs.step_requests(None, worker, pieces=by_slice(values), **header)
    return send(api, api.reduce.Step, messages, slices)


def send(api, method, messages, slices):
    expected = scrape(api.server)["received_bytes_total"] + 4 * SLICE * slices
    stream = Stream(method).send(*messages[:slices])
    stream.rest = messages[slices:]
    eventually(lambda: scrape(api.server)["received_bytes_total"] == expected)
    return stream


def open_round(api):
    return api.model_status().open_round


def test_weights_come_down_while_gradients_go_up_and_status_says_who_is_awaited(api):
    train(api)
    a, b = begin(api, "a", filled(1), SLICES), begin(api, "b", filled(3), 4)
    first = next(b.call)
    assert first.chunk.data[:4] == torch.tensor(-2.0).numpy().tobytes()
    eventually(lambda: open_round(api).arrived == ["a"])
    assert open_round(api).awaited == ["b"]
    assert api.pull().model.version.number == 1
    b.send(*b.rest)
    for reply in reply_of(a.call), reply_of(itertools.chain([first], b.call)):
        assert (reply.outcome, reply.round.partial_workers) == ("APPLIED", [])
        assert same_bits(reply.tensors["w"], filled(-2))


@pytest.mark.parametrize("seed", range(4))
def test_any_cuts_order_and_subset_give_the_bits_of_a_round_without_overlap(api, seed):
    generator = random.Random(seed)
    shapes = {f"t{i}": (generator.choice([0, 1, 1000, 70001, 200000]),) for i in range(8)}
    model = {name: torch.randn(shape) for name, shape in shapes.items()}
    model |= {"mean": Buffer(torch.randn(70000)), "count": Buffer(3)}
    adam = pb.ParameterGroup(all_remaining=True, learning_rate=0.1, adam={})
    for name, overlap in ("plain", False), ("overlap", True):
        api.train(model, adam, model=name, round={"size": 3, "overlap": overlap})
    for _ in range(3):
        uploads = []
        for worker in "abc":
            sent = {name: torch.randn(shapes[name]) for name in generator.sample(sorted(shapes), 6)}
            sent |= {"mean": Buffer(torch.randn(70000)), "count": Buffer(generator.randrange(9))}
            pieces = chunks(
                sent, generator.choice([0, FP16, INT8]), generator.randint(9999, 400000)
            )
            uploads.append({"worker": worker, "pieces": pieces, "weight": generator.randint(1, 5)})
        results = []
        for name in "plain", "overlap":
            steps = [background(api.step, None, model=name, **upload) for upload in uploads]
            results += [step.result().tensors for step in steps]
        for name in model:
            assert all(same_bits(result[name], results[0][name]) for result in results), name


@pytest.mark.parametrize("comes_back", [True, False])
def test_an_upload_that_is_ahead_rests_but_never_waits_out_the_timeout(api, comes_back):
    ones = torch.ones(40 * SLICE)
    policy = {"size": 2, "overlap": True, "timeout": seconds(3600 if comes_back else 2 * STALL)}
    api.train({"w": 0 * ones}, round=policy)
    a, b = begin(api, "a", ones, 4), begin(api, "b", ones, 4)
    # The round paces the uploads before it replies.
    first = next(a.call)
    assert open_round(api).awaited == ["a", "b"]
    before = scrape(api.server)["received_bytes_total"]
    a.send(*a.rest)
    if comes_back:
        time.sleep(0.5)
        assert scrape(api.server)["received_bytes_total"] - before < 4 * SLICE * 20
        b.send(*b.rest)
    reply = reply_of(itertools.chain([first], a.call))
    assert (reply.outcome, reply.round.partial_workers) == ("APPLIED", [] if comes_back else ["b"])
    assert same_bits(reply.tensors["w"], -ones)


def test_a_caller_may_write_all_before_it_reads(start):
    api = start(f"--idle-timeout={STALL}")
    api.train({"w": torch.zeros(100 * SLICE)}, round={"size": 1, "overlap": True})
    messages = Stubs.step_requests({"w": torch.ones(100 * SLICE)})
    stream = Stream(api.reduce.Step)
    # Each pause is well within the idle timeout, and together they are twice as long.
    for message in messages:
        stream.send(message)
        time.sleep(2 * STALL / len(messages))
    assert reply_of(stream.call).tensors["w"].eq(-1).all()


@pytest.mark.parametrize("place", [0, SLICE - 1, SLICE, 3 * SLICE + 5, SLICES * SLICE - 1])
@pytest.mark.parametrize("chunk_bytes", [100001, 2 << 20])
def test_a_nan_counts_in_the_slices_before_it_wherever_the_chunks_are_cut(api, place, chunk_bytes):
    train(api)
    bad = filled(5)
    bad[place] = math.nan
    sound = background(api.step, {"w": filled(1)}, "a")
    reply = api.step(None, "b", pieces=chunks({"w": bad}, chunk_bytes=chunk_bytes), request_id="1")
    expected = filled(*[-3] * (place // SLICE), -1)
    assert (reply.outcome, sound.result().outcome) == ("NOT_FINITE", "APPLIED")
    assert '"w"' in reply.reason
    assert reply.round.partial_workers == (["b"] if place >= SLICE else [])
    assert same_bits(reply.tensors["w"], expected)
    assert same_bits(sound.result().tensors["w"], expected)
    assert api.step({"w": bad}, "b", request_id="1").outcome == "NOT_FINITE"


def test_an_upload_lost_before_the_round_closes_gives_up_its_seat_and_counts_nowhere(api):
    train(api)
    lost = begin(api, "b", filled(100), 3, request_id="1")
    eventually(lambda: open_round(api).arrived == ["b"])
    lost.cancel()
    eventually(lambda: not api.model_status().HasField("open_round"))
    a = background(api.step, {"w": filled(1)}, "a")
    assert api.step({"w": filled(3)}, "b", request_id="1").outcome == "APPLIED"
    assert same_bits(a.result().tensors["w"], filled(-2))


def test_a_retry_takes_the_seat_of_an_attempt_that_hangs(api):
    train(api)
    hanging = begin(api, "b", filled(3), 3, request_id="1")
    eventually(lambda: open_round(api).arrived == ["b"])
    retry = background(api.step, {"w": filled(3)}, "b", request_id="1")
    with refused("ABORTED", "TAKEN_OVER"):
        next(hanging.call)
    api.step({"w": filled(1)}, "a")
    assert same_bits(retry.result().tensors["w"], filled(-2))


def test_once_a_slice_is_stepped_a_retry_only_fetches_and_a_push_waits(api):
    train(api)
    a, b = begin(api, "a", filled(1), SLICES), begin(api, "b", filled(3), 4, request_id="1")
    next(b.call)
    push = background(api.push, {"w": filled(7)}, keep_versions=2)
    time.sleep(0.2)
    assert not push.done()
    b.cancel()
    assert same_bits(reply_of(a.call).tensors["w"], filled(-2, -2, -2, -2, -1))
    assert push.result().model.version.number == 3
    retry = api.step({"w": filled(3)}, "b", request_id="1")
    assert (retry.outcome, retry.round.partial_workers) == ("PARTIAL", ["b"])
    assert same_bits(retry.tensors["w"], filled(7))
    assert len(api.history()) == 1


def test_the_timeout_ends_a_stalled_upload_whose_worker_still_gets_the_same_weights(api):
    train(api, timeout=seconds(STALL))
    a, b = begin(api, "a", filled(1), SLICES), begin(api, "b", filled(3), 3)
    expected = filled(-2, -2, -2, -1)
    assert same_bits(reply_of(a.call).tensors["w"], expected)
    reply = reply_of(b.send(*b.rest).call)
    assert reply.outcome == "PARTIAL"
    assert "timeout" in reply.reason
    assert same_bits(reply.tensors["w"], expected)


def test_the_worker_who_completes_an_abandoned_round_gets_the_whole_timeout(api):
    train(api, timeout=seconds(STALL))
    gone = begin(api, "a", filled(1), SLICES)
    eventually(lambda: open_round(api).arrived == ["a"])
    gone.cancel()
    eventually(lambda: open_round(api).age.seconds >= STALL)
    late = begin(api, "b", filled(3), 2)
    reply = reply_of(late.send(*late.rest).call)
    assert reply.outcome == "APPLIED"
    assert same_bits(reply.tensors["w"], filled(-2))


def test_slices_that_nobody_delivered_are_not_stepped(api):
    decay = sgd(momentum=0.5)
    decay.weight_decay = 1
    api.train({"w": filled(1)}, decay, round={"size": 1, "overlap": True})
    alone = begin(api, "a", filled(1), 4)
    next(alone.call)
    alone.cancel()
    eventually(lambda: api.version() == 2)
    assert same_bits(api.pull().tensors["w"], filled(-1, -1, -1, -1, 1))


def test_a_slice_whose_sum_overflows_is_not_stepped(api):
    train(api, sum=True)
    for reply in api.round(None, None, pieces=by_slice(filled(1, 3e38, 1))):
        assert same_bits(reply.tensors["w"], filled(-2, 0, -2))
        assert reply.round.gradient_norm == math.inf


def test_a_stale_or_refused_upload_disturbs_nothing(api):
    first = train(api, size=1, timeout=seconds(30))
    api.configure(round={"size": 1, "overlap": True}, max_staleness=0, replace=True)
    api.step({"w": filled(1)}, base=first)
    stale = api.step(None, pieces=by_slice(filled(9)), base=first)
    assert stale.outcome == "STALE"
    assert same_bits(stale.tensors["w"], filled(-1))
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "overlap", "reply"):
        api.step(None, pieces=by_slice(filled(9)), reply=pb.REPLY_NONE)
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "clip_norm", "overlap"):
        api.configure(round={"size": 1, "overlap": True}, clip_norm=1, replace=True)
    assert api.version() == 2


def test_more_workers_than_fit_the_memory_finish_their_round(start):
    api = start("--memory-limit=40MiB")
    size = 30 * SLICE
    api.train({"w": torch.zeros(size)}, round={"size": 8, "overlap": True})
    for reply in api.round(*({"w": torch.full([size], 2.0 * i)} for i in range(8))):
        assert reply.round.summed_on_arrival
        torch.testing.assert_close(reply.tensors["w"], torch.full([size], -7.0))


def test_a_stop_lets_the_round_finish_whole(start, tmp_path):
    flags = "--device=cpu", "--http-listen=127.0.0.1:0", f"--state-dir={tmp_path}"
    api = start(*flags)
    train(api, size=1)
    a = begin(api, "a", filled(1), 4)
    next(a.call)
    stopped = background(api.server.stop)
    eventually(lambda: "stopping" in api.server.log())
    a.send(*a.rest)
    stopped.result()
    again = start(*flags)
    assert same_bits(again.pull().tensors["w"], filled(-1))
    assert again.history()[0].partial_workers == []


def all_reduce(api, worker, tensors, slices, size=2):
    header = pb.AllReduceHeader(
        group="g", contributor={"worker": worker}, round={"size": size, "overlap": True}
    )
    messages = requests(pb.AllReduceRequest, header, chunks(tensors, chunk_bytes=4 * SLICE))
    return send(api, api.reduce.AllReduce, messages, slices)


@pytest.mark.parametrize("delivered", range(1, SLICES))
def test_an_all_reduce_averages_each_slice_over_those_who_delivered_it(api, delivered):
    a, b = (
        all_reduce(api, "a", {"w": filled(1)}, SLICES),
        all_reduce(api, "b", {"w": filled(3)}, delivered),
    )
    eventually(lambda: api.group_status().oldest_open_round.awaited == ["b"])
    b.cancel()
    reply = reply_of(a.call)
    assert (reply.outcome, reply.round.partial_workers) == ("APPLIED", ["b"])
    assert same_bits(reply.tensors["w"], filled(*[2] * delivered, 1))


def test_an_all_reduce_leaves_out_what_only_a_worker_who_lost_its_seat_had_sent(api):
    a = all_reduce(api, "a", {"w": filled(1)}, SLICES, size=3)
    lost = all_reduce(api, "x", {"other": filled(1)}, 2, size=3)
    eventually(lambda: api.group_status().oldest_open_round.arrived == ["a", "x"])
    lost.cancel()
    eventually(lambda: api.group_status().oldest_open_round.arrived == ["a"])
    others = [all_reduce(api, worker, {"w": filled(4)}, SLICES, size=3) for worker in "bc"]
    for stream in a, *others:
        tensors = reply_of(stream.call).tensors
        assert list(tensors) == ["w"]
        assert same_bits(tensors["w"], filled(3))


def test_a_tag_whose_workers_came_in_time_outlasts_another_rounds_uploads(api):
    def contribute(worker):
        return background(
            api.all_reduce, {"x": [1.0]}, worker, 3, tag="t", round={"timeout": seconds(STALL)}
        )

    first = contribute("a")
    eventually(lambda: api.group_status().open_rounds == 1)
    slow = all_reduce(api, "s", {"w": filled(1)}, 4, size=1)
    next(slow.call)
    timeout_ends = time.monotonic() + STALL
    expected = scrape(api.server)["received_bytes_total"] + 2 * 4
    others = [contribute("b"), contribute("c")]
    eventually(lambda: scrape(api.server)["received_bytes_total"] == expected)
    eventually(lambda: time.monotonic() > timeout_ends)
    slow.send(*slow.rest)
    assert [each.result().outcome for each in (first, *others)] == ["APPLIED"] * 3


def test_a_worker_step_that_takes_its_seat_early_keeps_its_checksum(api):
    api.push(values := {"w": torch.zeros(3 * SLICE)})
    training = pb.Training(worker_optimizer="Lion", round={"size": 1, "overlap": True})
    api.reduce.Configure(pb.ConfigureRequest(model="m", training=training))
    header = {
        "contributor": {"worker": "a"},
        "step": 1,
        "worker_step": {"model": "m", "checksum": 7},
    }
    messages = requests(pb.AllReduceRequest, header, chunks(values, chunk_bytes=4 * SLICE))
    assert reply_of(list(api.reduce.AllReduce(iter(messages), timeout=60))).checksum == 7
