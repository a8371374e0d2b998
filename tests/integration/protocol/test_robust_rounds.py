"""Medians, trimmed means and bounds, and everything else by which one worker might get its way."""

import math
import random

import grpc
import pytest
import torch
from support.bundles import BF16, FP16, INT8, Buffer, chunks, raw, spec, unpack
from support.robust import combined, results
from support.server import eventually
from support.sessions import Session
from support.stubs import TIMEOUT, background, refused, reply_of, requests, seconds, sgd

from gradwire.v1 import reduce_pb2 as reduce
from gradwire.v1 import tensor_pb2 as pb

MEDIAN, TRIMMED = reduce.COMBINE_MEDIAN, reduce.COMBINE_TRIMMED_MEAN
NAMES = {0: "mean", MEDIAN: "median", TRIMMED: "trimmed_mean"}
ZERO = {"w": [0.0]}
guarded = pytest.mark.parametrize(
    "guard", [{"combine": MEDIAN}, {"combine": TRIMMED}, {"max_norm": 10}], ids=str
)


def steps(api, *contributions):
    """One round. A contribution is the keywords of a step, and the workers are a, b, c..."""
    calls = [
        background(api.step, **{"tensors": {}, "worker": chr(ord("a") + i), **each})
        for i, each in enumerate(contributions)
    ]
    return results(calls)[0]


def held(api, name="w"):
    return api.pull().tensors[name].tolist()


def rows(indices, values):
    values = torch.tensor(values).unsqueeze(1)
    specs = [
        spec("indices/w", len(indices), dtype=pb.DATA_TYPE_INT64),
        spec("w", *values.shape, sparse={"dtype": pb.DATA_TYPE_FLOAT32, "shape": [4]}),
    ]
    return [pb.TensorChunk(tensors=specs, data=raw(torch.tensor(indices)) + raw(values), last=True)]


