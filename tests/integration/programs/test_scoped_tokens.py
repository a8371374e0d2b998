"""Tokens that are limited to a worker's name, to some names, and to contributing."""

import contextlib
import copy
import json
import os

import grpc
import pytest
import torch
from google.protobuf import message_factory
from support.bundles import Buffer, chunks
from support.server import Server, eventually, rewrite, run
from support.stubs import background, reply_of, requests
from support.training import assert_same, await_members, batches, counter, each, loss_of, network

import gradwire
from gradwire.v1 import admin_pb2, data_pb2, reduce_pb2, transport_pb2, weights_pb2

OWNER, ALICE, EDITOR, SITE = (f"secret-{letter * 8}" for letter in "oaes")
TOKENS = f"""
{OWNER}
{ALICE} contribute worker=alice models=m,new groups=g tables=q,new
{EDITOR} read-write worker=alice models=m groups=g tables=q
{SITE} Contribute worker=site-* models=m*  # the second site
"""
METHODS = {
    method.name: method
    for module in (admin_pb2, data_pb2, reduce_pb2, transport_pb2, weights_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
TEAM = {"key": "k", "size": 1}


def calls(model="m", group="g", table="q", worker="alice"):
    """For each RPC, requests with the access that they need. A new RPC must be added here."""
    on, to, who = {"model": model}, {"table": table}, {"contributor": {"worker": worker}}
    by = {**on, "worker": worker}
    asks = {"worker": worker, "keep_state": True}
    return {
        "GetStatus": [("read", {})],
        "GetIdentity": [("read", {})],
        "GetActivity": [("read", on), ("read", {"group": group})],
        "Checkpoint": [("write", on)],
        "ListCheckpoints": [("read", on)],
        "Rollback": [("write", on), ("write", {**on, "verify_only": True})],
        "Evict": [("own", {**on, "worker": "alice", "undo": undo}) for undo in (False, True)],
        "CreateTable": [("contribute", {**to, "settings": {"capacity": 8, "queue": {}}})],
        "GetTable": [("read", to)],
        "ListTables": [("read", {})],
        "Put": [("contribute", {"header": {**to, "worker": worker}})],
        "Drain": [("write", {"header": to})],
        "Sample": [("read", to)],
        "UpdatePriorities": [("write", to)],
        "Configure": [("contribute", on), ("write", {**on, "replace": True})],
        "Step": [("contribute", {"header": {**on, **who}})],
        "AllReduce": [
            ("contribute", {"header": {"group": group, **who}}),
            ("write", {"header": {"group": "g", "worker_step": on, **who}}),
        ],
        "Join": [("contribute", by), ("contribute", {"group": group, "worker": worker})],
        "History": [("read", on)],
        "GetOptimizerState": [("read", on)],
        "SetOptimizerState": [
            ("contribute", {"header": {**on, "restore": asks}}),
            ("write", {"header": on}),
            ("write", {"header": {**on, "restore": {"worker": worker}}}),
            ("write", {"header": {**on, "restore": {**asks, "steps": 0}}}),
            ("write", {"header": {**on, "restore": {**asks, "refreshes": 9}}}),
        ],
        "GetWrites": [("read", by)],
        "CatchUp": [("write", on)],
        "Refresh": [("write", by)],
        "ShareMemory": [("read", {})],
        "Stripe": [("read", {})],
        "PutShare": [("contribute", {"header": {"team": TEAM}})],
        "GetShare": [("read", {"team": TEAM})],
        "Push": [
            ("contribute", {"header": {**by, "expected": {}}}),
            ("write", {"header": by}),
            ("write", {"header": {**by, "expected": {"number": 1}}}),
        ],
        "Pull": [("read", by)],
        "Watch": [("read", on)],
        "ListModels": [("read", {})],
        "DeleteTable": [("write", to)],
        "DeleteModel": [("write", on)],
    }


def as_(token):
    return {"metadata": [("authorization", f"Bearer {token}")], "timeout": 20}


def refusal(api, token, name, *messages):
    """The text of the OUT_OF_SCOPE error that a call gets, or None."""
    method = METHODS[name]
    kind = message_factory.GetMessageClass(method.input_type)
    sent = [(kind(**m) if isinstance(m, dict) else m).SerializeToString() for m in messages]
    path = f"/{method.containing_service.full_name}/{name}"
    call = api.channel.stream_stream(path)(iter(sent), **as_(token))
    with contextlib.suppress(grpc.RpcError):
        next(call, None)
    call.cancel()
    if dict(call.trailing_metadata() or ()).get("gradwire-reason") != "OUT_OF_SCOPE":
        return None
    assert (call.code(), "secret" in call.details()) == (grpc.StatusCode.PERMISSION_DENIED, False)
    return call.details()


@pytest.fixture
def site(start, tmp_path):
    (tokens := tmp_path / "tokens").write_text(TOKENS)
    api, clients = start(f"--token-file={tokens}", "--log-level=debug"), []

    def connect(token, **options):
        clients.append(gradwire.connect(api.address, token=token, **options))
        return clients[-1]

    api.tokens, api.connect = tokens, connect
    api.owner = connect(OWNER, worker="owner")
    yield api
    for client in clients:
        client.close()
    assert "secret" not in api.server.log()


def set_up(site, **options):
    counter(site.owner, **options)[1].close()
    await_members(site.owner)


def step(site, tensors, token=ALICE, worker="alice", **header):
    messages = site.step_requests(tensors, worker, **header)
    return reply_of(list(site.reduce.Step(iter(messages), **as_(token))))


def test_every_rpc_keeps_to_the_limits(site):
    set_up(site)
    site.owner.queue("q", 8)
    assert calls().keys() == METHODS.keys()
    for limit, other in [
        ("models=", {"model": "m2"}),
        ("models=", {"model": "m2@0of2"}),
        ("groups=", {"group": "m"}),
        ("tables=", {"table": "m"}),
        ("worker=alice", {"worker": "bob"}),
    ]:
        for name, cases in calls(**other).items():
            for (needs, request), (_, allowed) in zip(cases, calls()[name], strict=True):
                if request != allowed:
                    assert limit in refusal(site, EDITOR, name, request), (name, request)
                    assert needs == "own" or refusal(site, ALICE, name, request), (name, request)
    for token, granted in (ALICE, "read contribute"), (EDITOR, "read contribute write"):
        for name, cases in calls().items():
            for needs, request in cases:
                text = refusal(site, token, name, request)
                assert (text is None) == (needs in granted), (name, request, text)
                assert token == EDITOR or text is None or "limited to contributing" in text


def test_names_out_of_scope_are_not_listed(site):
    for name in "a-hidden", "m", "m2", "z-hidden":
        site.owner.push(name, {"w": 1.0})
        site.owner.queue(name.replace("m", "q"), 1)
        site.owner.all_reduce(name.replace("m", "g"), {"w": 1.0}, workers=1)
    alice, other = site.connect(ALICE), site.connect(SITE)
    status = alice.status()
    assert [each.model.name for each in status.models] == ["m"]
    assert [each.name for each in [*status.groups, *status.tables]] == ["g", "q"]
    assert [each.name for each in [*alice.list_models(), *alice.list_tables()]] == ["m", "q"]
    assert ([each.name for each in other.list_models()], other.list_tables()) == (["m", "m2"], [])
    page = site.weights.ListModels(weights_pb2.ListModelsRequest(page_size=1), **as_(ALICE))
    assert ([each.name for each in page.models], page.next_page_token) == (["m"], "")
    # Whether a name exists does not show in the error.
    texts = [refusal(site, ALICE, "Pull", {"model": name}) for name in ("a-hidden", "b-hidden")]
    assert texts[0].replace("a-hidden", "b-hidden") == texts[1]


@pytest.mark.parametrize("transport", ["native", "grpcio"])
def test_unchanged_scripts_train_at_the_owners_schedule(site, transport, monkeypatch):
    monkeypatch.setenv("GRADWIRE_TRANSPORT", transport)
    plain, inputs = network(), batches(4, sizes=(3, 3, 3))
    models = [copy.deepcopy(plain), network(), network()]
    clients = [site.owner, site.connect(ALICE), site.connect(SITE)]
    assert (clients[1].worker, clients[2].worker[:5]) == ("alice", "site-")

    def adamw(model):
        return torch.optim.AdamW(model.parameters(), 0.1)

    def train(model, optimizer, gamma, inputs):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma)
        for batch in inputs:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            scheduler.step()

    wrapped = [
        c.optimizer("m", m, adamw(m), workers=3) for c, m in zip(clients, models, strict=True)
    ]
    each(train, models, wrapped, [0.5, 9, 0.5], zip(*inputs, strict=True))
    train(plain, adamw(plain), 0.5, map(torch.cat, inputs))
    for model in models:
        assert_same(model, plain)
    assert "not this worker's 0.9" in wrapped[1].last_result.reason
    assert not wrapped[2].last_result.reason


@pytest.mark.parametrize("options", [{"combine": "median"}, {"max_norm": 9}, {"overlap": True}])
def test_contributors_cannot_outvote_the_owners_schedule(site, options):
    clients = [site.owner, site.connect(ALICE), site.connect(SITE)]
    workers = [counter(client, size=1 << 17, workers=3, **options) for client in clients]

    def train(worker, gamma):
        model, optimizer = worker
        model["w"].grad[1:] = 0
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma)
        for _ in range(3):
            result = optimizer.step()
            scheduler.step()
        return model["w"][0].item(), result.model.schedule["lr.0"], bool(result.reason)

    found = each(train, workers, [0.5, 9, 9])
    assert found == [(1.75, 0.25, False), (1.75, 0.25, True), (1.75, 0.25, True)]


