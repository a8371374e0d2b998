"""No request ends the server or takes it past its limits."""

import concurrent.futures
import functools
import threading

import grpc
import pytest
import torch
from support.bundles import chunks
from support.server import SANITIZED, STALL, eventually
from support.stubs import Stream, Stubs, background, refused, requests, seconds, sgd, together

import gradwire
from gradwire.v1 import weights_pb2

MIB = 2**20
EXHAUSTED = "RESOURCE_EXHAUSTED"


def mebibytes(count, value=1.0):
    return {"w": torch.full([count * MIB // 4], value)}


def push_requests(tensors, model="m"):
    return requests(weights_pb2.PushRequest, weights_pb2.PushHeader(model=model), chunks(tensors))


@pytest.mark.parametrize("name", ["", "a/b", "..", "a@0", "-x", "a b", "é", "a\nb", "x" * 129])
def test_names_keep_to_their_grammar(api, name):
    api.train({"w": [0.0]})
    for call in (
        lambda: api.push({}, name),
        lambda: api.pull(name),
        lambda: api.step({}, name),
        lambda: api.all_reduce({}, "a", group=name),
        lambda: api.join(name),
    ):
        with refused("INVALID_ARGUMENT", "INVALID_NAME", "A-Z"):
            call()


def test_fixed_limits(api):
    api.train({"w": [0.0]})
    for call in (
        lambda: api.push({}, metadata={"k": "x" * 70_000}),
        lambda: api.push({}, keep_versions=1025),
        lambda: api.push({}, request_id="x" * 129),
        lambda: api.step({}, metrics={str(i): 0 for i in range(65)}),
        lambda: api.configure(round={"size": 4097}),
        lambda: api.configure(sgd(names=["x" * 1000] * 3200)),
        lambda: api.all_reduce({}, "a", tag="x" * 129),
    ):
        with refused(EXHAUSTED, "LIMIT_EXCEEDED"):
            call()
    assert api.version() == 1


def test_a_refusal_names_its_flag(start):
    api = start("--max-models=1", "--max-tensors=2", "--max-groups=1", "--max-streams=3")
    api.push({"a": [1.0], "b": [1.0]})
    held = [api.join("a", group="one")]
    for flag, call in [
        ("--max-models", lambda: api.push({}, "second")),
        ("--max-tensors", lambda: api.push({"a": [1.0], "b": [1.0], "c": [1.0]})),
        ("--max-tensors", lambda: api.push({"c": [1.0]}, partial=True)),
        ("--max-groups", lambda: api.all_reduce({}, "a", 1, group="two")),
    ]:
        with refused(EXHAUSTED, "LIMIT_EXCEEDED", flag):
            call()
    held += [api.join("b"), api.join("c")]
    with refused(EXHAUSTED, "TOO_MANY_STREAMS", "--max-streams"):
        api.pull()


def test_an_optimizer_waits_for_the_memory_of_a_push_that_is_under_way(start):
    api = start("--memory-limit=64MiB")
    api.push(mebibytes(10))
    given_up = threading.Event()

    def half_a_push():
        yield from list(push_requests(mebibytes(40), "other"))[:2]
        given_up.wait()

    push = api.weights.Push.future(half_a_push())
    eventually(lambda: next(iter(api.status())).server.host_memory.reserved_bytes >= 40 * MIB)
    configured = background(api.configure)
    assert not concurrent.futures.wait([configured], timeout=0.5).done
    push.cancel()
    given_up.set()
    assert configured.result().training.round.size == 1


def test_full_now_differs_from_can_never_fit(start):
    api = start("--memory-limit=32MiB")
    api.push(mebibytes(20))
    with refused(EXHAUSTED, "MEMORY_FULL", "--memory-limit"):
        api.push(mebibytes(16), "other")
    with refused(EXHAUSTED, "TOO_LARGE", "--memory-limit"):
        api.push(mebibytes(33), "other")
    with refused(EXHAUSTED, "TOO_LARGE", "--memory-limit"):
        api.configure()
    with refused(EXHAUSTED, "TOO_LARGE", "--memory-limit"):
        api.all_reduce(mebibytes(12), "a")
    api.delete()
    assert api.push(mebibytes(16), "other").accepted


@pytest.mark.parametrize("keep", [2, 3])
def test_training_is_refused_or_goes_on_whatever_the_kept_versions_sizes(start, keep):
    api, refusals = start("--memory-limit=16MiB"), []
    for size in range(4, 18):
        weights = {"w": torch.ones(size * 2**16)}
        api.push({"w": [0.0]}, keep_versions=keep)
        api.push(weights)
        try:
            api.configure()
        except grpc.RpcError as error:
            refusals.append(error.code().name)
        else:
            assert [api.step(weights).outcome for _ in range(keep + 1)] == ["APPLIED"] * (keep + 1)
        api.delete()
    assert set(refusals) == {EXHAUSTED}
    assert len(refusals) < 10


def test_any_number_of_workers_fits_the_limit(start):
    api = start("--memory-limit=24MiB")
    api.train(mebibytes(4, 0.0), round={"size": 24})
    for step in (1, 2):
        for reply in api.round(*[mebibytes(4, float(i)) for i in range(24)]):
            assert reply.round.summed_on_arrival
            torch.testing.assert_close(reply.tensors["w"].unique(), torch.tensor([-11.5 * step]))


def test_any_number_of_all_reduce_callers_fits_the_limit(start):
    api = start("--memory-limit=24MiB")
    futures = [background(api.all_reduce, mebibytes(4, float(i)), f"w{i}", 24) for i in range(24)]
    for future in futures:
        torch.testing.assert_close(future.result().tensors["w"].unique(), torch.tensor([11.5]))


def test_an_upload_waits_for_room_and_an_idle_one_is_cut_off(start):
    api = start("--memory-limit=32MiB", f"--idle-timeout={STALL}")
    stalled = Stream(api.weights.Push).send(push_requests(mebibytes(20), "stalled")[0])
    eventually(lambda: api.memory().reserved_bytes > 20 * MIB)
    assert api.push(mebibytes(20)).accepted
    with refused("DEADLINE_EXCEEDED", "IDLE", "--idle-timeout"):
        stalled.call.result()
    stalled.close()


def test_a_stream_that_never_sends_is_cut_off(start):
    api = start("--idle-timeout=0.2")
    silent = Stream(api.reduce.Step)
    with refused("DEADLINE_EXCEEDED", "IDLE"):
        list(silent.call)
    silent.close()


def test_aborted_and_refused_uploads_and_a_stalled_reader_leave_nothing_behind(start):
    api = start("--memory-limit=128MiB", f"--idle-timeout={STALL}")
    api.push(mebibytes(32))
    reader = Stubs(api.address, [("grpc.http2.bdp_probe", 0)]).start_pull()
    next(reader)
    api.delete()
    messages = push_requests(mebibytes(8))
    overlong = chunks(mebibytes(4))
    overlong.insert(1, chunks(mebibytes(6))[1])
    resident = []
    for attempt in range(200):
        aborted = Stream(api.weights.Push).send(*messages[:2])
        with refused("INVALID_ARGUMENT", "INVALID_TENSOR"):
            api.push_chunks(overlong)
        aborted.cancel()
        if attempt in (99, 199):
            eventually(lambda: api.memory().reserved_bytes == 0)
            resident.append(api.memory().resident_bytes)
    # A leak of one chunk an upload would be 400 MiB.
    assert SANITIZED or resident[1] - resident[0] < 64 * MIB
    with pytest.raises(grpc.RpcError):
        list(reader)


def test_a_push_that_waits_for_a_rounds_memory_does_not_keep_the_round_from_closing(start):
    api, tensors = start("--memory-limit=32MiB"), {"x": torch.ones(2 << 20)}
    policy = {"timeout": seconds(60)}
    first = background(api.all_reduce, tensors, "a", round=policy)
    eventually(lambda: api.group_status().open_rounds)
    push = background(api.push, {"w": torch.ones(26 << 18)})
    # The round gives up its staged contribution once the push waits.
    eventually(lambda: api.memory().reserved_bytes < 9 << 20)
    assert not push.done()
    second = api.all_reduce(tensors, "b", round=policy)
    assert [second.outcome, first.result().outcome] == ["APPLIED"] * 2
    assert push.result().accepted


def test_more_transfers_than_their_buffers_have_room_for_all_get_through(start):
    api = start("--memory-limit=48MiB", "--stream-window=8MiB")
    values = {"w": torch.ones(3 << 20)}

    def reduce(number):
        with gradwire.connect(api.address) as client:
            return client.all_reduce(f"g{number}", values, workers=1)["w"].all()

    assert all(together(*(functools.partial(reduce, number) for number in range(32))))