@pytest.mark.parametrize("seed", range(12))
def test_an_all_reduce_equals_a_sort_in_pytorch(api, seed):
    choose = random.Random(seed).choice
    workers, combine = [2, 3, 4, 5, 6, 11][seed % 6], [MEDIAN, TRIMMED][seed // 6]
    bound = choose([0, 0, 50])
    shapes = {"a": (70_003, torch.float32), "b": (5, torch.float64), "c": (1025, torch.float32)}
    shapes |= {"d": (33, torch.bfloat16), "e": (4, torch.complex64)}
    sent, calls = [], []
    for worker in range(workers):
        scale, encoding = choose([0.1, 1, 1e3]), choose([0, FP16, BF16, INT8])
        own = {n: scale * torch.randn(s, dtype=t) for n, (s, t) in shapes.items()}
        own.pop(choose([*shapes, *[""] * 5]) if worker else "", None)
        sent.append(unpack(chunks(own, encoding)))
        options = {"round": {"combine": combine, "max_norm": bound}, "weight": choose([1, 7, 1e9])}
        options |= {"group": f"sorted{seed}", "encoding": encoding}
        calls.append(background(api.all_reduce, own, f"w{worker}", workers, **options))
    result = results(calls)[0].tensors
    for name, expected in combined(sent, NAMES[combine], bound).items():
        largest = max(each[name].abs().max().item() for each in sent if name in each)
        rtol = 0.01 if name == "d" else 1e-4
        torch.testing.assert_close(result[name], expected, rtol=rtol, atol=1e-6 * largest)


def test_the_median_of_an_odd_number_is_exactly_pytorchs(api):
    api.train({"w": torch.zeros(3001)}, round={"size": 5, "combine": MEDIAN})
    sent = torch.randn(5, 3001)
    reply = api.round(*({"w": each} for each in sent))[0]
    assert torch.equal(reply.tensors["w"], -sent.median(0).values)


def test_a_contribution_that_does_not_count_has_no_vote(api):
    api.train(ZERO, round={"size": 5, "combine": MEDIAN})
    values = [{"tensors": {"w": [value]}} for value in (1.0, 2.0, 1e6, math.nan)]
    assert steps(api, *values, {"weight": 0}).tensors["w"].tolist() == [-2]


@pytest.mark.parametrize("combine", [MEDIAN, TRIMMED])
def test_a_tensor_that_a_minority_sent_is_not_stepped(api, combine):
    decaying = sgd(0.5, momentum=0.5)
    decaying.weight_decay = 1
    ones = {"all": [1.0], "most": [1.0], "few": [1.0], "none": [1.0]}
    api.train(ones, decaying, round={"size": 5, "combine": combine})
    most, few = {"all": [1.0], "most": [3.0]}, {"all": [1.0], "few": [1e6]}
    reply = api.round(most, most, most, few, few)[0]
    stepped = {"all": 0, "most": -1 if combine == MEDIAN else -0.5, "few": 1, "none": 1}
    assert {name: value.item() for name, value in api.pull().tensors.items()} == stepped
    assert reply.round.outliers == ["d", "e"]


@pytest.mark.parametrize("total", [False, True], ids=["mean", "sum"])
def test_max_norm_scales_dense_tensors_and_rows_together(api, total):
    api.train({"w": torch.zeros(4), "v": [0.0]}, round={"size": 3, "max_norm": 5, "sum": total})
    both = rows([1], [3e30])
    both[0].tensors.append(spec("v", 1))
    both[0].data += raw(torch.tensor([4e30]))
    reply = steps(
        api,
        {"tensors": {"w": [1.0, 0, 0, 0], "v": [2.0]}, "weight": 2},
        {"pieces": both},
        {"pieces": rows([1, 3], [60.0, 80.0])},
    )
    assert list(reply.round.norms) == pytest.approx([5**0.5, 5e30, 100])
    expected = torch.tensor([2.0, 6, 0, 4, 8]) / (-1 if total else -4)
    torch.testing.assert_close(torch.tensor(held(api) + held(api, "v")), expected)


def test_max_norm_bounds_a_round_of_one_seat_whatever_its_weight(api):
    api.train(ZERO, round={"size": 1, "max_norm": 2})
    api.step({"w": [1e6]}, weight=1e30)
    assert held(api) == pytest.approx([-2])
    api.step({"w": [1e6]}, weight=5e-324)
    assert -4.1 < held(api)[0] < -1.9


@guarded
@pytest.mark.parametrize("harm", ["a false peak", "a later write"])
def test_shared_memory_is_no_way_around(api, guard, harm):
    def filled(value):
        return {"w": torch.full([1 << 18], value)}

    api.train(filled(0.0), round={"size": 3, **guard})
    header = reduce.StepHeader(model="m", contributor={"worker": "bad"})
    with Session(api) as session:
        call = session.open(api.reduce.Step)
        sent = filled(math.nan if harm == "a false peak" else 0.01)
        memory = session.upload(call, reduce.StepRequest, header, sent, peak=0.01)
        eventually(lambda: api.model_status().open_round.arrived)
        if harm == "a later write":
            memory.write(raw(filled(1e6)["w"]))
        reply = api.round(filled(0.01), filled(0.01))[0]
        call.cancel()
    copied = "max_norm" in guard and harm == "a later write"
    assert reply.round.outliers == ([] if copied else ["bad"])
    share = 2 / 3 if "max_norm" in guard and not copied else 1
    torch.testing.assert_close(reply.tensors["w"], filled(-0.01 * share)["w"])


@guarded
def test_one_worker_does_not_decide_a_buffer_or_a_metric(api, guard):
    def buffers(mean, count, flag, mask=-math.inf):
        kinds = {"mean": torch.tensor([mean]), "count": [count], "flag": [flag], "mask": [mask]}
        return {name: Buffer(values) for name, values in kinds.items()}

    start = {**ZERO, **buffers(0.0, 0, False), "rare": Buffer([1.0])}
    api.train(start, round={"size": 4, **guard})
    bad = {**buffers(1e6, 2**62, True, 0.0), "rare": Buffer([1e6])}
    crowd = {f"a{i}": 0 for i in range(63)}
    reply = steps(
        api,
        {"tensors": bad, "weight": 1e20, "metrics": {"loss": math.nan, **crowd}},
        *(
            {"tensors": buffers(mean, 7, False), "metrics": {"loss": mean, "score": 1}}
            for mean in (1.0, 2.0, 3.0)
        ),
    )
    found = {name: held(api, name)[0] for name in ("mean", "count", "flag", "mask", "rare")}
    assert found == {"mean": 2, "count": 7, "flag": False, "mask": -math.inf, "rare": 1}
    assert (reply.round.metrics["loss"], reply.round.metrics["score"]) == (2.5, 1)


@guarded
def test_one_worker_does_not_decide_an_all_reduces_integers(api, guard):
    sent = [{"n": [2**62], "only": [9], "stats": Buffer([1e6])}, {"n": [4]}, {"n": [3]}]
    options = {"round": guard, "group": f"integers{guard.get('combine')}"}
    calls = [background(api.all_reduce, t, f"w{i}", 3, **options) for i, t in enumerate(sent)]
    result = results(calls)[1].tensors
    assert {name: value.item() for name, value in result.items()} == {"n": 4, "only": 0}


@guarded
@pytest.mark.parametrize("workers", [2, 3, 4])
def test_a_write_needs_a_majority(api, guard, workers):
    def writes(**values):
        return {"tensors": {f"value/{name}": Buffer(each) for name, each in values.items()}}

    api.train({"w": [1.0, 1.0], "codes": [1, 1]}, round={"size": workers, **guard})
    bad = {**writes(w=[1e6, -1e6], codes=[9, 9]), "weight": 1e20}
    steps(api, bad, *[{}] * (workers - 1))
    assert (held(api), held(api, "codes")) == ([1, 1], [1, 1])
    honest = writes(w=[0.5, math.nan], codes=[2, 1])
    steps(api, bad if workers > 2 else honest, *[honest] * (workers - 1))
    assert (held(api), held(api, "codes")) == ([0.5, 1], [2, 1])


@guarded
def test_a_worker_that_joins_is_not_handed_one_workers_write(api, guard):
    base = api.train({"w": [1.0]}, round={"size": 3, **guard})
    member = api.reduce.Join(reduce.JoinRequest(model="m", worker="a", training=True), TIMEOUT)
    next(member)
    api.start_step({"value/w": Buffer([1e6])}, "a")
    pages = api.reduce.GetWrites(reduce.GetWritesRequest(model="m", worker="b", base=base), TIMEOUT)
    assert unpack([page.chunk for page in pages])["w"].tolist() == [1]


@guarded
def test_one_worker_does_not_decide_the_settings_or_the_schedule(api, guard):
    def sending(rate, decay=0, **more):
        group = reduce.ParameterGroup(learning_rate=rate, weight_decay=decay, sgd={})
        return {"tensors": {"w": [1.0]}, "groups": [group], "schedule": {"at": rate}, **more}

    def moves_by(*contributions):
        before = held(api)[0]
        schedule = dict(steps(api, *contributions).model.schedule)
        return pytest.approx(before - held(api)[0]), schedule

    api.train(ZERO, round={"size": 3, **guard})
    senior, silent = {"seniority": 2**50}, {"tensors": {"w": [1.0]}}
    assert moves_by(sending(1e6, **senior), sending(2), sending(2)) == (2, {"at": 2})
    assert moves_by(sending(3, 1e6, **senior), sending(3), sending(3)) == (3, {"at": 3})
    assert moves_by(sending(1e6, **senior), sending(4), sending(5)) == (5, {"at": 5})
    assert moves_by(sending(1e6, **senior), silent, silent) == (5, {"at": 5})
    forged = sending(6, **senior) | {"schedule": {"at": 6, "more": 1}}
    assert moves_by(forged, sending(6), sending(6)) == (6, {"at": 6})
    # Schedulers that watch each worker's own loss differ in every number.
    own = [sending(7) | {"schedule": {"x": x, "y": y}} for x, y in [(1, 2), (2, 3), (3, 1)]]
    assert moves_by(*own) == (7, {"x": 2, "y": 2})


@guarded
def test_one_worker_does_not_decide_what_workers_that_step_agree_on(api, guard):
    api.push(ZERO)
    training = reduce.Training(worker_optimizer="Lion", round={"size": 3, **guard})
    api.reduce.Configure(reduce.ConfigureRequest(model="m", training=training))

    def send(worker, number, checksum, rate=1, seniority=1):
        step = {
            "model": "m",
            "checksum": checksum,
            "seniority": seniority,
            "schedule": {"lr": rate},
        }
        header = {"contributor": {"worker": worker}, "step": number, "worker_step": step}
        messages = requests(reduce.AllReduceRequest, header, chunks({"w": [1.0]}))
        return reply_of(list(api.reduce.AllReduce(iter(messages), timeout=TIMEOUT)))

    def agreed(number, bad_checksum, *honest):
        calls = [background(send, "a", number, bad_checksum, 1e6, 2**50)]
        calls += [background(send, worker, number, 7) for worker in honest]
        reply = results(calls)[0]
        return reply.checksum, dict(reply.schedule)

    assert agreed(1, 7, "b", "c") == (7, {"lr": 1})
    # The others have been replaced, so only the bad worker has been in a round before.
    assert agreed(2, 666, "d", "e") == (7, {"lr": 1})
    with refused("FAILED_PRECONDITION", "RESULT_GONE"):
        send("a", 1000, 666)
    assert agreed(3, 666, "d", "e") == (7, {"lr": 1})


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ({"combine": MEDIAN, "overlap": True}, "a median needs every worker's vote"),
        ({"combine": TRIMMED, "sum": True}, "a trimmed_mean is not a sum"),
        ({"combine": MEDIAN, "size": 1}, "a median of one contribution"),
        ({"max_norm": 1, "overlap": True}, "max_norm needs the whole contribution"),
        ({"max_norm": math.nan}, "max_norm is nan"),
        ({"max_norm": math.inf}, "max_norm is inf"),
        ({"max_weight": -1}, "max_weight is -1"),
    ],
)
def test_what_cannot_work_is_refused(api, policy, words):
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", words):
        api.train(ZERO, round={"size": 3, **policy})
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", words):
        api.all_reduce(ZERO, "a", 3, round=policy)


