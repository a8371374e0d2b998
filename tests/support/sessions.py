"""A memory session on stock stubs, written from docs/transports.md."""

import mmap
import os
import secrets
import socket
from pathlib import Path

from gradwire.v1 import tensor_pb2, transport_pb2, transport_pb2_grpc
from support.bundles import pack
from support.stubs import Stream


def regions_of(process):
    """The sizes of the regions that a process has mapped."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    ranges = (line.split()[0].split("-") for line in lines if "memfd:gradwire" in line)
    return [int(stop, 16) - int(start, 16) for start, stop in ranges]


class Session:
    def __init__(self, api, headers=(), key=None):
        self.headers = [("gradwire-session", secrets.token_hex(16)), *headers]
        self.stream = self.open(transport_pb2_grpc.TransportStub(api.channel).ShareMemory)
        invitation = next(self.stream.call).invitation
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.connect(f"\0gradwire-{invitation.socket}")
        self._socket.send(key or invitation.client_key)
        self.stream.send(transport_pb2.ShareMemoryRequest())
        self.started = next(self.stream.call, None) is not None
        assert self._socket.recv(64) == (invitation.server_key if self.started else b"")
        self._socket.setblocking(False)
        self.files, self._grants, self._uploads = {}, {}, 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stream.cancel()
        self._socket.close()
        for file in self.files.values():
            os.close(file)

    def open(self, method):
        """Starts a call in this session."""
        method = getattr(method, "future", method)
        return Stream(lambda requests, timeout: method(requests, timeout, self.headers))

    def file(self, region):
        while region not in self.files:
            name, files, _, _ = socket.recv_fds(self._socket, 8, 1)
            self.files[int.from_bytes(name, "little")] = files[0]
        return self.files[region]

    def read(self, chunk):
        parts = (os.pread(self.file(e.region), e.size, e.offset) for e in chunk.shared.extents)
        return chunk.data + b"".join(parts)

    def release(self, chunks):
        self.stream.send(transport_pb2.ShareMemoryRequest(released=[c.shared.id for c in chunks]))

    def ask(self, call, kind, header, tensors):
        """Sends an upload's specs, and returns its grant and its data."""
        specs, data = pack(tensors)
        self._uploads += 1
        asking = tensor_pb2.TensorChunk(tensors=specs, shared={"id": self._uploads})
        call.send(kind(header=header, chunk=asking))
        while self._uploads not in self._grants:
            self._grants |= {grant.upload: grant for grant in next(self.stream.call).grants}
        return self._grants[self._uploads], data

    def upload(self, call, kind, header, tensors, **shared):
        """Uploads a bundle as one chunk, and returns the region that it went through."""
        grant, data = self.ask(call, kind, header, tensors)
        memory = mmap.mmap(self.file(grant.region), 0)
        memory[: len(data)] = data
        extent = {"region": grant.region, "size": len(data)}
        call.send(kind(chunk={"shared": {"extents": [extent], **shared}, "last": True}))
        return memory
