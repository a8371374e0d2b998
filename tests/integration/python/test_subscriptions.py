"""`subscribe`, which fetches in the background."""

import copy
import gc
import json
import threading

import pytest
import torch
from support.deltas import nudge
from support.metrics import scrape
from support.server import Server, eventually, run
from support.stubs import background
from support.training import assert_same
from torch import nn

import gradwire


def has_threads(name):
    return any(thread.name == name for thread in threading.enumerate())


def network():
    return nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 100))


def publish(client, model):
    for parameter in model.parameters():
        nudge(parameter)
    return client.push("m", model, delta=True).version


def reach(subscription, version):
    eventually(lambda: subscription.update(wait=1) == version)


def await_next_fetch(client, subscription):
    """Until then, a pull from the version before may be open, and be sent the next one too."""
    held = {client.worker: subscription.version.number}
    eventually(lambda: client.status().models[0].subscribers == held)


def assert_exact(a, b):
    assert_same(a, b, rtol=0, atol=0)


def test_the_weights_change_only_in_update_and_status_shows_what_they_hold(api, pair):
    (trainer, sampler), model, replica = pair, network(), network()
    first = publish(trainer, model)
    with sampler.subscribe("m", into=replica) as subscription:
        assert subscription.version == subscription.update() == first
        assert_exact(replica, before := copy.deepcopy(model))
        newest = [publish(trainer, model) for _ in range(3)][-1]
        eventually(lambda: trainer.status().models[0].subscribers == {"b": 1})
        assert_exact(replica, before)
        assert [(r.worker, r.version) for r in trainer.model_activity("m").readers] == [("b", 1)]
        text = run("gradwire", "status", "--server", api.address).stdout
        assert "SUBSCRIBER MODEL HOLDS BEHIND b m 1 3" in " ".join(text.split())
        reach(subscription, newest)
        assert_exact(replica, model)
        status = "gradwire", "status", "--json", "--server", api.address
        eventually(lambda: json.loads(run(*status).stdout)["models"][0]["subscribers"] == {"b": 4})
    with pytest.raises(gradwire.ClosedError, match="subscription"):
        subscription.update()


@pytest.mark.long
def test_a_subscriber_that_has_gone_leaves_the_status(client):
    publish(client, model := network())
    with client.subscribe("m", into=model):
        eventually(lambda: client.status().models[0].subscribers)
    eventually(lambda: not client.status().models[0].subscribers)


@pytest.mark.one_transport
def test_only_deltas_travel_even_at_the_start_if_the_version_is_known(start, connect):
    api, model = start("--http-listen=127.0.0.1:0"), network()
    client = connect(api.address)
    if client.transport != "native":
        pytest.skip("grpcio has no deltas")
    first, replica = publish(client, model), copy.deepcopy(model)
    publish(client, model)
    subscription = client.subscribe("m", into=replica, have=first)
    for _ in range(5):
        await_next_fetch(client, subscription)
        reach(subscription, publish(client, model))
        assert_exact(replica, model)
    assert scrape(api.server)["sent_bytes_total"] < model[0].weight.nbytes / 10


def test_deltas_resume_after_local_writes_have_stopped(start, connect):
    api, model, replica = start("--http-listen=127.0.0.1:0"), network(), network()
    client = connect(api.address)
    if client.transport != "native":
        pytest.skip("grpcio has no deltas")
    publish(client, model)
    subscription = client.subscribe("m", into=replica)
    for update in range(10):
        await_next_fetch(client, subscription)
        before = scrape(api.server)["sent_bytes_total"]
        for parameter in replica.parameters() if update < 4 else ():
            parameter.data += 1
        reach(subscription, publish(client, model))
        assert_exact(replica, model)
    assert scrape(api.server)["sent_bytes_total"] - before < model[0].weight.nbytes / 10


