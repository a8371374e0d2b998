"""Pushes and pulls that move only what has changed. On grpcio they move everything, as exactly."""

import copy
import random

import numpy as np
import pytest
import torch
from support.bundles import DTYPES, any_bits, same_bits
from support.deltas import Moved, nudge
from support.server import Server
from support.stubs import together
from torch import nn

import gradwire
from gradwire._services.pending_version import PendingVersion


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(500, 64), nn.Linear(64, 500)
        self.norm = nn.BatchNorm1d(64)
        self.head.weight = self.embed.weight


def step(model, fraction=0.01):
    for parameter in model.parameters():
        nudge(parameter, fraction)


def size_of(tensors):
    return sum({value.data_ptr(): value.nbytes for value in tensors.values()}.values())


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not same_bits(ours[name], theirs[name])] == []


def assert_moved(client, moved, at_most, whole):
    assert moved.take() <= (at_most if client.transport == "native" else whole)


def test_a_step_moves_little_in_both_directions_and_keeps_ties(pair):
    (trainer, sampler), model, moved = pair, Tied().bfloat16(), Moved()
    replica, whole = Tied().bfloat16(), size_of(model.state_dict())
    trainer.push("m", model, delta=True)
    held = sampler.pull("m", into=replica).version
    for behind in 1, 1, 5:
        for _ in range(behind):
            step(model)
            trainer.push("m", model, delta=True, progress=moved)
            assert_moved(trainer, moved, whole / 80, whole)
        held = sampler.pull("m", into=replica, have=held, progress=moved).version
        assert_moved(sampler, moved, behind * whole / 80, whole)
        assert_equal(replica.state_dict(), model.state_dict())
    pulled = sampler.pull("m").tensors
    assert pulled["head.weight"] is pulled["embed.weight"]


def test_dtype_casts_what_a_module_would_and_keeps_ties(client):
    model = Tied()
    for delta in False, True, True:
        step(model)
        client.push("m", model, dtype=torch.bfloat16, delta=delta)
        pulled = client.pull("m").tensors
        assert_equal(pulled, copy.deepcopy(model).bfloat16().state_dict())
        assert pulled["head.weight"] is pulled["embed.weight"]
    odd = {"strided": torch.randn(5, 7).T, "array": np.arange(4.0), "scalar": torch.tensor(0.1)}
    client.push("m", odd | {"empty": torch.ones(0, 2)}, dtype=torch.float16)
    expected = {name: torch.as_tensor(value).half() for name, value in odd.items()}
    assert_equal(client.pull("m").tensors, expected | {"empty": torch.ones(0, 2).half()})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": torch.int8}, "floating-point"),
        ({"dtype": "bf16"}, "torch.bfloat16"),
        ({"delta": True, "compression": "fp16"}, "exact"),
    ],
)
def test_options_that_cannot_work_are_refused(client, options, words):
    with pytest.raises(gradwire.InvalidArgumentError, match=words):
        client.push("m", Tied(), **options)
    assert client.list_models() == []


def test_unchanged_tensors_do_not_move_after_pushes_or_steps(pair):
    (trainer, sampler), moved = pair, Moved()
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 20_000).requires_grad_(False))
    replica, whole = copy.deepcopy(model), size_of(model.state_dict())
    adam = torch.optim.Adam(model[0].parameters())
    optimizer = trainer.optimizer("m", model, adam, workers=1)
    held = sampler.pull("m", into=replica).version
    # The second time, the reader is further behind than deltas are kept.
    for steps in 1, 70, 0:
        for _ in range(steps):
            model(torch.ones(4)).square().mean().backward()
            optimizer.step()
        if not steps:
            model[0].reset_parameters()
            trainer.push("m", model)
        held = sampler.pull("m", into=replica, have=held, progress=moved).version
        assert_moved(sampler, moved, 200, whole)
        assert_equal(replica.state_dict(), model.state_dict())


def test_only_the_tensor_with_a_local_write_is_pulled_whole(client):
    ours, moved = {name: torch.randn(10_000) for name in ("changed", "frozen", "other")}, Moved()
    held, theirs = client.push("m", ours).version, copy.deepcopy(ours)
    for name in "changed", "frozen":
        nudge(ours["changed"])
        client.push("m", ours)
        theirs[name].numpy()[9_999] += 1
        held = client.pull("m", into=theirs, have=held, progress=moved).version
        assert_equal(theirs, ours)
        assert_moved(client, moved, 41_000, 120_000)


