"""Who takes part in a round, when it closes, and what each caller is told."""

import pytest
import torch
from support.bundles import Buffer, chunks
from support.server import eventually
from support.stubs import Stream, background, refused, reply_of, seconds, sgd

from gradwire.v1 import reduce_pb2 as pb

ONE = {"w": [1.0]}
ZERO = {"w": [0.0]}


def weight_of(reply):
    return reply.tensors["w"].item()


def settings(learning_rate, **options):
    return [pb.ParameterGroup(learning_rate=learning_rate, sgd=options)]


def test_a_step_too_early_says_what_to_call_first(api):
    with refused("NOT_FOUND", "MODEL_NOT_FOUND", "Weights.Push"):
        api.step(ONE)
    api.push(ZERO)
    with refused("FAILED_PRECONDITION", "NOT_CONFIGURED", "Reduce.Configure"):
        api.step(ONE)


def test_one_call_carries_many_exchanges(api):
    api.train(ZERO)
    stream = Stream(api.reduce.Step)
    for step in (1, 2, 3):
        assert weight_of(reply_of(stream.send(*api.step_requests(ONE)).call)) == -step
    stream.close()
    assert list(stream.call) == []


@pytest.mark.parametrize("ending", ["cancel", "close", "between tensors"])
def test_an_unfinished_upload_counts_for_nothing(api, ending):
    sizes = {"a": 2**20, "b": 2**19} if ending == "between tensors" else {"a": 3 * 2**19}
    api.train({name: torch.zeros(size) for name, size in sizes.items()})
    ones = {name: torch.ones(size) for name, size in sizes.items()}
    stream = Stream(api.reduce.Step).send(*api.step_requests(None, pieces=chunks(ones)[:2]))
    api.await_calls(1)
    if ending == "cancel":
        stream.cancel()
    else:
        stream.close()
        with refused("INVALID_ARGUMENT", "INCOMPLETE_UPLOAD"):
            list(stream.call)
    reply = api.step(ones)
    assert (reply.model.version.number, reply.tensors["a"].unique().tolist()) == (2, [-1])


def test_a_whole_contribution_counts_though_its_caller_has_gone(api):
    api.train(ZERO, round={"size": 2})
    stream = Stream(api.reduce.Step).send(*api.step_requests({"w": [3.0]}, "a", request_id="r"))
    eventually(lambda: api.model_status().open_round.arrived)
    stream.cancel()
    assert weight_of(api.step(ONE, "b")) == -2


def test_a_retry_is_counted_once(api):
    version = api.train(ZERO)
    first = api.step(ONE, request_id="1", base=version)
    again = api.step(ONE, request_id="1", base=version)
    assert (again.outcome, weight_of(again), again.round) == ("APPLIED", -1, first.round)
    api.step(ONE, request_id="2")
    late = api.step(ONE, request_id="1", base=version)
    assert (late.outcome, weight_of(late), late.model.steps) == ("APPLIED", -2, 2)
    assert weight_of(api.step(ONE, "another", request_id="1")) == -3


def test_a_retry_in_an_open_round_shares_its_seat(api):
    api.train(ZERO, round={"size": 2})
    first = api.start_step(ONE, "a", request_id="r")
    retry = background(api.step, ONE, "a", request_id="r")
    with refused("ALREADY_EXISTS", "SEAT_TAKEN", '"a"'):
        api.step(ONE, "a", request_id="other")
    assert weight_of(api.step({"w": [3.0]}, "b")) == -2
    assert weight_of(first.result()) == weight_of(retry.result()) == -2


def test_a_round_closes_at_its_timeout_with_enough(api):
    api.train(ZERO, round={"size": 3, "min_size": 2, "timeout": seconds(0.5)})
    # A contribution whose caller does not wait outlasts the timeout, however late the other is.
    api.step(ONE, "a", reply="REPLY_NONE")
    reply = api.step({"w": [3.0]}, "b")
    assert (weight_of(reply), reply.round.workers) == (-2, ["a", "b"])
    assert reply.round.duration.ToTimedelta() >= seconds(0.5)


def test_a_round_with_too_few_expires_and_names_who_is_missing(api):
    api.train(ZERO, round={"size": 2, "timeout": seconds(0.3)})
    _member = api.join("sleeper")
    with refused("ABORTED", "ROUND_TIMED_OUT", "Came: a", "Missing: sleeper"):
        api.step({"w": [100.0]})
    api.configure(round={"size": 2}, replace=True)
    assert weight_of(api.round(ONE, ONE)[0]) == -1


def test_an_elastic_round_follows_its_members(api):
    members = {name: api.join(name) for name in "ab"}
    api.train(ZERO, round={"min_size": 1})
    waiting = api.start_step(ONE, "a")
    members["c"] = api.join("c")
    assert api.model_status().open_round.awaited == ["b"]
    assert api.step(ONE, "b").round.workers == waiting.result().round.workers == ["a", "b"]

    waiting = api.start_step(ONE, "a")
    assert api.model_status().open_round.awaited == ["b", "c"]
    members["b"].cancel()
    members["c"].cancel()
    assert waiting.result().round.workers == ["a"]


