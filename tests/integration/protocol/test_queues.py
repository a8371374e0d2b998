import contextlib
import json
import random

import grpc
import pytest
import torch
from support.bundles import FP16, Alias, chunks, same_bits, spec
from support.metrics import scrape
from support.server import SANITIZED, STALL, Server, eventually, run
from support.stubs import Stream, Stubs, background, refused, together
from support.tables import Table, queue, replay

from gradwire.v1 import data_pb2 as pb
from gradwire.v1.tensor_pb2 import TensorChunk

MIB = 2**20


def blob(mebibytes):
    return {"blob": torch.zeros(int(mebibytes * MIB), dtype=torch.uint8)}


def fill(table, *values):
    return [table.put({"x": value}) for value in values]


def test_items_of_any_shape_come_back_whole_and_in_order(api):
    table = queue(api)
    large = {"flag": torch.tensor([True]), "w": torch.randn(1_200_000), "none": torch.empty(3, 0)}
    version = {"number": 3, "epoch": "e"}
    ids = [
        table.put(large, metadata={"env": "7"}, produced_by=version),
        table.put({}),
        table.put({"w": torch.tensor([70000.0]), "tie": Alias("w")}, encoding=FP16),
    ]
    loan = table.drain().end()
    assert loan.ids == ids == [ids[0], ids[0] + 1, ids[0] + 2]
    assert all(same_bits(loan.tensors[0][name], large[name]) for name in large)
    assert loan.items[0].info == pb.Item(
        id=ids[0], metadata={"env": "7"}, produced_by=version, deliveries=1
    )
    assert loan.tensors[1] == {}
    assert loan.tensors[2]["tie"].item() == pytest.approx(70000, rel=1e-3)
    assert not loan.items[2].chunks[0].tensors[0].encoding
    assert (table.info().removed, table.info().size_bytes) == (3, 0)
    eventually(lambda: api.memory().table_bytes == 0)


def test_a_drain_waits_for_its_minimum_and_then_takes_what_there_is(api):
    table = queue(api)
    assert table.drain().values == []
    fill(table, 1, 2, 3)
    assert table.drain(min_items=8, wait=0.2).end([]).values == [1, 2, 3]
    waiting = background(table.drain, min_items=4, max_items=4, wait=60)
    fill(table, 4, 5)
    assert waiting.result().end().values == [1, 2, 3, 4]


def test_what_is_not_acknowledged_goes_back_to_the_front_in_order(api):
    table = queue(api, capacity=4)
    fill(table, 1, 2, 3, 4)
    first, second = table.drain(max_items=2), table.drain(max_items=2)
    fill(table, 5)
    assert (first.values, second.values, table.info().lent) == ([1, 2], [3, 4], 4)
    first.end(first.ids[1:] * 2)
    second.cancel()
    eventually(lambda: table.info().lent == 0)
    again = table.drain()
    assert again.values == [1, 3, 4, 5]
    assert [item.info.deliveries for item in again.items] == [2, 2, 2, 1]
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "not lent on this call"):
        again.end(first.ids)
    assert table.info().size == 4


def test_a_lease_ends(api):
    table = queue(api)
    fill(table, 1)
    loan = table.drain(lease=STALL)
    assert table.drain(wait=60).end().values == loan.values == [1]
    with refused("ABORTED", "LEASE_EXPIRED", "longer lease"):
        loan.end()


def test_producers_wait_in_turn_and_can_ask_first(api):
    table = queue(api, max_bytes=8 * MIB)
    table.put(blob(6))
    assert (table.get(size_bytes=MIB).has_room, table.get(size_bytes=3 * MIB).has_room) == (
        True,
        False,
    )
    with refused("RESOURCE_EXHAUSTED", "TABLE_FULL", "max_bytes"):
        table.put(blob(3), wait=0.05)
    large = background(table.put, blob(7), wait=60)
    eventually(lambda: not table.get().has_room)
    with refused("RESOURCE_EXHAUSTED", "TABLE_FULL", "other producers"):
        table.put(blob(1))
    asking = background(table.get, wait=60)
    loan = table.drain()
    assert not table.get().has_room, "lent items still count toward max_bytes"
    loan.end()
    assert large.result() == loan.ids[0] + 1
    assert asking.result().has_room


