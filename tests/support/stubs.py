"""Calls on stock generated stubs, with default channel settings."""

import contextlib
import queue
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import grpc
import pytest
import torch

from gradwire.v1 import admin_pb2, admin_pb2_grpc, reduce_pb2_grpc, weights_pb2_grpc
from gradwire.v1 import reduce_pb2 as reduce
from gradwire.v1 import weights_pb2 as weights
from support.bundles import chunks, unpack
from support.server import eventually

TIMEOUT = 60
# A new thread's first product would use every core, and so give other bits.
background = ThreadPoolExecutor(64, initializer=torch.set_num_threads, initargs=[1]).submit


def seconds(value):
    return timedelta(seconds=value)


def requests(kind, header, pieces):
    return [kind(header=None if i else header, chunk=chunk) for i, chunk in enumerate(pieces)]


def sgd(learning_rate=1.0, names=None, **options):
    return reduce.ParameterGroup(
        names=names, all_remaining=not names, learning_rate=learning_rate, sgd=reduce.Sgd(**options)
    )


def together(*calls):
    return [future.result() for future in [background(call) for call in calls]]


@contextlib.contextmanager
def refused(code, reason, *words):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    error = caught.value
    found = (error.code().name, dict(error.trailing_metadata()).get("gradwire-reason"))
    assert found == (code, reason), error.details()
    for word in words:
        assert word in error.details()


def reply_of(responses):
    """One exchange's result, with its tensors, or None if there were none."""
    received = []
    for response in responses:
        if response.HasField("chunk"):
            received.append(response.chunk)
        if response.HasField("result"):
            fields = response.result.DESCRIPTOR.fields_by_name
            reply = SimpleNamespace(**{name: getattr(response.result, name) for name in fields})
            reply.outcome = reduce.Outcome.Name(reply.outcome).removeprefix("OUTCOME_")
            reply.tensors = unpack(received) if received else None
            return reply
    raise AssertionError("the call ended with no result")


class Stream:
    """A call whose messages the test sends one at a time."""

    def __init__(self, method):
        self._outbox = queue.SimpleQueue()
        self.call = getattr(method, "future", method)(iter(self._outbox.get, None), timeout=TIMEOUT)

    def send(self, *messages):
        for message in messages:
            self._outbox.put(message)
        return self

    def close(self):
        self._outbox.put(None)

    def cancel(self):
        self.call.cancel()
        self.close()


class Stubs:
    def __init__(self, address, options=()):
        own_connection = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self.address = address
        self.channel = grpc.insecure_channel(address, [*own_connection, *options])
        self.weights = weights_pb2_grpc.WeightsStub(self.channel)
        self.reduce = reduce_pb2_grpc.ReduceStub(self.channel)
        self.admin = admin_pb2_grpc.AdminStub(self.channel)

    def push_chunks(self, pieces, model="m", **header):
        messages = requests(weights.PushRequest, weights.PushHeader(model=model, **header), pieces)
        return self.weights.Push(iter(messages), timeout=TIMEOUT)

    def push(self, tensors, model="m", encoding=0, **header):
        return self.push_chunks(chunks(tensors, encoding), model, **header)

    def start_pull(self, model="m", **fields):
        return self.weights.Pull(weights.PullRequest(model=model, **fields), timeout=TIMEOUT)

    def stall_a_pull(self, model="m"):
        """Returns a download that has begun, and holds its version until it is cancelled."""
        # With probing, the connection's window may grow until it takes in the whole model.
        download = Stubs(self.address, [("grpc.http2.bdp_probe", 0)]).start_pull(model)
        next(download)
        return download

    def pull(self, model="m", **fields):
        responses = list(self.start_pull(model, **fields))
        received = [response.chunk for response in responses if response.HasField("chunk")]
        return SimpleNamespace(
            model=responses[0].model, tensors=unpack(received) if received else None
        )

    def delete(self, model="m"):
        self.weights.DeleteModel(weights.DeleteModelRequest(model=model), timeout=TIMEOUT)

    def configure(self, *groups, model="m", replace=False, round=None, **training):
        settings = reduce.Training(groups=groups or [sgd()], round=round or {"size": 1}, **training)
        request = reduce.ConfigureRequest(model=model, training=settings, replace=replace)
        return self.reduce.Configure(request, timeout=TIMEOUT)

    def train(self, tensors, *groups, model="m", **training):
        self.push(tensors, model)
        return self.configure(*groups, model=model, **training).model.version

    @staticmethod
    def step_requests(tensors, worker="a", *, model="m", encoding=0, pieces=None, **header):
        who = {key: header.pop(key) for key in ("weight", "request_id", "metrics") if key in header}
        header = reduce.StepHeader(model=model, contributor={"worker": worker, **who}, **header)
        return requests(reduce.StepRequest, header, pieces or chunks(tensors, encoding))

    def step(self, *arguments, **options):
        messages = self.step_requests(*arguments, **options)
        return reply_of(list(self.reduce.Step(iter(messages), timeout=TIMEOUT)))

    def start_step(self, tensors, worker, model="m", **options):
        """Returns a future once the contribution has its seat in a round that stays open."""
        future = background(self.step, tensors, worker, model=model, **options)
        eventually(lambda: future.done() or worker in self.model_status(model).open_round.arrived)
        return future

    def round(self, *gradients, **options):
        """One contribution each from workers a, b, c..."""
        names = "abcdefghijklmnopqrstuvwxyz"
        futures = [
            background(self.step, g, n, **options) for g, n in zip(gradients, names, strict=False)
        ]
        return [future.result() for future in futures]

    def all_reduce(self, tensors, worker, size=2, *, group="g", encoding=0, round=None, **header):
        who = {key: header.pop(key) for key in ("weight", "request_id", "metrics") if key in header}
        header = reduce.AllReduceHeader(
            group=group,
            contributor={"worker": worker, **who},
            round={"size": size, **(round or {})},
            **header,
        )
        messages = requests(reduce.AllReduceRequest, header, chunks(tensors, encoding))
        return reply_of(list(self.reduce.AllReduce(iter(messages), timeout=TIMEOUT)))

    def join(self, worker, **target):
        request = reduce.JoinRequest(worker=worker, **(target or {"model": "m"}))
        call = self.reduce.Join(request, timeout=TIMEOUT)
        assert worker in next(call).members
        return call

    def history(self, model="m", **fields):
        pages = self.reduce.History(reduce.HistoryRequest(model=model, **fields), timeout=TIMEOUT)
        return [record for page in pages for record in page.rounds]

    def status(self):
        return list(self.admin.GetStatus(admin_pb2.GetStatusRequest(), timeout=TIMEOUT))

    def await_calls(self, count):
        """Waits until the server has this many open calls, not counting the one that asks."""
        eventually(lambda: self.status()[0].server.open_streams == count + 1)

    def memory(self):
        # A push or a round frees memory just after its answer. A status waits for those to end,
        # but has reported the memory by then.
        self.status()
        return self.status()[0].server.host_memory

    def model_status(self, model="m"):
        return next(part.model for part in self.status() if part.model.model.name == model)

    def group_status(self, group="g"):
        found = (part.group for part in self.status() if part.group.name == group)
        return next(found, admin_pb2.GroupStatus())

    def version(self, model="m"):
        return self.model_status(model).model.version.number