def test_members_hear_of_changes_and_a_newer_join_takes_over(api):
    first = api.join("a")
    other = api.join("b")
    assert next(first).members == ["a", "b"]
    _second = api.join("a")
    with refused("ABORTED", "TAKEN_OVER"):
        list(first)
    api.push(ZERO)
    other.cancel()
    eventually(lambda: api.model_status().members == ["a"])


def test_a_synchronous_gradient_of_an_old_version_is_stale(api):
    old = api.train(ZERO, round={"size": 2})
    api.round(ONE, ONE, base=old)
    reply = api.step(ONE, base=old)
    assert (reply.outcome, weight_of(reply)) == ("STALE", -1)
    assert not api.model_status().HasField("open_round")


def test_asynchronous_rounds_keep_to_the_staleness_bound(api):
    old = api.train(ZERO, max_staleness=2)
    assert [api.step(ONE, base=old).outcome for _ in range(4)] == ["APPLIED"] * 3 + ["STALE"]
    assert api.step(ONE, base={"number": 4, "epoch": "other"}).outcome == "STALE"


def test_buffered_asynchronous_rounds(api):
    old = api.train(ZERO, round={"size": 3})
    for value in (1.0, 2.0):
        reply = api.step({"w": [value]}, base=old, reply="REPLY_LATEST")
        assert (reply.outcome, reply.tensors) == ("ACCEPTED", None)
    closing = api.step({"w": [6.0]}, base=old, reply="REPLY_LATEST")
    assert (closing.outcome, weight_of(closing), closing.round.workers) == (
        "APPLIED",
        -3,
        ["a"] * 3,
    )
    behind = api.step(ONE, "b", base=old, reply="REPLY_LATEST")
    assert (behind.outcome, weight_of(behind)) == ("ACCEPTED", -3)
    assert api.step(ONE, "b", reply="REPLY_NONE").tensors is None


def test_training_ends_at_max_steps(api):
    api.train(ZERO, max_steps=2)
    replies = [api.step(ONE) for _ in range(3)]
    assert [(r.outcome, weight_of(r)) for r in replies] == [
        ("APPLIED", -1),
        ("APPLIED", -2),
        ("FINISHED", -2),
    ]


def test_a_worker_with_nothing_to_give_fills_its_seat(api):
    api.train(ZERO, round={"size": 2})
    empty = api.start_step({}, "a", weight=0)
    assert weight_of(api.step({"w": [5.0]}, "b")) == weight_of(empty.result()) == -5


def test_frozen_tensors_are_not_sent_again(api):
    model = {"frozen": [7.0], "w": [0.0], "count": Buffer([1])}
    base = api.train(model, sgd(names=["w"]))
    reply = api.step({"frozen": [1.0], "w": [1.0]}, base=base)
    assert list(reply.tensors) == ["w", "count"]
    assert api.step(ONE).tensors["frozen"].item() == 7
    api.push({"frozen": [8.0]}, partial=True)
    assert api.step(ONE, base=reply.model.version).tensors["frozen"].item() == 8


def test_a_push_ends_the_round_and_keeps_the_optimizer_state(api):
    api.train({"w": [0.0], "v": [0.0]}, sgd(momentum=0.5), round={"size": 2})
    api.round(*[{"w": [1.0], "v": [1.0]}] * 2)
    waiting = api.start_step({"w": [100.0]}, "a")
    api.push({"w": [10.0], "v": [10.0, 10.0]})
    assert (waiting.result().outcome, weight_of(waiting.result())) == ("STALE", 10)
    tensors = api.round(*[{"w": [1.0], "v": [1.0, 1.0]}] * 2)[0].tensors
    assert (tensors["w"].item(), tensors["v"].tolist()) == (8.5, [9, 9])


def test_a_worker_of_a_lost_model_is_refused_before_any_weights(api):
    lost = api.push(ZERO).model
    api.delete()
    api.train(ZERO)
    with refused("FAILED_PRECONDITION", "MODEL_REPLACED"):
        api.step(ONE, model_id=lost.id, base=lost.version)


def test_configure_verifies_unless_told_to_replace(api):
    api.train(ZERO, sgd(1, momentum=0.5))
    api.step(ONE)
    assert api.configure(sgd(9)).training.groups[0].learning_rate == 1
    with refused("FAILED_PRECONDITION", "SETTINGS_CONFLICT", "size 1", "size 2"):
        api.configure(round={"size": 2})
    with refused("FAILED_PRECONDITION", "SETTINGS_CONFLICT", "SGD", "Adam"):
        api.configure(pb.ParameterGroup(all_remaining=True, learning_rate=1, adam={}))
    api.configure(sgd(2, momentum=0.5), replace=True)
    assert weight_of(api.step(ONE)) == -1 - 2 * 1.5


