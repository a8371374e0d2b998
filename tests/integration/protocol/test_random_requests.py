"""Seeded sequences of valid and damaged calls to every RPC, against a server with little memory.

For a longer run, name other seeds: GRADWIRE_TEST_SEEDS=100-140.
"""

import collections
import concurrent.futures
import contextlib
import math
import os
import random
import re
import time

import grpc
import pytest
import torch
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError
from support.bundles import Alias, Buffer, chunks
from support.server import ROOT, SANITIZED, eventually
from support.stubs import TIMEOUT, Stream, background, seconds

from gradwire.v1 import admin_pb2, data_pb2, data_pb2_grpc, reduce_pb2, weights_pb2

FIRST_SEED, _, LAST_SEED = os.environ.get("GRADWIRE_TEST_SEEDS", "2").partition("-")
CALLS = 2500
MIB = 1 << 20
LIMIT = 16 * MIB
# Elements enough to run the server out of memory.
LARGE = 700_000
# What docs/server.md says that the limit leaves out: durable tables, and a few transfers' buffers.
BEYOND_LIMIT = 150 * MIB

METHODS = {
    method.name: method
    for module in (weights_pb2, reduce_pb2, data_pb2, admin_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
COMMON = ["Push", "Configure", "Step", "Step", "AllReduce", "CreateTable", "Put", "Put"]
STATUS_OF = dict(
    re.findall(r"^\| `([A-Z_]+)` \| ([A-Z_]+) \|", (ROOT / "docs/protocol.md").read_text(), re.M)
)

NAMES = ["a", "b", "c"]
SHARD = "s@0of2"
WHOLE = [0, 1, 2, 3, 64, 1025, 4097, 2**20, 2**20 + 1, 2**24]
WHOLE += [2**bits + step for bits in (31, 32, 61, 62, 63, 64) for step in (-1, 0)]
REAL = [0.0, -0.0, -1.0, 0.5, 1.0, 5e-324, 1e-40, 1e30, 1e39, 1e308, math.inf, -math.inf, math.nan]
TEXT = [*NAMES, "w", "step/w", "", " ", ".", "..", "../a", "a/b", "a\0b", "a\n", "%s%n", "{}", "é"]
TEXT += [SHARD, "s@1of2", "a@2of2", "a@0of0", "a@", "__metadata__", '"\\', "\U0010ffff"]
TEXT += ["x" * size for size in (128, 129, 1001, 1025, 70_000)]
SHAPES = [[], [0], [1] * 64, [1] * 65, [2**22], [2**32, 2**32], [0, 2**63], [2**62, 0, 4], [2**61]]
RANGES = {
    Field.CPPTYPE_UINT32: range(2**32),
    Field.CPPTYPE_UINT64: range(2**64),
    Field.CPPTYPE_INT32: range(-(2**31), 2**31),
    Field.CPPTYPE_INT64: range(-(2**63), 2**63),
}


def valid_call(method, rng, row_ids):
    """Messages that succeed if earlier calls happen to have made what they name."""
    name, wait = rng.choice([*NAMES, SHARD]), seconds(rng.choice([0, 0, 0.002]))
    size = LARGE if name == "c" and rng.random() < 0.5 else 6
    tensors = {"w": torch.ones(size), "d": torch.ones(2, 3).double(), "n": Buffer(3)}
    tensors |= {"h": torch.ones(3).half()}
    encoding, overlap = rng.randrange(4), rng.random() < 0.3
    who = {"worker": rng.choice(NAMES), "request_id": str(rng.randrange(300)), "metrics": {"l": 1}}
    policy = {"size": rng.choice([0, 1, 1, 2]), "timeout": seconds(0.02), "overlap": overlap}
    algorithm = rng.choice(["sgd", "adam", "adamw", "rmsprop", "adagrad"])
    group = {"learning_rate": 0.1, "all_remaining": True, algorithm: {}}
    table = rng.choice(["a", "b"] if method == "Drain" else NAMES)
    kind = {"replay": {"alpha": 0.5}} if table == "c" else {"queue": {"drop_oldest": table == "b"}}
    durable, ids = (table == "b") == (rng.random() < 0.2), row_ids[-3:]
    fields = {
        "Push": {"model": name, "metadata": {"k": "v"}, "partial": overlap, "keep_versions": 2},
        "Pull": {"model": name, "wait": wait, "encoding": encoding},
        "Configure": {
            "model": name,
            "training": {"groups": [group], "round": policy},
            "replace": rng.random() < 0.8,
        },
        "Step": {"model": name, "contributor": who, "reply_encoding": rng.randrange(4)},
        "AllReduce": {"group": name, "contributor": who, "round": policy},
        "Join": {rng.choice(["model", "group"]): name, "worker": who["worker"]},
        "Refresh": {"model": name, "worker": who["worker"]},
        "Evict": {"model": name, "worker": who["worker"], "undo": rng.random() < 0.8},
        "Rollback": {"model": name, "version": rng.choice([1, 1, 2, 9])},
        "CatchUp": {"model": SHARD, "number": rng.randrange(1, 999), "steps": 3},
        "CreateTable": {"table": table, "settings": {"capacity": 8, "durable": durable, **kind}},
        "GetTable": {"table": table, "wait": wait},
        "DeleteTable": {"table": table},
        "Put": {"table": table, "request_id": who["request_id"], "wait": wait},
        "Drain": {"table": table, "max_items": 3, "wait": wait, "lease": seconds(5)},
        "Sample": {"table": "c", "batch_size": 4, "beta": 0.4, "wait": wait, "encoding": encoding},
        "UpdatePriorities": {"table": "c", "ids": ids, "priorities": [2] * len(ids)},
        **{each: {} for each in ("ListModels", "ListTables", "GetStatus", "GetIdentity")},
    }.get(method, {"model": name})
    request = message_factory.GetMessageClass(METHODS[method].input_type)
    if method == "Put" and table != "c" and overlap:
        fields |= {"group": who["worker"], "group_size": 2}
    if not METHODS[method].client_streaming:
        return [request(**fields)]
    if method == "Drain":
        return [request(header=fields)]
    if method == "Push":
        tensors["tied"] = Alias("w")
    elif method == "Put" and table == "c":
        tensors = {"w": torch.ones(2, 5), "n": torch.ones(2).long()}
    elif method == "SetOptimizerState":
        state = {"step/w": 1, "exp_avg/w": tensors["w"], "exp_avg_sq/w": tensors["w"]}
        tensors, encoding = rng.choice([state, {}]), 0
    pieces = chunks(tensors, encoding, rng.choice([33, 2 * MIB]) if size == 6 else MIB)
    if name == SHARD and method in ("Push", "Step", "AllReduce"):
        # By the rule of docs/shards.md, this shard has all of so small a tensor of this name.
        pieces = chunks({"w": torch.ones(6)}, encoding)
        pieces[0].tensors[0].part.shape.append(6)
    return [request(header=None if i else fields, chunk=each) for i, each in enumerate(pieces)]


def odd_value(field, rng):
    if field.cpp_type in RANGES:
        return rng.choice([n for n in (*WHOLE, -1, -(2**31)) if n in RANGES[field.cpp_type]])
    if field.type == Field.TYPE_BYTES:
        return rng.randbytes(rng.choice([0, 1, 24, 4096])) * rng.choice([1, 1, 513, 1025])
    if field.enum_type:
        return rng.choice([*field.enum_type.values_by_number, 99, -1])
    return rng.choice({Field.TYPE_STRING: TEXT, Field.TYPE_BOOL: [0, 1]}.get(field.type, REAL))


def is_map(field):
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def fields_in(message):
    """Its own, set or not, and those of every message that it holds."""
    for field in message.DESCRIPTOR.fields:
        yield message, field
    for field, value in message.ListFields():
        if field.message_type and not is_map(field):
            for inner in value if field.is_repeated else [value]:
                yield from fields_in(inner)


def damage_field(message, rng):
    if not (found := list(fields_in(message))):
        return
    owner, field = rng.choice(found)
    value, many = getattr(owner, field.name), rng.choice([1, 1, 1, 2, 70, 1100])
    if rng.random() < 0.15:
        owner.ClearField(field.name)
    elif rng.random() < 0.02:
        owner.MergeFromString(b"\xf8\x07\x01")  # Field 127, which no message has.
    elif is_map(field):
        for key in [rng.choice(TEXT), *map(str, range(many - 1))]:
            value[key] = odd_value(field.message_type.fields_by_name["value"], rng)
    elif field.message_type and field.is_repeated:
        added = value.add()
        added.CopyFrom(value[0])
        damage_field(added, rng)
    elif field.message_type:
        value.SetInParent()
        damage_field(value, rng)
    elif field.name == "shape" and rng.random() < 0.5:
        value[:] = rng.choice(SHAPES)
    elif field.is_repeated:
        value[rng.randint(0, len(value)) :] = [odd_value(field, rng) for _ in range(many)]
    elif field.type == Field.TYPE_BYTES and rng.random() < 0.7:
        # The right length, so that NaNs and wild scales get as far as the arithmetic.
        setattr(owner, field.name, rng.choice([rng.randbytes(len(value)), b"\xff" * len(value)]))
    else:
        setattr(owner, field.name, odd_value(field, rng))


def damage_order(messages, rng):
    some = rng.randrange(len(messages))
    return rng.choice(
        [
            messages[:some],
            messages[:some] + messages[some + 1 :],
            messages[: some + 1] + messages[some:],
            messages * 2,
            rng.sample(messages, len(messages)),
            [*messages[:some], type(messages[0])(), *messages[some:]],
        ]
    )


def garble(message, rng):
    data = bytearray(message.SerializeToString()[:4096] or rng.randbytes(9))
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return rng.choice([bytes(data), bytes(data[: len(data) // 2]), rng.randbytes(40)])


class Call:
    """Sends its messages, and reads the answer in the background."""

    result_owed_until = 0

    def __init__(self, api, method, messages, label):
        self.method, self.label, self.cancelled = method, label, False
        self.requests = [self._parsed(each) for each in messages]
        described = METHODS[method]
        sent = [each if isinstance(each, bytes) else each.SerializeToString() for each in messages]
        # gRPC refuses these itself, before any of the server's own code runs.
        self.undeliverable = None in self.requests or any(len(each) > 4 * MIB for each in sent)
        # On the wire every call is a stream each way, so this can send what a stub would not.
        path = f"/{described.containing_service.full_name}/{method}"
        reply = message_factory.GetMessageClass(described.output_type)
        self.stream = Stream(api.channel.stream_stream(path, None, reply.FromString)).send(*sent)
        self.ids = []
        self.ended = background(self._read)

    def _parsed(self, message):
        if not isinstance(message, bytes):
            return message
        request = message_factory.GetMessageClass(METHODS[self.method].input_type)
        try:
            return request.FromString(message)
        except DecodeError:
            return None

    def _read(self):
        with contextlib.suppress(grpc.RpcError):
            for response in self.stream.call:
                if self.method == "Sample":
                    self.ids += response.ids
                elif self.method == "Drain" and response.HasField("item"):
                    self.ids.append(response.item.id)
                elif self.method == "Drain" and response.end:
                    acknowledgement = data_pb2.DrainRequest(acknowledge=self.ids)
                    self.stream.send(acknowledgement.SerializeToString()).close()
        self.stream.close()
        if self.method == "AllReduce" and self._is_large() and self._may_have_lost_its_result():
            Call.result_owed_until = time.monotonic() + 60

    def _may_have_lost_its_result(self):
        # An overlapped round is applied before the end of its upload has been checked.
        overlaps = any(each.header.round.overlap for each in filter(None, self.requests))
        return self.stream.call.code().name != "OK" and (self.cancelled or overlaps)

    def ends_within(self, limit):
        return bool(concurrent.futures.wait([self.ended], limit).done)

    def asked_to_wait(self, api):
        if self.method in ("Watch", "Join"):
            return True
        for request in filter(None, self.requests):
            header = getattr(request, "header", request)
            if getattr(header, "follow", False):
                return True
            if hasattr(header, "wait") and (header.wait.seconds > 0 or header.wait.nanos > 10**7):
                return True
            if self.method in ("Step", "AllReduce") and waits_for_round(api, header):
                return True
        return self._is_large() and a_round_holds_the_memory(api, Call.result_owed_until)

    def _is_large(self):
        sent = [each.chunk for each in self.requests if hasattr(each, "chunk")]
        return any(math.prod(spec.shape) >= LARGE for each in sent for spec in each.tensors)

    def cancel(self):
        self.cancelled = True
        self.stream.cancel()

    def outcome(self):
        """Its reason, which must be a documented one, or else its status."""
        self.ended.result(TIMEOUT)
        call = self.stream.call
        code, reason = call.code().name, dict(call.trailing_metadata() or ()).get("gradwire-reason")
        allowed = {STATUS_OF.get(reason)} - {"INTERNAL"} if reason else {"OK"}
        if self.cancelled:
            allowed.add("CANCELLED")
        if not reason and self.undeliverable:
            allowed |= {"INTERNAL", "UNIMPLEMENTED", "RESOURCE_EXHAUSTED"}
        assert code in allowed, f"{self}\nended with {code}, {reason}: {call.details()}"
        return reason or code

    def __str__(self):
        # Tensors' bytes would bury the rest.
        shown = [re.sub(r'(data: ".{40}).*', r"\1...", str(each))[:1500] for each in self.requests]
        return "\n".join([f"{self.label}, {self.method}:", *shown])


def waits_for_round(api, header):
    for part in api.status():
        if part.HasField("model") and part.model.model.name == getattr(header, "model", None):
            return header.contributor.worker in part.model.open_round.arrived
        if part.HasField("group") and part.group.name == getattr(header, "group", None):
            return part.group.open_rounds > 0
    return False


def a_round_holds_the_memory(api, result_owed_until):
    """A group's open round keeps room for its result, for as long as its caller allowed.

    The result of a call that failed late is then kept for a minute, for its retry.
    """
    first, *parts = api.status()
    free = LIMIT - first.server.host_memory.reserved_bytes
    # A large all-reduce needs room for its float32 values and for their result.
    holds = time.monotonic() < result_owed_until or any(part.group.open_rounds for part in parts)
    return free <= 2 * 4 * LARGE + 4096 and holds


def start_call(api, rng, row_ids, label):
    method = rng.choice(rng.choice([COMMON, sorted(METHODS)]))
    messages, streams = valid_call(method, rng, row_ids), METHODS[method].client_streaming
    for _ in range(rng.choice([0, 0, 0, 1, 1, 1, 2, 4])):
        damage_field(rng.choice([messages[0], rng.choice(messages)]), rng)
    if streams and rng.random() < 0.12:
        messages = damage_order(messages, rng)
    if messages and rng.random() < 0.04:
        some = rng.randrange(len(messages))
        messages[some] = garble(messages[some], rng)
    cancels = rng.random() < 0.05
    if cancels and streams:
        messages = messages[: rng.randint(0, len(messages))]
    call = Call(api, method, messages, label)
    if cancels:
        call.ends_within(rng.choice([0, 0.001, 0.005]))
        call.cancel()
    elif method != "Drain" or len(messages) != 1 or rng.random() < 0.3:
        call.stream.close()
    return call


def make_calls(api, seed):
    """Yields each as it ends. A few that asked to wait stay open, for later ones to meet."""
    rng, row_ids, waiting = random.Random(seed), [], collections.deque()
    for number in range(CALLS):
        call = start_call(api, rng, row_ids, f"call {number} of seed {seed}")
        deadline = time.monotonic() + TIMEOUT / 2
        try:
            while not call.ends_within(0.005) and not call.asked_to_wait(api):
                assert time.monotonic() < deadline, f"{call}\nhangs, in\n{api.status()}"
        except grpc.RpcError as error:
            pytest.fail(f"{call}\nwas open when GetStatus ended with {error.code().name}")
        row_ids = call.ids if call.method == "Sample" and call.ids else row_ids
        if call.ended.done():
            yield call
        else:
            waiting.append(call)
        while len(waiting) > (4 if number + 1 < CALLS else 0):
            waiting[0].cancel()
            yield waiting.popleft()


def delete_everything(api):
    for part in api.status():
        if part.HasField("model"):
            api.delete(part.model.model.name)
        if part.HasField("table"):
            request = data_pb2.DeleteTableRequest(table=part.table.name)
            data_pb2_grpc.DataStub(api.channel).DeleteTable(request, TIMEOUT)


def assert_a_round_is_right(api):
    api.train({"w": [1.0, 2.0]}, model="fresh", round={"size": 2})
    for reply in api.round({"w": [1.0, 3.0]}, {"w": [3.0, 5.0]}, model="fresh"):
        assert (reply.outcome, reply.tensors["w"].tolist()) == ("APPLIED", [-1.0, -2.0])
    api.delete("fresh")


@pytest.mark.parametrize("seed", range(int(FIRST_SEED), int(LAST_SEED or FIRST_SEED) + 1))
def test_every_call_gets_a_documented_status_and_the_server_stays_sound(start, tmp_path, seed):
    flags = f"--memory-limit={LIMIT}", f"--state-dir={tmp_path}", "--idle-timeout=2"
    api = start(*flags)
    at_rest = api.memory().resident_bytes
    outcomes = collections.Counter((call.method, call.outcome()) for call in make_calls(api, seed))

    # The calls got past the first checks, and met many different ones.
    assert {method for method, got in outcomes if got == "OK"} >= METHODS.keys() - {"Watch", "Join"}
    assert len({got for _, got in outcomes}) >= 15, outcomes
    api.await_calls(0)
    if not SANITIZED:
        assert api.memory().peak_resident_bytes <= at_rest + LIMIT + BEYOND_LIMIT
    assert_a_round_is_right(api)

    # Whatever it accepted, it can save and load again.
    api.server.stop()
    api = start(*flags)
    delete_everything(api)
    eventually(lambda: api.memory().reserved_bytes == 0)