def test_the_oldest_are_dropped_but_never_a_lent_one_nor_for_a_broken_upload(api):
    table = queue(api, capacity=2, max_bytes=8 * MIB, drop_oldest=True)
    table.put(blob(5))
    loan = table.drain()
    fill(table, 1, 2, 3)
    with refused("INVALID_ARGUMENT", "INCOMPLETE_UPLOAD"):
        table.put(None, pieces=chunks(blob(2.5))[:1])
    with refused("RESOURCE_EXHAUSTED", "TABLE_FULL"):
        table.put(blob(4))
    assert (table.info().dropped, table.drain().end([]).values) == (1, [2, 3])
    loan.end()
    table.put(blob(8))
    assert (table.info().size, table.info().dropped) == (1, 3)


def test_a_drain_drops_what_old_weights_made(api):
    table = queue(api, capacity=4)
    for value, number, epoch in (1, 4, "e"), (2, 5, "e"), (3, 9, "other"):
        table.put({"x": value}, produced_by={"number": number, "epoch": epoch})
    fill(table, 4)
    waiting = background(
        table.drain, min_items=4, wait=60, not_older_than={"number": 5, "epoch": "e"}
    )
    for value in 5, 6:
        table.put({"x": value}, produced_by={"number": 6, "epoch": "e"}, wait=60)
    assert (waiting.result().values, table.info().dropped) == ([2, 4, 5, 6], 2)


def test_a_stage_sends_its_fields_on_the_drain_and_each_bundle_is_answered(api):
    table = queue(api)
    first = table.put({"x": 1, "w": [1.0], "tie": Alias("w")})
    loan = table.drain(lacking=["blob"], fields={"names": ["tie", "x", "x"]})
    assert {name: each.item() for name, each in loan.tensors[0].items()} == {"x": 1, "tie": 1}
    head, *rest = chunks(blob(5))
    loan.send(pb.DrainRequest(add_to=first, chunk=head), *(pb.DrainRequest(chunk=c) for c in rest))
    assert next(loan.call) == pb.DrainResponse(added_to=first)
    loan.end()
    assert list(table.drain(having=["blob"]).end().tensors[0]) == ["x", "w", "tie", "blob"]


def test_fields_that_are_sent_wrongly_change_nothing(start):
    api = start("--max-tensors=2")
    table, (whole,), (half, _) = queue(api), chunks({"r": 1}), chunks(blob(3))
    for reason, words, make in (
        ("INVALID_REQUEST", "is not lent", lambda n: [{"add_to": n + 1, "chunk": whole}]),
        ("INVALID_REQUEST", "is not lent", lambda n: [{"chunk": whole}]),
        ("INVALID_REQUEST", "other things", lambda n: [{"add_to": n, "release": [n]}]),
        (
            "INVALID_REQUEST",
            "other things",
            lambda n: [{"add_to": n, "chunk": half}, {"add_to": 1}],
        ),
        ("INCOMPLETE_UPLOAD", "ended", lambda n: [{"add_to": n, "chunk": half}]),
        ("LIMIT_EXCEEDED", "--max-tensors", lambda n: [{"add_to": n, "chunk": whole}] * 2),
    ):
        (item,) = fill(table, 1)
        loan = table.drain(lacking=["r"])
        loan.send(*(pb.DrainRequest(**each) for each in make(item))).close()
        code = "RESOURCE_EXHAUSTED" if reason == "LIMIT_EXCEEDED" else "INVALID_ARGUMENT"
        with refused(code, reason, words):
            list(loan.call)
        assert list(table.drain().end().tensors[0]) == ["x"]
        eventually(lambda: api.memory().table_bytes == 0)
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "is a replay"):
        replay(api).put({"x": [1]}, group="a", group_size=1)