def test_replaced_settings_start_with_the_next_round(api):
    api.train(ZERO, round={"size": 2})
    waiting = api.start_step(ONE, "a")
    api.configure(sgd(10), replace=True)
    assert weight_of(api.step(ONE, "b")) == weight_of(waiting.result()) == -1
    assert weight_of(api.step(ONE)) == -11


@pytest.mark.parametrize(
    ("group", "training", "word"),
    [
        ({"sgd": {}}, {}, "learning_rate"),
        ({"learning_rate": 1}, {}, "algorithm"),
        ({"learning_rate": float("nan"), "sgd": {}}, {}, "learning_rate"),
        ({"learning_rate": 1, "adam": {"beta1": 1}}, {}, "beta1"),
        ({"learning_rate": 1, "sgd": {"nesterov": True}}, {}, "momentum"),
        ({"learning_rate": 1, "sgd": {}}, {"clip_norm": -1}, "clip_norm"),
        ({"learning_rate": 1, "sgd": {}}, {"round": {"size": 2, "min_size": 3}}, "min_size"),
        ({"learning_rate": 1, "sgd": {}}, {"round": {"timeout": seconds(-1)}}, "timeout"),
    ],
)
def test_bad_settings_are_refused(api, group, training, word):
    api.push(ZERO)
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", word):
        api.configure(pb.ParameterGroup(names=["w"], **group), **training)
    assert not api.model_status().configured


def test_settings_sent_with_a_step_hold_from_then_on(api):
    api.train(ZERO)
    assert weight_of(api.step(ONE, groups=settings(2, momentum=0.5))) == -2
    assert weight_of(api.step(ONE)) == -2 - 2 * 1.5
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "SGD"):
        api.step(ONE, groups=[pb.ParameterGroup(learning_rate=1, adam={})])


def test_a_restarted_workers_scheduler_does_not_move_the_learning_rate(api):
    _members = [api.join("a"), api.join("b")]
    api.train(ZERO, round={"size": 2})
    for _ in range(5):
        api.round(ONE, ONE, groups=settings(1))
    _members.append(api.join("a"))
    restarted = api.start_step(ONE, "a", groups=settings(100))
    api.step(ONE, "b", groups=settings(0.5))
    assert weight_of(restarted.result()) == -5.5


def test_in_asynchronous_rounds_the_senior_member_sets_the_rate_even_when_absent(api):
    members = {name: api.join(name) for name in "abc"}
    api.train(ZERO)
    weights = [0]

    def rate_after(worker, rate, seniority):
        weights.append(weight_of(api.step(ONE, worker, groups=settings(rate), seniority=seniority)))
        return weights[-2] - weights[-1]

    assert [rate_after("b", 2, 8), rate_after("c", 1, 9), rate_after("a", 64, 1)] == [2, 1, 1]
    members["c reconnected"] = api.join("c")
    assert [rate_after("c", 1, 10), rate_after("b", 2, 9)] == [1, 1]
    members["c restarted"] = api.join("c")
    assert [rate_after("b", 4, 9), rate_after("c", 64, 1)] == [4, 4]


def test_an_open_round_holds_up_no_other_model(api):
    api.train(ZERO, round={"size": 2})
    waiting = api.start_step(ONE, "a")
    api.train(ZERO, model="other")
    assert weight_of(api.step(ONE, model="other")) == -1
    assert weight_of(api.pull()) == 0
    assert not waiting.done()


def test_history_records_rounds_and_can_be_followed(api):
    api.train({"w": [0.0, 0.0]}, round={"size": 2})
    follower = api.reduce.History(pb.HistoryRequest(model="m", follow=True), timeout=30)
    for number in (1, 2):
        api.start_step({"w": [3.0, 4.0]}, "b", weight=3, metrics={"loss": 1, "reward": 7})
        record = api.step({"w": [3.0, 4.0]}, "a", metrics={"loss": 5}).round
        assert list(next(follower).rounds) == [record]
        assert (record.number, record.workers, record.gradient_norm) == (number, ["a", "b"], 5)
        assert dict(record.metrics) == {"loss": 2, "reward": 7}
    assert api.history(after_round=1) == [record]
    api.delete()
    with refused("NOT_FOUND", "MODEL_NOT_FOUND"):
        next(follower)


def test_history_is_bounded_and_keeps_the_newest(api):
    api.train(ZERO)
    messages = api.step_requests(ONE, metrics={f"{i:0128}": i for i in range(64)}) * 700
    assert len(list(api.reduce.Step(iter(messages)))) == 700
    numbers = [record.number for record in api.history()]
    assert 100 < len(numbers) < 700
    assert numbers == list(range(701 - len(numbers), 701))