def test_update_finds_local_writes_and_moved_tensors(client):
    model, replica = network(), network()
    publish(client, model)
    subscription = client.subscribe("m", into=replica)

    def write():
        replica[0].weight.data[3, 3] += 1

    def move():
        replica[1].weight.data = replica[1].weight.data.clone()

    def replace():
        replica[0] = nn.Linear(100, 100)

    for disturb in write, write, move, replace:
        version = publish(client, model)
        eventually(lambda: subscription._fetcher._fetched)
        disturb()
        assert subscription.update() == version
        assert_exact(replica, model)


def test_dicts_narrower_types_and_load_hooks(client):
    model, hooked, seen = network(), network(), []
    hooked.register_load_state_dict_pre_hook(
        lambda _, state, *__: seen.append(state["0.weight"].clone())
    )
    arrays = {name: value.numpy().copy() for name, value in model.state_dict().items()}
    publish(client, model)
    narrow = network().bfloat16()
    subscriptions = [client.subscribe("m", into=each) for each in (hooked, arrays, narrow)]
    for _ in range(4):
        model[0].weight.data[0, 0] += 1
        version = publish(client, model)
        for subscription in subscriptions:
            reach(subscription, version)
        assert_exact(hooked, model)
        assert_exact(narrow, copy.deepcopy(model).bfloat16())
        assert seen[-1].equal(model[0].weight)
        assert (arrays["0.weight"] == model[0].weight.detach().numpy()).all()


def test_a_sampler_may_start_before_the_trainer(connect):
    client, model, replica = connect(retry_timeout=0.05), network(), network()
    subscription = client.subscribe("m", into=replica)
    assert subscription.version is None
    with pytest.raises(gradwire.NotFoundError):
        subscription.update()
    threading.Timer(0.1, publish, [client, model]).start()
    assert subscription.update(wait=60).number == 1
    assert_exact(replica, model)


def test_a_model_that_does_not_fit_fails_every_update_and_changes_nothing(client):
    model, replica = network(), network()
    publish(client, model)
    subscription = client.subscribe("m", into=replica)
    client.push("m", {"other": torch.ones(3)})
    for wait in 60, 0:
        with pytest.raises(gradwire.InvalidArgumentError, match="other"):
            subscription.update(wait)
    assert_exact(replica, model)
    version = publish(client, model)
    eventually(lambda: subscription._fetcher._fetched.model.version == version)
    assert subscription.update() == version
    assert_exact(replica, model)


def test_an_outage_is_reported_and_then_outlived(connect):
    server, model, replica = Server(), network(), network()
    try:
        client = connect(server.address, retry_timeout=0.1)
        first = publish(client, model)
        subscription = client.subscribe("m", into=replica)
        server.kill()
        with pytest.raises(gradwire.UnavailableError):
            subscription.update(wait=60)
        server = Server(listen=server.address)
        again = publish(connect(server.address), model)
        assert (again.number, again == first) == (1, False)
        eventually(lambda: subscription._fetcher._fetched)
        assert subscription.update() == again
        assert_exact(replica, model)
    finally:
        server.stop()


def test_every_update_is_one_whole_version_while_pushes_race(pair):
    (trainer, sampler), ours = pair, {name: torch.zeros(20_000) for name in "ab"}

    def push(number):
        for value in ours.values():
            value[number] = number
        ours["b"][1000:] = number // 10
        trainer.push("m", ours, delta=True)

    push(1)
    theirs = copy.deepcopy(ours)
    subscription, number = sampler.subscribe("m", into=theirs), 1
    pushing = background(lambda: [push(each) for each in range(2, 101)])
    while number < 100:
        before, number = number, subscription.update(wait=60).number
        assert number > before
        assert theirs["a"].sum() == theirs["b"][:1000].sum() == number * (number + 1) / 2
        assert theirs["b"][-1] == number // 10
    pushing.result()


def test_the_thread_ends_with_the_subscription_or_the_client(connect):
    publish(client := connect(), model := network())
    gc.collect()
    eventually(lambda: not has_threads("gradwire-subscription"))
    client.subscribe("m", into=model)
    eventually(lambda: not has_threads("gradwire-subscription"))
    subscription = client.subscribe("m", into=model)
    client.close()
    eventually(lambda: not has_threads("gradwire-subscription"))
    with pytest.raises(gradwire.ClosedError):
        subscription.update()
