"""The interface through which the rest of the client sends and receives tensors.

Tensors travel as a bundle: an ordered list of specs, followed by the tensors' bytes, cut into
messages called chunks. `native_transport.py` implements this interface on the C++ client, and
`grpcio_transport.py` in plain Python.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from google.protobuf.message import Message

Response = TypeVar("Response", bound=Message)
# A progress callback. It gets the bytes of a bundle transferred so far, and the bundle's total.
Meter = Callable[[int, int], None]
# The names and values of a call's own request headers. Neither has spaces or equals signs.
Headers = Sequence[tuple[str, str]]


class Part(NamedTuple):
    """Locates one shard's run of elements in the whole tensor, whose shape is `shape`."""

    shape: tuple[int, ...]
    first_element: int


class Sparse(NamedTuple):
    """The dense tensor that a sparse one stands for, and a value of the protocol's SparseForm."""

    form: int
    dtype: int
    shape: tuple[int, ...]


class Spec(NamedTuple):
    """Describes one tensor of a bundle. It mirrors the TensorSpec message.

    dtype: A value of the protocol's DataType enum.
    alias_of: If set, this is a second name for that tensor, and has no bytes of its own.
    is_buffer: The optimizer does not step this tensor, and it is never compressed.
    part: Set for a shard's part of a tensor. `shape` is then only the length of the part.
    sparse: Set for a sparse tensor. `dtype` and `shape` then describe the bytes that are sent.
    """

    name: str
    dtype: int
    shape: tuple[int, ...]
    alias_of: str = ""
    is_buffer: bool = False
    part: Part | None = None
    sparse: Sparse | None = None

    def whole(self) -> Spec:
        """Returns the spec of the whole tensor, if this one is a shard's part."""
        return self._replace(shape=self.part.shape, part=None) if self.part else self

    def dense(self) -> Spec:
        """Returns the spec of the dense tensor that this one stands for."""
        if not (sparse := self.sparse):
            return self
        return self._replace(dtype=sparse.dtype, shape=sparse.shape, sparse=None)


class Source(Protocol):
    """A tensor to send."""

    @property
    def spec(self) -> Spec: ...

    def read(self) -> memoryview:
        """Returns the row-major bytes in host memory. Not called for aliases or empty tensors."""


def bytes_of(source: Source) -> memoryview:
    """Like `source.read()`, but also for an empty tensor."""
    return memoryview(b"") if 0 in source.spec.shape else source.read()


class Divisible(Source, Protocol):
    """A source that can be cut into parts for shards."""

    def part(self, first: int, stop: int) -> Source:
        """Returns a source for the elements [first, stop), in row-major order."""


class Encoded(abc.ABC):
    """A source that makes its own wire bytes. The transport calls `encoded`, and never `read`."""

    @abc.abstractmethod
    def encoded(self, encoding: int) -> Iterator[memoryview]:
        """Yields the wire bytes in pieces of any size. Not called for aliases or empty tensors.

        `encoding` is this tensor's own, and may be 0. The transport may keep a piece without
        copying it, so the piece's memory must not change while any view of it is alive.
        """


class Target(Protocol):
    """A tensor to receive into.

    The transport calls `open`, fills the memory, and calls `commit`.
    """

    def open(self) -> memoryview:
        """Returns host memory for the transport to fill with the row-major bytes."""

    def commit(self, memory: memoryview) -> None:
        """Takes the filled memory from `open`, and copies it into the tensor if necessary."""

    def part(self, first: int, stop: int) -> Target:
        """Returns a target for the elements [first, stop). Parts may be filled concurrently."""


class Decoding(abc.ABC):
    """A target that takes wire bytes. The transport calls `buffers`, and not `open` or `commit`."""

    @abc.abstractmethod
    def buffers(self, encoding: int) -> Iterator[memoryview]:
        """Yields host buffers whose sizes add up to the wire bytes in `encoding`, which may be 0.

        The transport fills each buffer before it asks for the next, and exhausts the iterator. Not
        called for aliases or empty tensors.
        """