def test_metrics_and_status_tell_the_causes_of_drops_apart(start):
    api = start("--http-listen=127.0.0.1:0")
    table = queue(api, capacity=4, drop_oldest=True, group_timeout={"nanos": 10**8})
    for _ in range(6):
        table.put({}, produced_by={"number": 1})
    table.drain(not_older_than={"number": 2})
    table.put({}, group="a", group_size=2)
    eventually(lambda: table.info().size == 0)
    metrics = scrape(api.server)
    (shown,) = json.loads(run("gradwire", "status", "--json", "--server", api.address).stdout)[
        "tables"
    ]
    for cause, count in {"overflow": 2, "stale": 4, "expired": 1}.items():
        assert (
            metrics[f'table_dropped_{cause}_total{{table="q"}}']
            == shown[f"dropped_{cause}"]
            == count
        )
    assert metrics['table_incomplete{table="q"}'] == shown["incomplete"] == 0
    eventually(lambda: 'group "a" has expired with 1 of its 2 items' in api.server.log())


def test_a_repeated_put_adds_nothing_even_to_a_full_queue(api):
    table = queue(api, capacity=1)
    assert table.put({"x": 1}, request_id="one") == table.put({"x": 1}, request_id="one")
    assert table.info().added == 1


def test_producers_who_offer_far_too_much_leave_memory_bounded(start):
    api = start()
    table = queue(api, max_bytes=8 * MIB)
    before = api.memory().resident_bytes

    def offer():
        accepted, own = 0, queue(Stubs(api.address), max_bytes=8 * MIB)
        for _ in range(100):
            with contextlib.suppress(grpc.RpcError):
                accepted += bool(own.put(blob(1), wait=0.002))
        return accepted

    assert sum(together(*[offer] * 4)) == table.info().size == 8
    assert SANITIZED or api.memory().peak_resident_bytes - before < 64 * MIB
    with refused("RESOURCE_EXHAUSTED", "TOO_LARGE", "9.0 MiB", "max_bytes"):
        table.put(None, pieces=chunks(blob(9))[:1], wait=60)