def test_contributors_alone_keep_the_configured_rate_and_are_told(site, caplog):
    set_up(site)
    weight, optimizer = counter(site.connect(ALICE))
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 100.0
    results = [optimizer.step() for _ in range(2)]
    assert (weight["w"].item(), results[-1].model.schedule) == (3, {})
    optimizer.param_groups[0]["lr"] = 50.0
    optimizer.close()
    assert [record.message for record in caplog.records] == [
        f"gradwire: in model 'm', {results[0].reason}"
    ]
    assert "the learning rate is 1, not this worker's 100" in results[0].reason
    # A late worker asks whether others are training, and fetches their writes and state.
    weight, optimizer = counter(site.connect(SITE))
    assert (optimizer.step().applied, weight["w"].item()) == (True, 4)
    optimizer.load_state_dict(optimizer.state_dict())


def test_local_steps_all_reduces_and_puts_work_through_shared_memory(site):
    set_up(site, size=1 << 19)
    site.owner.queue("q", 8)
    alice, model = site.connect(ALICE), torch.nn.ParameterDict({"w": torch.ones(1 << 19)})
    outer = alice.local_steps("m", model, torch.optim.SGD(model.parameters(), 1), workers=1)
    model["w"].data += 2
    assert (outer.sync().applied, site.owner.pull("m").tensors["w"].unique()) == (True, 2)
    assert alice.all_reduce("g", {"x": torch.ones(1 << 19)})["x"].unique() == 1
    alice.queue("q", 8).put({"x": torch.ones(1 << 19)})
    assert site.owner.queue("q").info().size == 1