@pytest.mark.parametrize("combine", [3, 256, -255])
def test_an_unknown_combine_is_not_taken_for_a_known_one(api, combine):
    with pytest.raises(grpc.RpcError, match=f"does not know the value {combine} of"):
        api.train(ZERO, round={"size": 3, "combine": combine})


def test_a_median_refuses_sparse_tensors_and_callers_that_do_not_wait(api):
    policy = {"size": 3, "combine": MEDIAN}
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "a median of topk"):
        api.train({"w": torch.zeros(4)}, round=policy, sparse_steps=True)
    api.configure(round=policy)
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "a median of sparse tensors"):
        api.step(None, pieces=rows([1], [1.0]))
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "could fill every seat"):
        api.step({}, reply=reduce.REPLY_NONE)


def test_other_guards_are_a_conflict(api):
    policy = {"size": 3, "combine": TRIMMED, "max_norm": 2, "max_weight": 8}
    api.train(ZERO, round=policy)
    api.configure(round=policy)
    words = "trimmed_mean, max_norm 2, max_weight 8, not"
    for change in {"combine": MEDIAN}, {"max_norm": 0}, {"max_weight": 9}:
        with refused("FAILED_PRECONDITION", "SETTINGS_CONFLICT", words):
            api.configure(round=policy | change)