def test_a_wrong_have_or_a_delta_applied_twice_is_found(client):
    ours = {"w": torch.randn(10_000)}
    first, theirs = client.push("m", ours).version, copy.deepcopy(ours)
    client.push("m", {"w": nudge(ours["w"])})
    for target in theirs, theirs, {"w": torch.zeros(10_000)}:
        assert client.pull("m", into=target, have=first).version.number == 2
        assert_equal(target, ours)


def test_a_refill_whose_version_is_gone_takes_the_newest(pair):
    (trainer, sampler), ours = pair, {"a": torch.randn(5000), "b": torch.randn(5000)}
    first, theirs = trainer.push("m", ours).version, copy.deepcopy(ours) | {"b": torch.ones(5000)}
    second = {name: nudge(value).clone() for name, value in ours.items()}
    trainer.push("m", second)
    third = {name: nudge(value) for name, value in ours.items()}

    def push_once(*_):
        trainer.push("m", third, request_id="once")

    number = sampler.pull("m", into=theirs, have=first, progress=push_once).version.number
    assert number == (3 if sampler.transport == "native" else 2)
    assert_equal(theirs, {2: second, 3: third}[number])


def test_targets_that_are_strided_untied_or_of_another_type(client):
    model, moved = Tied().bfloat16(), Moved()
    client.push("m", model)
    untied = {name: value.clone() for name, value in model.state_dict().items()}
    strided = untied | {name: torch.empty(64, 500).bfloat16().T for name in untied if "d.w" in name}
    for target in untied, copy.deepcopy(strided), Tied(), Tied().to(torch.float8_e5m2):
        held = client.pull("m", into=target).version
        step(model)
        client.push("m", model)
        client.pull("m", into=target, have=held, progress=moved)
        state = target if isinstance(target, dict) else target.state_dict()
        assert_equal(state, {k: v.to(state[k].dtype) for k, v in model.state_dict().items()})
        if state["head.weight"].itemsize > 1:
            assert_moved(client, moved, 1000, size_of(model.state_dict()))


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_deltas_and_casts_mix_with_the_packs_of_a_device(client, device, monkeypatch):
    monkeypatch.setattr("gradwire._tensors.device.streams.device_type", lambda: device)
    monkeypatch.setattr("gradwire._services.pending_version._MOST_HELD_BACK", 0)
    ours = {name: torch.randn(90, 70, device=device).T for name in ("dense", "sparse", "last")}
    theirs, held = {name: value.bfloat16() for name, value in ours.items()}, None
    for delta in False, True, True:
        ours["dense"].normal_()
        ours["sparse"][3] += 1
        client.push("m", ours, dtype=torch.bfloat16, delta=delta)
        held = client.pull("m", into=theirs, have=held).version
        assert all(theirs[name].equal(value.bfloat16()) for name, value in ours.items())


def test_a_malformed_delta_from_the_server_changes_nothing(client, monkeypatch):
    if client.transport != "native":
        pytest.skip("grpcio has no deltas")
    ours = {"whole": torch.ones(2), "good": torch.randn(5000), "bad": torch.randn(5000)}
    held, theirs = client.push("m", ours).version, copy.deepcopy(ours)
    before, check = copy.deepcopy(ours), PendingVersion.check
    client.push(
        "m", {name: nudge(value, 0.1) for name, value in ours.items()} | {"whole": -ours["whole"]}
    )

    def spoil_the_count(pending, shard):
        pending._parts[shard].staged[2].value[12] = 1
        check(pending, shard)

    monkeypatch.setattr(PendingVersion, "check", spoil_the_count)
    with pytest.raises(gradwire.InvalidArgumentError, match=r'delta of "bad" has a count of'):
        client.pull("m", into=theirs, have=held)
    assert_equal(theirs, before)