@pytest.mark.parametrize("drop_oldest", [False, True])
def test_a_full_table_stops_no_push_and_no_round(start, drop_oldest):
    api = start("--memory-limit=64MiB", "--table-memory=16MiB")
    table = queue(api, drop_oldest=drop_oldest)
    for _ in range(20):
        with contextlib.suppress(grpc.RpcError):
            table.put(blob(1))
    assert (table.info().size, table.info().dropped) == (15, 5 * drop_oldest)
    blocked = background(table.put, blob(4), wait=60)
    api.train({"w": torch.zeros(2 * MIB)})
    assert api.step({"w": torch.ones(2 * MIB)}).outcome == "APPLIED"
    assert api.push(blob(16), "other").accepted
    with refused("RESOURCE_EXHAUSTED", "TABLE_FULL", "--table-memory"):
        replay(api, capacity=8).put({"row": torch.zeros(1, MIB // 4)})
    table.drain().end()
    blocked.result()
    table.delete()
    eventually(lambda: api.memory().table_bytes == 0)


def test_aborted_and_refused_uploads_and_a_stuck_reader_hold_nothing(start):
    api = start(f"--idle-timeout={STALL}")
    table = queue(api, capacity=3)
    for _ in range(200):
        Stream(table.stub.Put).send(table.put_requests(blob(3))[0]).cancel()
        with pytest.raises(grpc.RpcError):
            table.put(
                None, pieces=[TensorChunk(tensors=[spec("w", 9)], data=b"x", last=True)], wait=5
            )
    eventually(lambda: api.memory().reserved_bytes == 0)
    table.put(blob(40))
    stuck = Stream(table.stub.Drain).send(pb.DrainRequest(header={"table": "q"}))
    assert next(stuck.call).item.deliveries == 1
    assert table.drain(wait=60).end().items[0].info.deliveries == 2
    assert table.info().added == 1
    eventually(lambda: api.memory().reserved_bytes == 0)


def test_deleting_a_table_ends_its_calls_and_its_ids_are_never_used_again(start):
    api = start()
    table = queue(api, capacity=1)
    (first,) = fill(table, 1)
    loan = table.drain()
    fill(table, 2)
    calls = [
        background(table.put, {"x": 3}, wait=60),
        background(table.drain, min_items=2, wait=60),
    ]
    api.await_calls(3)
    table.delete()
    for call in *(call.result for call in calls), lambda: list(loan.call), table.get:
        with refused("NOT_FOUND", "TABLE_NOT_FOUND", '"q"'):
            call()
    eventually(lambda: api.memory().table_bytes == 0)
    (second,) = fill(queue(api), 1)
    restarted = Server()
    assert first + 1 < second < fill(queue(Stubs(restarted.address)), 1)[0] < 2**63
    restarted.stop()


def test_settings_are_checked_and_listed(start):
    api = start("--max-tables=2")
    table = queue(api, capacity=5)
    assert queue(api, capacity=5).info() == table.info()
    with refused("FAILED_PRECONDITION", "SETTINGS_CONFLICT", "a queue (capacity 5), not a replay"):
        replay(api, capacity=5, name="q")
    for words, call in {
        "capacity is 0": lambda: queue(api, capacity=0),
        "need a kind": lambda: Table(api, "t", 1),
        "alpha is -1": lambda: replay(api, alpha=-1),
        "no priorities": lambda: table.put({"x": 1}, [1.0]),
        "above max_items": lambda: table.drain(min_items=2, max_items=1),
        "lease must be": lambda: table.drain(lease=0),
    }.items():
        with refused("INVALID_ARGUMENT", "INVALID_REQUEST", words):
            call()
    with refused("INVALID_ARGUMENT", "INVALID_NAME", "table name"):
        queue(api, name="../q")
    with refused("FAILED_PRECONDITION", "SETTINGS_CONFLICT", "sample it"):
        replay(api).drain()
    with refused("RESOURCE_EXHAUSTED", "LIMIT_EXCEEDED", "--max-tables"):
        queue(api, name="third")
    first = table.stub.ListTables(pb.ListTablesRequest(page_size=1))
    rest = table.stub.ListTables(pb.ListTablesRequest(page_token=first.next_page_token))
    assert ([t.name for t in (*first.tables, *rest.tables)], rest.next_page_token) == (
        ["q", "r"],
        "",
    )
    fill(table, 1)
    shown = run("gradwire", "status", "--server", api.address).stdout
    assert "q queue 1 5 8 B 0 0 1 0 0" in " ".join(shown.split())
    assert (
        '"drop_oldest": false'
        in run("gradwire", "status", "--json", "--server", api.address).stdout
    )


@pytest.mark.parametrize("drop_oldest", [False, True])
def test_random_use_equals_a_simple_model(api, drop_oldest):
    draw, table = random.Random(drop_oldest), queue(api, capacity=5, drop_oldest=drop_oldest)
    waiting, loans, removed = [], [], 0
    for value in range(300):
        action = draw.choice(["put", "put", "put", "drain", "end"])
        if action == "put" and (drop_oldest or len(waiting) < 5):
            fill(table, value)
            waiting = [*waiting, value][-5:]
        elif action == "put":
            with refused("RESOURCE_EXHAUSTED", "TABLE_FULL", "capacity"):
                fill(table, value)
        elif action == "drain":
            loans.append(table.drain(max_items=(count := draw.randint(1, 4))))
            assert loans[-1].values == waiting[:count]
            waiting = waiting[count:]
        elif loans:
            loan = loans.pop(draw.randrange(len(loans)))
            done = [draw.random() < 0.7 for _ in loan.ids]
            loan.end([each for each, ack in zip(loan.ids, done, strict=True) if ack])
            waiting = sorted(
                waiting + [v for v, ack in zip(loan.values, done, strict=True) if not ack]
            )
            removed += sum(done)
        info, lent = table.info(), sum(len(loan.ids) for loan in loans)
        assert (info.size, info.lent, info.removed) == (len(waiting) + lent, lent, removed)
        assert info.size_bytes == 8 * info.size
    for loan in loans:
        loan.end()
