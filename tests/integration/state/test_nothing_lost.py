"""What was accepted outlasts a stop, and what was refused leaves nothing behind."""

import os
import resource
import stat

import pytest
import torch
from support.metrics import scrape
from support.training import counter

import gradwire


@pytest.mark.parametrize("options", [{"sum": True}, {}, {"compression": "fp16"}])
def test_accepted_gradients_outlast_clean_stops(deploy, options):
    site = deploy()
    _, optimizer = counter(site.client, 5000, workers=4, reply="none", **options)
    for number in range(3):
        assert optimizer.step(request_id=str(number)).outcome == "accepted"
        site.restart()
    assert optimizer.step(request_id="2").outcome == "accepted"
    assert optimizer.step().round.workers == ["a"] * 4
    assert set(site.client.pull("m").tensors["w"].tolist()) == {4 if "sum" in options else 1}


def test_a_saved_round_is_not_counted_again_after_a_later_crash(deploy):
    site = deploy()
    _, optimizer = counter(site.client, workers=2, reply="none", sum=True)
    optimizer.step()
    site.restart()
    optimizer.step()
    site.client.checkpoint("m")
    site.crash()
    assert (site.status().open_round, site.client.pull("m").tensors["w"]) == (None, 2)


def test_a_timeout_does_not_discard_accepted_gradients(deploy):
    site = deploy()
    _, optimizer = counter(site.client, workers=3, reply="none", sum=True, timeout=0.05)
    optimizer.step()
    with pytest.raises(gradwire.TimedOutError):
        optimizer.step(reply="wait")
    optimizer.step(), optimizer.step()
    assert site.client.pull("m").tensors["w"] == 3


def test_a_lagging_worker_gets_a_tensor_that_was_frozen_before_a_restart(deploy):
    site = deploy()
    behind, laggard = counter(site.connect("b"), names="xy")
    with counter(site.client, names="xy")[1] as ahead:
        ahead.step()
    counter(site.client, names="xy", stepped="y", replace=True)[1].close()
    site.restart()
    laggard.step()
    assert (laggard.version, behind["x"]) == (site.client.pull("m").version, 1)


def test_a_crash_keeps_durable_items_that_are_not_older_and_those_set_aside(deploy):
    site = deploy()
    queue = site.client.queue("q", 100, durable=True)
    queue.put({"n": 0})
    for _ in range(5):
        (items := queue.drain())[0]
        items.close()
    for number in 1, 2:
        queue.put({"n": number}, produced_by=site.client.push("m", {"w": number}).version)
    site.crash()
    items = queue.drain(not_older_than=site.client.pull("m").version)
    assert ([item.tensors["n"] for item in items], queue.info().set_aside) == ([2], 1)


def test_a_push_that_is_not_saved_is_not_seen(deploy):
    site = deploy()
    first = site.client.push("m", {"w": torch.zeros(2**18)}).version
    limit = resource.RLIM_INFINITY
    resource.prlimit(site.server.process.pid, resource.RLIMIT_FSIZE, (2**19, limit))
    for name in "m", "new":
        with pytest.raises(gradwire.LimitError, match="Free space"):
            site.client.push(name, {"w": torch.ones(2**18)}, request_id="again")
    assert [(each.name, each.version) for each in site.client.list_models()] == [("m", first)]
    resource.prlimit(site.server.process.pid, resource.RLIMIT_FSIZE, (limit, limit))
    site.client.push("m", {"w": torch.ones(2**18)}, request_id="again")
    site.crash()
    assert site.client.pull("m").tensors["w"].all()


def test_a_refused_wrap_leaves_no_model_behind(deploy):
    site = deploy("--memory-limit=32MiB")
    with pytest.raises(gradwire.LimitError):
        counter(site.client, 3 << 20)
    with pytest.raises(gradwire.InvalidArgumentError):
        counter(site.client, overlap=True, clip_norm=1)
    assert site.client.list_models() == []
    site.client.push("m", {"w": torch.zeros(1)})
    with pytest.raises(gradwire.InvalidArgumentError):
        counter(site.client, overlap=True, clip_norm=1)
    assert len(site.client.list_models()) == 1


@pytest.mark.long
def test_a_model_whose_names_pass_the_header_limit_of_safetensors_is_saved(deploy):
    site = deploy("--memory-limit=1GiB")
    model = torch.nn.Module()
    for number in range(36_000):
        model._parameters[f"{number:0900}"] = parameter = torch.nn.Parameter(torch.zeros(16))
        parameter.grad = torch.ones(16)
    site.client.optimizer("m", model, torch.optim.Adam(model.parameters()), workers=1).step()
    site.restart()
    assert site.client.list_models()[0].steps == 1


def test_the_state_is_private_whatever_the_umask(deploy):
    before = os.umask(0)
    try:
        site = deploy()
    finally:
        os.umask(before)
    site.client.push("m", {"w": 1})
    site.client.queue("q", 1, durable=True).put({"x": 1})
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [site.folder, *site.folder.rglob("*")]}
    assert modes == {0o700, 0o600}


def test_counters_start_from_0_with_the_process(deploy):
    site = deploy("--http-listen=127.0.0.1:0")
    _, optimizer = counter(site.client)
    optimizer.step()
    site.client.queue("q", 1, durable=True).put({"x": 1})
    site.restart()
    optimizer.step()
    found = scrape(site.server)
    assert (found['model_rounds_total{model="m"}'], found['table_added_total{table="q"}']) == (1, 0)


@pytest.mark.parametrize("undo", ["crash", "rollback"])
def test_not_older_than_drops_the_items_of_undone_versions(deploy, undo):
    site = deploy()
    queue = site.client.queue("q", 100, durable=True)
    _, optimizer = counter(site.client)
    kept = site.client.checkpoint("m").model.version
    optimizer.step()
    for name, version in ("kept", kept), ("undone", optimizer.version):
        queue.put({"n": 0}, metadata={"name": name}, produced_by=version)
    optimizer.close()
    site.crash() if undo == "crash" else site.client.rollback("m", version=kept.number)
    now = site.client.pull("m").version
    queue.put({"n": 0}, metadata={"name": "new"}, produced_by=now)
    with queue.drain(10, not_older_than=gradwire.Version(1, now.epoch)) as items:
        assert [item.metadata["name"] for item in items] == ["kept", "new"]