def test_what_the_owner_has_not_set_up_is_not_created(site):
    alice = site.connect(ALICE)
    with pytest.raises(gradwire.AccessError, match="create the model, which does not exist"):
        counter(alice, model_name="new")
    with pytest.raises(gradwire.AccessError, match="create the table, which does not exist"):
        alice.queue("new", 1)
    site.owner.push("new", {"w": torch.zeros(1)})
    with pytest.raises(gradwire.AccessError, match="give the model its optimizer"):
        counter(alice, model_name="new")
    set_up(site, step_on="workers")
    with pytest.raises(gradwire.AccessError, match="whose workers take the steps"):
        counter(alice, step_on="workers")
    with pytest.raises(gradwire.AccessError, match='worker=alice, so it may not act as "bob"'):
        counter(site.connect(ALICE, worker="bob"))


def test_a_contributor_has_no_side_door_to_the_weights_or_the_settings(site):
    set_up(site)
    write = {"w": [0.0], "value/w": Buffer([9.0])}
    assert "sets weights" in refusal(site, ALICE, "Step", *site.step_requests(write, "alice"))
    # The tensors follow a header that only asks a question, or come as a team's shares.
    header = {"model": "m", "restore": {"worker": "alice", "keep_state": True}}
    late = [{"header": header}, *({"chunk": each} for each in chunks({"value/w": [9.0]}))]
    assert "set weights" in refusal(site, ALICE, "SetOptimizerState", *late)
    share = requests(transport_pb2.PutShareRequest, {"team": TEAM}, chunks(write))
    assert refusal(site, ALICE, "PutShare", *share) is None
    options = as_(ALICE)
    options["metadata"].append(("gradwire-shares", TEAM["key"]))
    with pytest.raises(grpc.RpcError, match="sets weights"):
        list(site.reduce.Step(iter(site.step_requests({}, "alice")), **options))
    settings = {"groups": [{"learning_rate": 99, "maximize": True, "sgd": {}}], "seniority": 99}
    reply = step(site, {"w": [1.0]}, schedule={"lr.0": 99}, **settings)
    assert (reply.tensors["w"], dict(reply.model.schedule)) == (-1, {})
    assert step(site, write, EDITOR).tensors["w"] == 9
    # Without a worker's name, a request id could be that of another worker's next put.
    assert refusal(site, ALICE, "Put", {"header": {"table": "q", "request_id": "bob/1"}})