def test_a_module_with_its_own_loading_code_is_loaded_as_ever(client):
    class Doubling(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            state[prefix + "weight"] = 2 * state[prefix + "weight"]
            super()._load_from_state_dict(state, prefix, *rest)

    model, replica, held = nn.Linear(50, 50), Doubling(50, 50), None
    for _ in range(3):
        step(model)
        client.push("m", model)
        held = client.pull("m", into=replica, have=held).version
        assert replica.weight.equal(2 * model.weight)


def test_a_delta_push_survives_other_pushers_and_a_lost_server(connect):
    server = Server()
    try:
        one, other, ours = connect(server.address), connect(server.address), torch.randn(5000)

        def restart():
            nonlocal server
            server.kill()
            server = Server(listen=server.address)

        def refused():
            assert not one.push("m", {"w": nudge(ours)}, delta=True, expected=99).accepted

        one.push("m", {"w": ours}, delta=True)
        for event in (
            lambda: other.push("m", {"w": torch.ones(5000)}),
            lambda: other.delete_model("m"),
            refused,
            restart,
        ):
            event()
            assert one.push("m", {"w": nudge(ours)}, delta=True).accepted
            assert other.pull("m").tensors["w"].equal(ours)
    finally:
        server.stop()


def test_deltas_resume_after_pushes_that_change_everything(client):
    w, moved = torch.randn(50_000), Moved()
    for dense_pushes, whole_pushes_after in (2, 0), (4, 1):
        for _ in range(dense_pushes):
            client.push("m", {"w": w.normal_()}, delta=True, progress=moved)
            assert moved.take() == w.nbytes
        for _ in range(whole_pushes_after):
            client.push("m", {"w": nudge(w)}, delta=True)
        client.push("m", {"w": nudge(w)}, delta=True, progress=moved)
        assert_moved(client, moved, 1000, w.nbytes)
        assert client.pull("m").tensors["w"].equal(w)


def test_old_deltas_make_way_for_a_table(start, connect):
    client = connect(start("--memory-limit=40MiB", "--table-memory=39MiB").address)
    tensors = {str(index): torch.randn(1 << 18) for index in range(8)}
    client.push("m", tensors)
    without_deltas = client.status().host_memory.reserved_bytes
    for _ in range(12):
        for tensor in tensors.values():
            nudge(tensor, 0.05)
        client.push("m", tensors)
    assert client.status().host_memory.reserved_bytes > without_deltas + (1 << 20)
    rows = ((40 << 20) - without_deltas) // 1024 - 768
    client.replay("r", rows).put({"x": np.zeros((1, 1024), np.uint8)})


def test_threads_may_push_deltas_at_once(client):
    first = torch.randn(200_000)
    versions = {}

    def push():
        for _ in range(5):
            w = nudge(first.clone())
            versions[client.push("m", {"w": w}, delta=True, keep_versions=20).version] = w

    together(push, push, push)
    assert len(versions) == 15
    assert all(client.pull("m", version=v).tensors["w"].equal(w) for v, w in versions.items())


@pytest.mark.parametrize("seed", range(4))
def test_random_histories_leave_every_reader_exact(pair, seed):
    (trainer, sampler), choose = pair, random.Random(seed)
    torch.manual_seed(seed)
    types = [dtype for dtype in DTYPES if dtype.itemsize > 1 or dtype is torch.uint8]

    def new():
        return any_bits(choose.choice(types), choose.choice([0, 3, 1024, 5000]))

    ours, readers, published = {name: new() for name in "abcd"}, [({}, None)] * 3, {}
    for _ in range(40):
        sent = choose.sample("abcd", choose.randint(1, 4)) if published else "abcd"
        for name in sent:
            if choose.random() < 0.05:
                ours[name] = new()
            elif ours[name].numel():
                nudge(ours[name], choose.choice([0, 0.002, 0.02, 0.2, 1]))
        options = {"delta": choose.random() < 0.7, "partial": len(sent) < 4, "keep_versions": 2}
        newest = trainer.push("m", {name: ours[name] for name in sent}, **options).version.number
        published[newest] = copy.deepcopy(ours)

        theirs, held = readers[reader := choose.randrange(3)]
        wanted = max(newest - choose.choice([0, 0, 1]), 1)
        theirs = {
            name: old
            if (old := theirs.get(name)) is not None
            and (old.dtype, old.shape) == (value.dtype, value.shape)
            else torch.empty_like(value)
            for name, value in published[wanted].items()
        }
        if held != wanted and theirs["a"].numel() and choose.random() < 0.2:
            nudge(theirs["a"])
        sampler.pull("m", into=theirs, have=held, version=wanted)
        assert_equal(theirs, published[wanted])
        readers[reader] = theirs, wanted