def test_an_elastic_median_waits_for_three_workers(api):
    api.train(ZERO, round={"combine": MEDIAN, "timeout": seconds(0.05)})
    with refused("ABORTED", "ROUND_TIMED_OUT", "1 of the 3"):
        api.step({"w": [1e6]})


def test_a_median_has_room_for_every_seat_or_fails_clearly(start):
    api, large = start("--memory-limit=32MiB"), torch.ones(2**20)
    with refused("RESOURCE_EXHAUSTED", "TOO_LARGE", "--memory-limit"):
        api.train({"w": 0 * large}, round={"size": 12, "combine": MEDIAN})
    with refused("RESOURCE_EXHAUSTED", "TOO_LARGE", "all its contributions at once"):
        api.all_reduce({"w": large}, "a", 12, round={"combine": MEDIAN})
    api.configure(round={"size": 5, "combine": MEDIAN})
    for step in (1, 2, 3):
        reply = api.round(*({"w": value * large} for value in (1, 1e6, 3, 2, 4)))[0]
        assert reply.tensors["w"].unique().tolist() == [-3 * step]
    api.delete()
    for _ in range(3):
        calls = [
            background(api.all_reduce, {"w": i * large}, f"w{i}", 5, round={"combine": MEDIAN})
            for i in range(5)
        ]
        assert [call.result().tensors["w"].unique().item() for call in calls] == [2] * 5


