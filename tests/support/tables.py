"""The Data service on stock generated stubs."""

from types import SimpleNamespace

from gradwire.v1 import data_pb2 as pb
from gradwire.v1 import data_pb2_grpc
from support.bundles import chunks, unpack
from support.stubs import TIMEOUT, Stream, requests, seconds


def _with_times(fields):
    return {k: seconds(v) if k in ("wait", "lease") else v for k, v in fields.items()}


class Loan(Stream):
    def __init__(self, stub, header):
        super().__init__(stub.Drain)
        self.send(pb.DrainRequest(header=header))
        self.items = []
        while not (response := next(self.call)).end:
            if response.HasField("item"):
                self.items.append(SimpleNamespace(info=response.item, chunks=[]))
            self.items[-1].chunks.append(response.chunk)
        self.ids = [item.info.id for item in self.items]
        self.tensors = [unpack(item.chunks) for item in self.items]
        self.values = [tensors["x"].item() for tensors in self.tensors if "x" in tensors]

    def end(self, acknowledge=None):
        """Acknowledges these ids, or all, and waits for the server to end the call."""
        self.send(pb.DrainRequest(acknowledge=self.ids if acknowledge is None else acknowledge))
        self.close()
        assert list(self.call) == []
        return self


class Table:
    def __init__(self, api, name, capacity, max_bytes=0, **kind):
        self.stub, self.name = data_pb2_grpc.DataStub(api.channel), name
        settings = pb.TableSettings(capacity=capacity, max_bytes=max_bytes, **kind)
        self.stub.CreateTable(pb.CreateTableRequest(table=name, settings=settings), TIMEOUT)

    def get(self, **fields):
        return self.stub.GetTable(
            pb.GetTableRequest(table=self.name, **_with_times(fields)), TIMEOUT
        )

    def info(self):
        info = self.get().table
        assert info.added == info.size + info.removed + info.dropped
        return info

    def put_requests(self, tensors, priorities=(), encoding=0, pieces=None, **header):
        header = pb.PutHeader(table=self.name, **_with_times(header))
        messages = requests(pb.PutRequest, header, pieces or chunks(tensors, encoding))
        messages[0].priorities.extend(priorities[: len(priorities) // 2])
        messages[-1].priorities.extend(priorities[len(priorities) // 2 :])
        return messages

    def put(self, *arguments, **options):
        return self.stub.Put(iter(self.put_requests(*arguments, **options)), TIMEOUT).first_id

    def drain(self, **header):
        return Loan(self.stub, pb.DrainHeader(table=self.name, **_with_times(header)))

    def sample(self, batch_size, **fields):
        request = pb.SampleRequest(table=self.name, batch_size=batch_size, **_with_times(fields))
        responses = list(self.stub.Sample(request, TIMEOUT))
        return SimpleNamespace(
            ids=[each for response in responses for each in response.ids],
            weights=[each for response in responses for each in response.weights],
            tensors=unpack([response.chunk for response in responses]),
        )

    def update(self, ids, priorities):
        request = pb.UpdatePrioritiesRequest(table=self.name, ids=ids, priorities=priorities)
        return self.stub.UpdatePriorities(request, TIMEOUT).gone

    def delete(self):
        self.stub.DeleteTable(pb.DeleteTableRequest(table=self.name), TIMEOUT)


def queue(api, capacity=100, name="q", max_bytes=0, **settings):
    return Table(api, name, capacity, max_bytes, queue=settings)


def replay(api, capacity=100, name="r", max_bytes=0, **settings):
    return Table(api, name, capacity, max_bytes, replay=settings)
