import functools
import uuid

import pytest
import torch
from support.bundles import FP16, Buffer
from support.server import eventually
from support.stubs import background, refused, seconds, together


@pytest.fixture
def group(api):
    """Groups cannot be deleted, so each test has its own."""
    name = uuid.uuid4().hex
    api.all_reduce = functools.partial(api.all_reduce, group=name)
    api.group_status = functools.partial(api.group_status, name)
    return name


pytestmark = pytest.mark.usefixtures("group")


def meet(api, *tensors, **options):
    calls = [
        functools.partial(api.all_reduce, sent, f"w{i}", len(tensors), **options)
        for i, sent in enumerate(tensors)
    ]
    return together(*calls)


def lists(reply):
    return {name: tensor.tolist() for name, tensor in reply.tensors.items()}


def seated(api, *arguments, **options):
    future = background(api.all_reduce, *arguments, **options)
    eventually(lambda: api.group_status().open_rounds)
    return future


def test_two_in_a_row_each_have_their_own_mean(api):
    for a, b in [(1.0, 3.0), (10.0, 30.0)]:
        assert [lists(r) for r in meet(api, {"x": [a]}, {"x": [b]})] == [{"x": [2 * a]}] * 2


@pytest.mark.parametrize(("summed", "x", "n"), [(False, 2, 5), (True, 4, 7)])
def test_floats_integers_booleans_and_buffers(api, summed, x, n):
    a = {"x": [1.0], "n": [2], "any": [True, False], "stat": Buffer([1.0]), "only": [9.0]}
    b = {"stat": Buffer([3.0]), "any": [False, False], "n": [5], "x": [3.0]}
    reply, _ = meet(api, a, b, round={"sum": summed})
    only = 9 if summed else 4.5
    assert lists(reply) == {"x": [x], "n": [n], "any": [True, False], "stat": [2], "only": [only]}


def test_federated_averaging_of_a_large_compressed_model(api):
    a, b = torch.randn(2, 3 * 2**19 + 5)
    first = seated(api, {"w": a}, "a", weight=30, encoding=FP16, reply_encoding=FP16)
    exact = api.all_reduce({"w": b}, "b", weight=10, metrics={"loss": 2})
    torch.testing.assert_close(exact.tensors["w"], 0.75 * a + 0.25 * b, rtol=0, atol=3e-3)
    torch.testing.assert_close(
        first.result().tensors["w"], exact.tensors["w"], rtol=1e-3, atol=1e-7
    )
    assert (exact.round.total_weight, dict(exact.round.metrics)) == (40, {"loss": 2})


def test_many_groups_and_tags_at_once(api, group):
    keys = [(f"{group}-{g}", f"bucket {t}", float(10 * g + t)) for g in range(3) for t in range(5)]
    futures = [
        (value, background(api.all_reduce, {"x": [value + shift]}, worker, group=name, tag=tag))
        for worker, shift, order in [("a", -1, keys), ("b", 1, keys[::-1])]
        for name, tag, value in order
    ]
    assert all(lists(future.result()) == {"x": [value]} for value, future in futures)


def test_a_late_caller_and_a_retry_get_the_result_uncounted(api):
    meet(api, {"x": [1.0]}, {"x": [3.0]}, tag="t", request_id="r")
    late = api.all_reduce({"x": [100.0]}, "late", tag="t")
    retry = api.all_reduce({"x": [1.0]}, "w0", tag="t", request_id="r")
    assert [(r.outcome, lists(r)) for r in (late, retry)] == [
        ("LATE", {"x": [2]}),
        ("APPLIED", {"x": [2]}),
    ]
    for tag in range(70):
        api.all_reduce({}, "a", 1, tag=str(tag))

    def ask_again():
        return background(api.all_reduce, {"x": [1.0]}, "later", tag="t").exception()

    # The result is kept until the server has seen its callers' calls end.
    with refused("FAILED_PRECONDITION", "RESULT_GONE"):
        raise eventually(ask_again)


def test_a_caller_who_disagrees_is_refused_and_the_round_goes_on(api):
    first = seated(api, {"x": [1.0]}, "a")
    with refused("INVALID_ARGUMENT", "TENSOR_MISMATCH", "(2)", "(1)"):
        api.all_reduce({"x": [1.0, 2.0]}, "b")
    with refused("FAILED_PRECONDITION", "SETTINGS_CONFLICT", "size 2", "size 3"):
        api.all_reduce({"x": [1.0]}, "b", 3)
    with refused("INVALID_ARGUMENT", "INVALID_TENSOR", "float8_e5m2"):
        api.all_reduce({"x": torch.ones(1).to(torch.float8_e5m2)}, "b")
    spoiled = api.all_reduce({"x": [float("nan")]}, "b")
    assert (spoiled.outcome, lists(spoiled), lists(first.result())) == (
        "NOT_FINITE",
        {"x": [1]},
        {"x": [1]},
    )


def test_a_sum_never_becomes_infinite_in_silence(api):
    for dtype, value in [(torch.float32, 3e38), (torch.float16, 60000)]:
        sent = {"x": torch.tensor([value], dtype=dtype)}
        for reply in meet(api, sent, sent, round={"sum": True}):
            assert (reply.outcome, reply.tensors) == ("SKIPPED", {})
            assert '"x"' in reply.reason


def test_an_elastic_group_stops_waiting_for_a_member_who_leaves(api, group):
    members = [api.join(name, group=group) for name in "ab"]
    waiting = seated(api, {"x": [1.0]}, "a", 0)
    assert api.group_status().oldest_open_round.awaited == ["b"]
    members[1].cancel()
    assert waiting.result().round.workers == ["a"]


def test_a_group_round_expires(api):
    with refused("ABORTED", "ROUND_TIMED_OUT", "1 of the 2"):
        api.all_reduce({"x": [1.0]}, "a", round={"timeout": seconds(0.1)})
    assert api.group_status().open_rounds == 0
