"""What the server promises about shared memory, whatever a client does with it."""

import fcntl
import math
import mmap
import os

import pytest
import torch
from support.bundles import raw, unpack
from support.server import eventually, rewrite
from support.sessions import Session, regions_of
from support.stubs import TIMEOUT, Stream, refused, reply_of, sgd

import gradwire
from gradwire.v1 import reduce_pb2 as reduce
from gradwire.v1 import weights_pb2 as weights
from gradwire.v1.data_pb2 import DrainRequest
from gradwire.v1.data_pb2_grpc import DataStub
from gradwire.v1.tensor_pb2 import TensorChunk

SIZE = 1 << 18
# Some builds of Python lack these constants of Linux.
F_ADD_SEALS, F_SEAL_WRITE = 1033, 8


def filled(value, size=SIZE):
    return {"w": torch.full([size], float(value))}


@pytest.fixture
def session(api):
    with Session(api) as opened:
        yield opened


def borrow(api, session, model="m"):
    """Pulls a model, and returns its chunks without reading or releasing them."""
    request = weights.PullRequest(model=model)
    return [each.chunk for each in api.weights.Pull(request, TIMEOUT, session.headers)]


def contents(session, chunks):
    return unpack(
        [TensorChunk(tensors=c.tensors, data=session.read(c), last=c.last) for c in chunks]
    )


def region_in(chunks):
    (extent,) = chunks[0].shared.extents
    return extent.region


def train(api, workers):
    api.push(filled(0))
    training = reduce.Training(groups=[sgd()], round={"size": workers})
    api.reduce.Configure(reduce.ConfigureRequest(model="m", training=training))


def contribute(api, session, worker, tensors, **shared):
    call = session.open(api.reduce.Step)
    header = reduce.StepHeader(model="m", contributor={"worker": worker})
    return call, session.upload(call, reduce.StepRequest, header, tensors, **shared)


def outcome(call):
    result = next(each.result for each in call.call if each.HasField("result"))
    call.close()
    return reduce.Outcome.Name(result.outcome)


def await_seat(api):
    eventually(lambda: any(part.model.open_round.arrived for part in api.status()))


def test_a_session_needs_the_key_from_its_call(api):
    with Session(api, key=b"0" * 16) as session:
        assert not session.started
        api.push(filled(1))
        assert not borrow(api, session)[0].HasField("shared")


def test_a_version_is_read_where_it_lies_and_cannot_be_changed(api, session):
    api.push(filled(1))
    first = borrow(api, session)
    with Session(api) as other:
        assert region_in(borrow(api, other)) == region_in(first)
    reopened = os.open(f"/proc/self/fd/{session.file(region_in(first))}", os.O_RDWR)
    for file in session.file(region_in(first)), reopened:
        for change in (
            lambda file: os.pwrite(file, b"x", 2000),
            lambda file: os.ftruncate(file, 0),
            lambda file: os.ftruncate(file, 1 << 30),
            lambda file: mmap.mmap(file, 0),
            lambda file: mmap.mmap(file, 0, prot=mmap.PROT_READ).madvise(mmap.MADV_REMOVE),
            lambda file: fcntl.fcntl(file, F_ADD_SEALS, F_SEAL_WRITE),
        ):
            with pytest.raises(PermissionError):
                change(file)
    os.close(reopened)
    assert torch.equal(contents(session, first)["w"], filled(1)["w"])


def test_memory_is_reused_only_for_its_own_model_and_only_once_released(api, session):
    api.push(filled(1))
    held = borrow(api, session)
    for value in range(2, 6):
        api.push(filled(value))
    assert torch.equal(contents(session, held)["w"], filled(1)["w"])
    session.release(held)

    def is_reused():
        api.push(filled(7))
        # Holding each version uses up the spare memory, in whatever order it was freed.
        borrow(api, session)
        return raw(filled(7)["w"]) == session.read(held[0])

    eventually(is_reused)
    api.delete("m")
    for value in range(8, 12):
        api.push(filled(value), model="other")
    assert raw(filled(7)["w"]) == session.read(held[0])


def test_a_reader_that_never_releases_blocks_no_push_and_keeps_its_bytes(start):
    api, size = start("--memory-limit=40MiB"), 4 << 20

    def is_shared_with_a_newcomer():
        with Session(api) as newcomer:
            return borrow(api, newcomer)[0].HasField("shared")

    with Session(api) as session:
        api.push(filled(1, size))
        held = borrow(api, session)
        for value in range(2, 5):
            api.push(filled(value, size))
        assert b"".join(map(session.read, held)) == raw(filled(1, size)["w"])
        assert region_in(held) in next(session.stream.call).dropped
        # The memory that it hoards is not the server's to free, so the server hands out no more.
        eventually(lambda: not is_shared_with_a_newcomer())
        os.close(session.files.pop(region_in(held)))
        eventually(is_shared_with_a_newcomer)


def test_copies_that_are_never_released_stay_within_the_servers_memory(start):
    api = start("--memory-limit=16MiB")
    api.push(filled(1))
    with Session(api) as session:
        shared = [borrow(api, session)[0].HasField("shared") for _ in range(100)]
        assert shared[0]
        assert sum(regions_of(api.server.process.pid)) < (128 + 16) << 20