def test_a_contributor_fills_one_seat_of_a_round(site):
    set_up(site, workers=2)
    outcomes = [
        step(site, {"w": [1.0]}, reply=reply).outcome for reply in ("REPLY_NONE", "REPLY_LATEST", 0)
    ]
    assert outcomes == ["ACCEPTED", "STALE", "STALE"]
    assert step(site, {"w": [1.0]}, OWNER, "owner").round.workers == ["alice", "owner"]


def test_open_calls_follow_changes_of_their_token(site):
    def change(limits):
        reloads = site.server.log().count("tokens are in force")
        rewrite(site.tokens, f"{OWNER}\n{EDITOR} {limits}")
        eventually(lambda: site.server.log().count("tokens are in force") > reloads)

    client = site.connect(EDITOR)
    weight, optimizer = counter(client)
    optimizer.step()
    change("contribute worker=alice models=m,other")
    optimizer.param_groups[0]["lr"] = 100.0
    assert (optimizer.step().applied, weight["w"].item()) == (True, 2)
    waiting = background(client.pull, "m", have=optimizer.version, wait=50)
    change("contribute worker=alice models=other")
    for call in waiting.result, optimizer.step:
        with pytest.raises(gradwire.AccessError, match="limited to models=other"):
            call()
    eventually(lambda: not site.owner.status().models[0].members)


@pytest.mark.parametrize(
    "line",
    [
        "t contribute",
        "t contribute read-write worker=a",
        "t worker=",
        "t worker=a worker=b",
        "t models=a, b",
        "t model=a",
        "t models=*a",
        "t models=m@0of2",
        "contribute worker=a",
        "worker=a",
    ],
)
def test_a_malformed_limit_is_refused(tmp_path, line):
    (tmp_path / "tokens").write_text(line)
    flags = "--listen=127.0.0.1:0", f"--token-file={tmp_path / 'tokens'}"
    assert "line 1 of --token-file" in run("gradwire-server", *flags).stderr


def test_a_token_on_several_lines_has_all_their_limits(start, tmp_path):
    (tmp_path / "tokens").write_text("t\nt models=a,readonly\nt models=readonly,c")
    with gradwire.connect(
        start(f"--token-file={tmp_path / 'tokens'}").address, token="t"
    ) as client:
        assert client.push("readonly", {}).accepted
        for name in "ac":
            with pytest.raises(gradwire.AccessError, match="limited to models="):
                client.push(name, {})


def test_contributors_train_on_shards_and_the_command_line_sees_only_theirs(tmp_path):
    (tmp_path / "tokens").write_text(TOKENS)
    servers = [Server(f"--token-file={tmp_path / 'tokens'}") for _ in range(2)]
    address = ",".join(server.address for server in servers)
    try:
        with gradwire.connect(address, token=OWNER) as owner:
            counter(owner, 4096)[1].close()
            owner.push("hidden", {"w": 1.0})
        for number in 1, 2:
            with gradwire.connect(address, token=ALICE) as alice:
                await_members(alice)
                weight, optimizer = counter(alice, 4096)
                assert (optimizer.step().applied, weight["w"].unique()) == (True, number)
        environment = {**os.environ, "GRADWIRE_TOKEN": ALICE, "GRADWIRE_SERVER": address}
        status = json.loads(run("gradwire", "status", "--json", env=environment).stdout)
        assert [each["model"]["name"] for each in status["models"]] == ["m@0of2", "m@1of2"]
        assert "may not evict" in run("gradwire", "evict", "m", "alice", env=environment).stderr
    finally:
        for server in servers:
            server.stop()


def test_a_contributor_waits_for_the_owner_to_bring_shards_level(start, tmp_path):
    (tmp_path / "tokens").write_text(TOKENS)
    apis = [start(f"--token-file={tmp_path / 'tokens'}") for _ in range(2)]
    addresses = [api.address for api in apis]
    with gradwire.connect(addresses, token=OWNER) as owner:
        counter(owner, 4096)[1].close()
        await_members(owner)
        apis[0].reduce.CatchUp(reduce_pb2.CatchUpRequest(model="m@0of2", number=2), **as_(OWNER))
        with gradwire.connect(addresses, token=ALICE, retry_timeout=0.1) as alice:
            with pytest.raises(gradwire.ConflictError, match="at versions 2, 1"):
                counter(alice, 4096)
            await_members(owner)
            counter(owner, 4096)[1].close()
            await_members(owner)
            assert counter(alice, 4096)[1].step().applied
