"""Deltas through stock stubs, against the layout that docs/protocol.md gives."""

import pytest
import torch
from support import deltas
from support.bundles import BF16, Alias, any_bits, same_bits
from support.deltas import chunk_of, nudge
from support.stubs import refused

from gradwire.v1 import tensor_pb2 as pb


def received(api, base, **fields):
    """Returns the specs of a pull, and its bytes."""
    chunks = [response.chunk for response in api.start_pull(base=base, **fields)]
    return [s for chunk in chunks for s in chunk.tensors], b"".join(c.data for c in chunks)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
)
def test_deltas_go_up_and_come_down_as_the_page_says(api, dtype):
    first = any_bits(dtype, 3, 2200)
    second = torch.where(torch.rand(3, 2200) < 0.05, any_bits(dtype, 3, 2200), first)
    third = nudge(second.clone(), 0.02)
    base = api.push({"w": first}).model.version
    api.push_chunks([chunk_of("w", first, deltas.make(first, second))])
    assert same_bits(api.pull().tensors["w"], second)
    api.push({"w": third})
    (spec,), data = received(api, base)
    assert (spec.sparse.form, tuple(spec.sparse.shape)) == (pb.SPARSE_FORM_DELTA, (3, 2200))
    assert same_bits(deltas.apply(first, data), third)


def test_only_a_caller_that_asks_gets_deltas_and_only_within_an_epoch(api):
    w = torch.randn(1000)
    base = api.push({"w": w, "tied": Alias("w"), "tiny": [1.0]}).model.version
    api.push({"w": w, "tied": Alias("w"), "tiny": [1.0]})
    specs, data = received(api, base)
    assert [(s.HasField("sparse"), s.alias_of) for s in specs] == [
        (True, ""),
        (True, "w"),
        (False, ""),
    ]
    assert data[:16] == deltas.pack({}, deltas.checksum(w))
    (alone,), data = received(api, base, names=["tied"])
    assert (alone.alias_of, len(data)) == ("", 16)
    for fields in (
        {"base": None, "have": base},
        {"base": pb.Version(number=1, epoch="other")},
        {"base": pb.Version(number=3)},
        {"base": base, "encoding": BF16},
    ):
        assert not any(spec.HasField("sparse") for spec in received(api, **fields)[0])


W = torch.arange(1000, dtype=torch.int16)
SUM = deltas.checksum(W + (W == 5))
BAD = {
    "index": (deltas.pack({1000: 1}, SUM), "index beyond"),
    "huge index": (deltas.pack({2**64 - 1: 1}, SUM), "index beyond"),
    "high count": (deltas.pack({5: 1}, SUM, count=3), "than its count"),
    "huge count": (deltas.pack({5: 1}, SUM, count=2**63), "count of"),
    "low count": (deltas.pack({5: 1}, SUM, count=0), "more bytes"),
    "difference": (deltas.pack({5: 2**16 + 1}, SUM), "too large"),
    "short": (b"delta", "too short"),
    "empty": (b"", "too short"),
}


@pytest.mark.parametrize(("delta", "words"), BAD.values(), ids=BAD)
def test_a_malformed_delta_changes_nothing(api, delta, words):
    api.push({"w": W})
    with refused("INVALID_ARGUMENT", "INVALID_TENSOR", 'delta of "w"', words):
        api.push_chunks([chunk_of("w", W, delta)])
    pulled = api.pull()
    assert (pulled.model.version.number, same_bits(pulled.tensors["w"], W)) == (1, True)


def test_a_delta_that_does_not_fit_changes_nothing_and_a_retry_counts_once(api):
    good = deltas.pack({5: 1}, SUM)
    with refused("FAILED_PRECONDITION", "DELTA_MISMATCH", "does not have"):
        api.push_chunks([chunk_of("w", W, good)])
    assert not any(part.HasField("model") for part in api.status())
    api.push({"w": W})
    for chunk, words in (
        (chunk_of("w", W, deltas.pack({5: 1}, SUM ^ 1)), "checksum"),
        (chunk_of("w", W, deltas.pack({}, SUM)), "checksum"),
        (chunk_of("v", W, good), "does not have"),
        (chunk_of("w", W[:999], good), "int16 (999)"),
    ):
        with refused("FAILED_PRECONDITION", "DELTA_MISMATCH", words):
            api.push_chunks([chunk])
    for _ in range(2):
        assert api.push_chunks([chunk_of("w", W, good)], request_id="a").model.version.number == 2
    with refused("FAILED_PRECONDITION", "DELTA_MISMATCH"):
        api.push_chunks([chunk_of("w", W, good)], request_id="b")
    assert api.pull().tensors["w"][5] == 6


def test_a_delta_for_a_huge_tensor_is_refused_at_once(api):
    api.push({"w": W})
    chunk = chunk_of("w", W, deltas.pack({5: 1}, SUM))
    chunk.tensors[0].sparse.shape[:] = [2**48]
    with refused("RESOURCE_EXHAUSTED", "TOO_LARGE"):
        api.push_chunks([chunk])


def test_deltas_count_against_the_limit_once_and_give_way(start):
    api, w = start("--memory-limit=20MiB"), any_bits(torch.bfloat16, 2 << 20)
    base = api.push({"w": w}).model.version
    empty = api.memory().reserved_bytes
    for _ in range(3):
        api.push({"w": nudge(w, 0.03)})
    logged = api.memory().reserved_bytes
    size = len(received(api, base)[1])
    assert 100_000 < size < logged - empty < 2 * size
    merged = api.memory().reserved_bytes
    assert size <= merged - logged < size + 2000
    assert {len(received(api, base)[1]) for _ in range(3)} == {size}
    assert api.memory().reserved_bytes == merged
    api.push({"w": torch.zeros((16 << 20) - 100_000, dtype=torch.uint8)}, "large")
    assert len(received(api, base)[1]) == w.nbytes


def test_a_model_without_delta_readers_keeps_no_deltas(start):
    api, w = start(), any_bits(torch.bfloat16, 100_000)
    api.train({"w": torch.ones(100_000)}, model="trained")
    api.push({"w": w})
    empty = api.memory().reserved_bytes
    for _ in range(17):
        api.step({"w": (torch.arange(100_000) % 100 == 0).float()}, model="trained")
        api.push({"w": nudge(w)})
        api.pull(worker="evaluator")
    assert api.memory().reserved_bytes == empty


def test_a_slow_reader_of_deltas_is_cut_off_with_its_version(start):
    api, frozen = start("--memory-limit=80MiB"), torch.ones(1000)
    push = lambda value: api.push({"frozen": frozen, "w": torch.full([8 << 20], value)})  # noqa: E731
    base = push(1.0).model.version
    push(2.0)
    slow = type(api)(api.address, [("grpc.http2.bdp_probe", 0)]).start_pull(base=base)
    assert next(slow).chunk.tensors[0].HasField("sparse")
    push(3.0)
    push(4.0)
    with pytest.raises(Exception, match=r"READER_TOO_SLOW|CANCELLED|no longer kept"):
        list(slow)