def test_a_drain_lends_few_items_at_a_time_and_takes_them_back_if_it_is_cancelled(start):
    api = start()
    with gradwire.connect(api.address, shared_memory=False) as client:
        queue = client.queue("q", 10)
        for value in range(10):
            queue.put(filled(value))
    with Session(api) as session:
        drain = session.open(DataStub(api.channel).Drain).send(DrainRequest(header={"table": "q"}))
        for value in range(5):
            chunk = next(drain.call).chunk
            assert session.read(chunk) == raw(filled(value)["w"])
            if value < 2:
                session.release([chunk])
        assert len(regions_of(api.server.process.pid)) <= 4
        drain.cancel()
        assert next(session.stream.call).dropped


def test_a_revoked_token_sees_no_later_version(start, tmp_path):
    (tokens := tmp_path / "tokens").write_text(f"{'w' * 20}\n{'r' * 20} read-only\n")
    api = start(f"--token-file={tokens}")
    writer, reader = ([("authorization", f"Bearer {letter * 20}")] for letter in "wr")
    with refused("UNAUTHENTICATED", "BAD_TOKEN"):
        Session(api)

    def push(session, value):
        call = session.open(api.weights.Push)
        session.upload(call, weights.PushRequest, {"model": "m"}, filled(value))
        call.close()
        assert call.call.result().accepted

    with Session(api, writer) as ours, Session(api, reader) as theirs:
        push(ours, 1)
        theirs.release(held := borrow(api, theirs))
        asking = weights.PushRequest(header={"model": "m"}, chunk={"shared": {"id": 1}})
        with refused("PERMISSION_DENIED", "READ_ONLY"):
            theirs.open(api.weights.Push).send(asking).call.result()
        theirs.file(region_in(held))
        rewrite(tokens, "w" * 20)
        with refused("UNAUTHENTICATED", "BAD_TOKEN"):
            next(theirs.stream.call)
        for value in range(2, 6):
            push(ours, value)
        assert theirs.read(held[0]) == raw(filled(1)["w"])


def test_a_contribution_is_staged_in_its_own_sessions_memory(api, session):
    train(api, workers=2)
    first, ours = contribute(api, session, "a", filled(1))
    await_seat(api)
    with pytest.raises(PermissionError):
        os.ftruncate(next(iter(session.files.values())), 0)
    with Session(api) as other:
        second, _ = contribute(api, other, "b", filled(3))
        assert outcome(first) == outcome(second) == "OUTCOME_APPLIED"
    assert ours[:] == raw(filled(1)["w"])
    assert torch.equal(api.pull().tensors["w"], filled(-2)["w"])


@pytest.mark.parametrize("harm", ["a false peak", "a later write", "a hole"])
def test_changing_staged_memory_never_makes_weights_non_finite(api, session, harm):
    train(api, workers=2)
    lies = harm == "a false peak"
    first, memory = contribute(api, session, "a", filled(math.nan if lies else 1), peak=1)
    await_seat(api)
    if harm == "a later write":
        memory[:] = raw(filled(math.inf)["w"])
    elif harm == "a hole":
        memory.madvise(mmap.MADV_REMOVE)
    second, _ = contribute(api, session, "b", filled(3))
    outcome(first), outcome(second)
    assert torch.equal(api.pull().tensors["w"], filled(-1.5 if harm == "a hole" else 0)["w"])


@pytest.mark.parametrize("shared", [{}, {"peak": math.inf}, {"peak": math.nan}])
def test_a_chunk_without_a_finite_peak_is_scanned(api, session, shared):
    train(api, workers=1)
    call, _ = contribute(api, session, "a", filled(math.nan), **shared)
    assert outcome(call) == "OUTCOME_NOT_FINITE"


@pytest.mark.parametrize(
    "wrong", [{"region": 1}, {"offset": 4, "size": 4}, {"offset": 2**64 - 4}, {"size": 2**64 - 1}]
)
def test_an_extent_outside_the_grant_is_refused(api, session, wrong):
    train(api, workers=1)
    call = session.open(api.reduce.Step)
    header = reduce.StepHeader(model="m", contributor={"worker": "a"})
    grant, data = session.ask(call, reduce.StepRequest, header, filled(1))
    extent = {"region": grant.region, "size": len(data)} | wrong
    call.send(reduce.StepRequest(chunk={"shared": {"extents": [extent]}, "last": True}))
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "not granted"):
        reply_of(call.call)
    # The client might still be writing there, so the region is not granted again.
    call = session.open(api.reduce.Step)
    assert session.ask(call, reduce.StepRequest, header, filled(1))[0].region != grant.region
    call.cancel()


def test_an_upload_needs_a_session_to_share_memory(api):
    asking = weights.PushRequest(header={"model": "m"}, chunk={"shared": {"id": 1}})
    with refused("UNAVAILABLE", "NO_SESSION"):
        Stream(api.weights.Push).send(asking).call.result()


def test_an_ended_session_leaves_only_the_versions(start):
    api = start()
    with Session(api) as session:
        train(api, workers=1)
        call, _ = contribute(api, session, "a", filled(1))
        assert outcome(call) == "OUTCOME_APPLIED"
        unfinished = session.open(api.weights.Push)
        session.ask(unfinished, weights.PushRequest, {"model": "other"}, filled(1))
        assert len(regions_of(api.server.process.pid)) == 4
        unfinished.cancel()
    eventually(lambda: len(regions_of(api.server.process.pid)) <= 2)