@pytest.mark.parametrize("kind", ["model", "group"])
def test_an_elastic_median_goes_on_with_the_members_that_fit(start, kind):
    api, large = start("--memory-limit=32MiB"), {"w": torch.ones(2**20)}
    policy = {"size": 0, "combine": MEDIAN}
    if kind == "model":
        api.train(large, round=policy)
    members = {f"w{i}": api.join(f"w{i}", **{kind: kind[0]}) for i in range(10)}

    def contribute(worker):
        try:
            if kind == "model":
                return api.step(large, worker).outcome
            return api.all_reduce(large, worker, round=policy).outcome
        except grpc.RpcError as error:
            members[worker].cancel()
            return dict(error.trailing_metadata())["gradwire-reason"]

    calls = [background(contribute, worker) for worker in members]
    assert {call.result() for call in calls} == {"APPLIED", "MEMORY_FULL"}


def _rounds_with(api, combine, count, signs_in):
    """Yields what five workers sent, and the result. They share half of each gradient."""
    for step in range(count):
        sent = (torch.randn(3000) + torch.randn(5, 3000)) * torch.tensor(signs_in(step))[:, None]
        options = {"round": {"combine": combine}, "group": "opposed", "tag": str(step)}
        calls = [
            background(api.all_reduce, {"w": each}, f"w{i}", 5, **options)
            for i, each in enumerate(sent)
        ]
        yield sent, results(calls)[0]


@pytest.mark.parametrize("combine", [MEDIAN, TRIMMED])
def test_a_worker_with_flipped_signs_is_named_and_votes_for_zero_until_it_agrees(start, combine):
    def signs_in(step):
        return [1, 1, -1 if step < 32 else 1, 1, 1]

    for step, (sent, reply) in enumerate(_rounds_with(start(), combine, 50, signs_in)):
        opposes = 15 <= step < 47
        assert reply.round.outliers == (["w2"] if opposes else [])
        assert list(reply.round.norms) == pytest.approx(sent.norm(dim=1).tolist(), rel=1e-4)
        sent[2] *= not opposes
        middle = sent.sort(0).values[2:3] if combine == MEDIAN else sent.sort(0).values[1:4]
        torch.testing.assert_close(reply.tensors["w"], middle.mean(0))


@pytest.mark.parametrize(
    ("combine", "signs"), [(0, [1, 1, -1, 1, 1]), (TRIMMED, [1, 1, -1, -1, 0])], ids=str
)
def test_no_direction_is_judged_under_a_mean_or_without_a_majority(start, combine, signs):
    for _, reply in _rounds_with(start(), combine, 17, lambda _: signs):
        assert reply.round.outliers == []


@pytest.mark.parametrize(("other", "expected"), [(2.0, -1), (1e6, -1), (-1e6, 0)])
def test_one_worker_that_sends_nans_cannot_halt_a_run_of_three(api, other, expected):
    api.train(ZERO, round={"size": 3, "combine": MEDIAN})
    reply = api.round(*({"w": [value]} for value in (1.0, other, math.nan)))[0]
    assert (reply.outcome, reply.tensors["w"].item()) == ("APPLIED", expected)
