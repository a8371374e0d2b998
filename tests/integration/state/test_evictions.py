"""An evicted worker leaves at once, counts no more, and is not waited for."""

import grpc
import pytest
import torch
from support.bundles import chunks
from support.server import eventually, run
from support.stubs import Stream, background, refused, seconds
from support.training import counter, each

import gradwire
from gradwire.v1.admin_pb2 import EvictRequest


def evict(api, worker, **fields):
    return api.admin.Evict(EvictRequest(model="m", worker=worker, **fields)).was_member


def step_all(workers):
    return each(lambda worker: worker[1].step(), workers)


@pytest.mark.parametrize("step_on", ["server", "workers"])
@pytest.mark.parametrize("policy", [{"workers": 3}, {"workers": None, "min_workers": 3}])
def test_the_others_go_on_without_its_waiting_contribution(deploy, step_on, policy):
    site = deploy()
    clients = [site.client, site.connect("b"), site.connect("bad")]
    *good, (weight, bad) = [counter(c, step_on=step_on, **policy) for c in clients]
    weight["w"].grad.fill_(1e6)
    waiting = background(bad.step)
    eventually(lambda: site.status().open_round)
    assert site.client.evict("m", "bad")
    assert (site.status().members, site.status().evicted) == (["a", "b"], ["bad"])
    for attempt in waiting.result, bad.step, lambda: counter(clients[2], step_on=step_on, **policy):
        with pytest.raises(gradwire.AccessError, match='"bad" has been evicted') as caught:
            attempt()
        assert caught.value.reason == "EVICTED"
    for number in 1, 2:
        assert step_all(good)[0].round.workers == ["a", "b"]
        assert good[0][0]["w"].item() == number
    for client in clients[1:]:
        client.close()


def test_a_round_that_waits_for_it_closes(api):
    api.train({"w": [0.0]}, round={"size": 2})
    joins = [api.join(name) for name in ("a", "bad")]
    waiting = api.start_step({"w": [1.0]}, "a")
    assert evict(api, "bad")
    assert waiting.result().round.workers == ["a"]
    with refused("PERMISSION_DENIED", "EVICTED", "--undo"):
        list(joins[1])


def test_once_its_seat_is_taken_rounds_need_their_size_again(api):
    api.train({"w": [0.0]}, round={"size": 2, "timeout": seconds(600)})
    joins = [api.join(name) for name in ("a", "bad")]
    evict(api, "bad")
    assert api.step({"w": [1.0]}).outcome == "APPLIED"
    joins.append(api.join("b"))
    assert api.round({"w": [1.0]}, {"w": [1.0]})[0].round.workers == ["a", "b"]
    joins[2].cancel()
    eventually(lambda: api.model_status().members == ["a"])
    assert api.step({"w": [1.0]}, reply="REPLY_NONE").outcome == "ACCEPTED"


def test_accepted_gradients_of_a_worker_that_never_joined_are_dropped(api):
    api.train({"w": [0.0]}, round={"size": 3})
    for _ in range(2):
        api.step({"w": [1e6]}, "bad", reply="REPLY_NONE")
    assert not evict(api, "bad")
    assert api.round({"w": [1.0]}, {"w": [1.0]})[0].tensors["w"] == -1


def test_an_overlapped_round_stops_waiting_for_its_stalled_upload(api):
    size = 1 << 20
    api.train({"w": torch.zeros(size)}, round={"size": 2, "overlap": True})
    pieces = chunks({"w": torch.ones(size)}, 0, 1 << 20)
    stalled = Stream(api.reduce.Step).send(*api.step_requests(None, "bad", pieces=pieces)[:2])
    eventually(lambda: api.model_status().HasField("open_round"))
    joined = api.join("bad")
    good = background(api.step, {"w": torch.ones(size)}, "a")
    eventually(lambda: next(stalled.call).HasField("chunk"))
    assert evict(api, "bad")
    assert good.result().round.partial_workers == ["bad"]
    for call in stalled.call, joined:
        with pytest.raises(grpc.RpcError, match="evicted"):
            list(call)
    stalled.close()


def test_it_may_not_change_the_model_in_any_way_but_may_read_it(deploy):
    site = deploy()
    with site.connect("bad") as bad:
        _, optimizer = counter(bad)
        saved = optimizer.state_dict()
        optimizer.step()
        site.client.evict("m", "bad")
        for attempt in lambda: bad.push("m", {}), lambda: optimizer.load_state_dict(saved):
            with pytest.raises(gradwire.AccessError, match="evicted"):
                attempt()
        assert bad.pull("m").tensors["w"] == 1
        assert bad.push("other", {}).accepted


def test_it_lasts_through_a_crash_and_a_rollback_until_it_is_undone(deploy):
    site = deploy()

    def command(*words):
        done = run("gradwire", *words, "--server", site.server.address)
        return done.stdout + done.stderr

    with site.connect("bad") as bad:
        workers = [counter(client, workers=2) for client in (site.client, bad)]
        step_all(workers)
        assert 'no worker named "bda": check the name. It has had a, bad' in command(
            "evict", "m", "bda"
        )
        assert command("evict", "m", "bad") == "evicted bad from m\n"
        site.client.rollback("m")
        site.crash()
        assert "evicted from m: bad\n" in command("status")
        assert "not a member" in command("evict", "m", "bad")
        with pytest.raises(gradwire.AccessError, match="evicted"):
            counter(bad, workers=2)
        assert [workers[0][1].step().outcome for _ in range(2)] == ["stale", "applied"]
        assert command("evict", "m", "bad", "--undo") == "bad may join m again\n"
        site.restart()
        workers[1] = counter(bad, workers=2)
        eventually(lambda: site.status().members == ["a", "bad"])
        assert step_all(workers)[0].round.workers == ["a", "bad"]


def test_a_new_model_of_the_same_name_has_no_evictions(api):
    api.train({"w": [0.0]})
    joins = [api.join(name) for name in ("a", "bad")]
    evict(api, "bad")
    api.delete()
    api.train({"w": [0.0]})
    assert api.step({"w": [1.0]}, "bad").outcome == "APPLIED"
    joins[0].cancel()