class InPlace(Protocol):
    """What a source or a target may have as well, so that the transport can bypass its methods."""

    @property
    def address(self) -> int:
        """Where the row-major bytes lie in host memory while this object lives, or else 0."""

    @staticmethod
    def note_filled(targets: Sequence[Any]) -> None:
        """Takes the place of `commit`, for targets of this class that were filled by address."""


def addresses_of(tensors: Iterable[object]) -> list[int]:
    """Returns the `InPlace.address` of each source or target, or 0 if it has none."""
    return [getattr(tensor, "address", 0) for tensor in tensors]


class Upload(NamedTuple):
    """A request, and the bundle that goes with it, if any."""

    request: Message
    tensors: Sequence[Source] | None = None
    encoding: int = 0
    meter: Meter | None = None
    # Messages to send before `request`.
    preface: Sequence[Message] = ()
    # The server replies while the upload is in progress. The transport then sends smaller chunks,
    # so that the reply starts sooner.
    overlap: bool = False
    # Set if the tensors get their values over time. It blocks until the one at the given index has
    # them, and returns how many of the first tensors do. An exception ends the call.
    await_tensor: Callable[[int], int] | None = None
    # Returns a message to send after the bundle. It may block, and an exception ends the call.
    afterword: Callable[[], Message] | None = None


# A callback that chooses where incoming tensors go. It gets the response's fields received so far
# and the bundle's specs, and returns a target for each spec, or None to discard that tensor. It is
# called before any byte is written.
Placement = Callable[[Response, tuple[Spec, ...]], Sequence[Target | None]]


class Stream(Protocol):
    """One RPC in progress. Its methods raise `gradwire.Error`, and signals can interrupt them."""

    def send(self, upload: Upload) -> None:
        """Queues `upload`. `receive` reports any failure, and must follow if there are tensors."""

    def end_sending(self) -> None:
        """Tells the server, after any queued uploads, that no more requests will follow."""

    def peek(self, kind: type[Response]) -> Response | None:
        """Returns the next message without its tensors, and leaves it for `receive` to read."""

    def receive(
        self,
        kind: type[Response],
        place: Placement[Response] | None,
        meter: Meter | None = None,
        checksums: dict[int, int] | None = None,
    ) -> Response | None:
        """Returns the next response, or None if the call has ended successfully.

        If the response starts a bundle, this reads the whole bundle into the targets that `place`
        chooses, and merges the other fields of its messages into one response. The `chunk` field of
        that response has only `last` set.

        The transport may put in `checksums` those of the targets that it has filled by address,
        each under the address of its whole tensor. The checksums of a tensor's parts add up, modulo
        2 ** 64, to what `Transport.checksums` gives for the whole.
        """

    def close(self) -> None:
        """Cancels the call, unless it has ended."""


class Transport(Protocol):
    """Starts RPCs on one server.

    `method` names the service and the method, as in "Weights/Push". Once the transport is closed,
    its calls fail with UnavailableError.
    """

    name: Literal["native", "grpcio"]

    def probe(self, timeout: float) -> None:
        """Waits for a connection, and makes one small call. Raises TimedOutError or its failure."""

    def set_token(self, token: str) -> None:
        """Sets the bearer token of later calls."""

    def close(self) -> None:
        """Cancels every call, and disconnects."""

    def checksums(self, sources: Sequence[Source]) -> list[int]:
        """Returns a checksum of each source's bytes. Each transport has a kind of its own."""

    def call(self, method: str, upload: Upload, headers: Headers = ()) -> Stream:
        """Starts a call that sends `upload` and nothing more."""

    def open(self, method: str, headers: Headers = ()) -> Stream:
        """Starts a call that stays open, so that the caller can `send` any number of uploads."""
