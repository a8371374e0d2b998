"""The public `Queue` class, a handle to a queue on the server, and what its `drain` returns."""

from __future__ import annotations

import contextlib
import numbers
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeVar

from gradwire._services.table import NUMBERS_PER_MESSAGE, Table
from gradwire._tensors.convert import Framework, Tensors, choose_framework, new_slot, slots_of
from gradwire._tensors.device import packed
from gradwire._tensors.placement import NewTensors
from gradwire._transport import messages
from gradwire._transport.connection import Connection, expect
from gradwire._transport.finalizer import finalizer
from gradwire._transport.interface import Stream, Upload
from gradwire._transport.progress import Progress
from gradwire.errors import ClosedError, Error
from gradwire.results import Version
from gradwire.v1 import data_pb2

T = TypeVar("T")
# The name of one field, or of several.
Names = str | Iterable[str]


@dataclass(frozen=True, eq=False, kw_only=True)
class Item:
    """One entry of a queue. Its tensors are also called its fields.

    `produced_by` is the version of the weights that produced it, if any. If the item is in no
    group, `group` is empty and `group_size` is 0.
    """

    id: int
    metadata: dict[str, str]
    produced_by: Version | None
    deliveries: int
    """How many times the item has been delivered, starting at 1, and again after each stage."""
    tensors: dict[str, Any]
    group: str = ""
    group_size: int = 0

    def bytes(self, name: str) -> bytes:
        """Returns the tensor `name` as bytes. A value that was put as bytes arrives as uint8."""
        (slot,) = slots_of({name: self.tensors[name]})
        return b"" if 0 in slot.spec.shape else slot.read().tobytes()


class Loan(list[Item]):
    """The items that `Queue.drain` has lent to this consumer. Not thread-safe.

    A `with` block that ends without an exception acknowledges the items that were read from this
    list. Items that are not acknowledged go back to the front of the queue. A group is removed only
    if all of its items are acknowledged, and otherwise goes back whole.
    """

    def __init__(self, items: list[Item], stream: Stream, connection: Connection) -> None:
        super().__init__(items)
        # This reference keeps the connection, and so the loan, open if the caller drops the client.
        self._connection = connection
        self._stream = stream
        # The caller may reorder the list itself, so this keeps the items as they came.
        self._delivered = items
        self._lent = {item.id for item in items}
        # `_unsettled` has the ids that are neither acknowledged nor released. `_unread` has
        # the ids of the items that the caller has not accessed.
        self._unsettled, self._unread = set(self._lent), set(self._lent)
        self._end = finalizer(self, stream.close)

    def groups(self) -> Iterator[list[Item]]:
        """Yields the items of each group. An item that is in no group comes alone."""
        first = 0
        while first < len(self._delivered):
            stop = first + max(self._delivered[first].group_size, 1)
            yield self._read(self._delivered[first:stop])
            first = stop

    def add_fields(
        self, item: Item | int, tensors: Tensors, *, compression: messages.Compression = None
    ) -> None:
        """Adds fields to an item, replacing any of the same names. The drain must have `lacking`.

        The fields take effect when the item, with all of its group, is acknowledged. If the server
        refuses them, the loan ends.
        """
        item_id = item.id if isinstance(item, Item) else item
        if self._unsettled and not self._end.alive:
            raise ClosedError("these items were given back: drain them again")
        if not isinstance(item_id, int) or item_id not in self._unsettled:
            raise messages.invalid(
                f"{reprlib.repr(item_id)} is not an item on this loan: give one item, "
                "before you acknowledge or release it"
            )
        encoding = messages.encoding(compression)
        sources = packed(slots_of(tensors, tie_dicts=False), encoding)
        self._unread.discard(item_id)
        try:
            self._stream.send(Upload(data_pb2.DrainRequest(add_to=item_id), sources, encoding))
            expect(self._stream.receive(data_pb2.DrainResponse, None))
        except BaseException:
            self._end()
            self._connection.check_open()
            raise

    def ack(self, items: Item | int | Iterable[Item | int] | None = None) -> None:
        """Acknowledges `items`, by default all that remain, which removes them from the queue.

        In a stage, they stay in the queue with their new fields instead. Either is confirmed only
        when `close` returns, or when the last item is acknowledged.
        """
        self._settle("acknowledge", items)

    def release(self, items: Item | int | Iterable[Item | int] | None = None) -> None:
        """Returns `items`, by default all that remain, to the queue.

        This does not count as a failed delivery.
        """
        self._settle("release", items)

    def _settle(self, field: str, items: Item | int | Iterable[Item | int] | None) -> None:
        """Acknowledges or releases items, as `field` says, and closes the loan if none remain."""
        chosen = [items] if isinstance(items, Item | int) else items
        ids = (
            [*self._unsettled] if chosen is None else [getattr(item, "id", item) for item in chosen]
        )
        if self._unsettled and not self._end.alive:
            raise ClosedError("these items were given back: drain them again")
        self._send(field, ids)
        if not self._unsettled:
            self.close()

    def _send(self, field: str, ids: list[Any]) -> None:
        for first in range(0, len(ids), NUMBERS_PER_MESSAGE):
            page = ids[first : first + NUMBERS_PER_MESSAGE]
            self._stream.send(Upload(messages.build(data_pb2.DrainRequest, **{field: page})))
        self._unsettled.difference_update(ids)

    def close(self) -> None:
        """Ends the loan, and returns the unacknowledged items to the queue.

        If this raises, acknowledged items may be delivered again too.
        """
        if self._end.alive:
            try:
                given_back = set(self._unsettled)
                self._send("release", [*self._unsettled & self._unread])
                self._unsettled = given_back
                self._stream.end_sending()
                self._stream.receive(data_pb2.DrainResponse, None)
            except Error:
                self._unsettled = set(self._lent)
                self._connection.check_open()
                raise
            finally:
                self._end()

    def __enter__(self) -> Loan:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None and self._end.alive:
            self.ack(self._unsettled - self._unread)
            self.close()
        with contextlib.suppress(Error):
            self.close()

    # The methods below override list's accessors, to record which items the caller has read.

    def _read(self, found: T) -> T:
        items = found if isinstance(found, list) else [found]
        self._unread.difference_update(getattr(item, "id", None) for item in items)
        return found

    def __iter__(self) -> Iterator[Item]:
        return map(self._read, super().__iter__())

    def __reversed__(self) -> Iterator[Item]:
        return map(self._read, super().__reversed__())

    def __getitem__(self, index: Any) -> Any:
        return self._read(super().__getitem__(index))

    def __add__(self, other: Any) -> Any:
        return [*self, *other]

    def __radd__(self, other: Any) -> Any:
        return [*other, *self] if isinstance(other, list) else NotImplemented

    def pop(self, index: SupportsIndex = -1) -> Item:
        return self._read(super().pop(index))

    def copy(self) -> list[Item]:
        return [*self]


class Queue(Table):
    """A queue that delivers each item from a producer to a consumer at least once.

    `Client.queue` creates it.
    """

    def put(
        self,
        tensors: Tensors,
        *,
        metadata: Mapping[str, str] | None = None,
        produced_by: Version | int | None = None,
        group: str | int | None = None,
        group_size: int | None = None,
        wait: float = 0,
        compression: messages.Compression = None,
        request_id: str | None = None,
        progress: Progress = False,
    ) -> int:
        """Adds one item, and returns its id.

        produced_by: The version of the weights that produced the item.
        group: The name of the item's group, which is complete once it has `group_size` items. Only
            then is it lent, and it is lent, acknowledged and dropped whole.
        wait: Seconds to wait for room in a full queue, before raising LimitError.
        request_id: Makes the put safe to repeat. A put that has the same id as one of this worker's
            recent puts adds nothing.
        """
        return self._put(
            slots_of(tensors, tie_dicts=False),
            compression=compression,
            request_id=request_id,
            progress=progress,
            wait=wait,
            metadata=metadata,
            produced_by=messages.version(produced_by),
            group=str(group) if isinstance(group, numbers.Integral) else group,
            group_size=messages.count("group_size", group_size),
        )

    def has_room(
        self, size_bytes: int = 0, *, group_size: int | None = None, wait: float = 0
    ) -> bool:
        """Returns whether an item of this size fits, waiting up to `wait` seconds for room.

        This reserves nothing, so another producer may take the room first.

        group_size: Ask about a new group of this many such items.
        """
        return self._get(
            size_bytes=size_bytes,
            group_size=messages.count("group_size", group_size),
            wait=messages.duration("wait", wait),
        ).has_room

    def drain(
        self,
        max_items: int | None = None,
        *,
        min_items: int = 1,
        wait: float = 0,
        not_older_than: Version | int | None = None,
        lease: float | None = None,
        set_aside: bool = False,
        having: Names = (),
        lacking: Names = (),
        fields: Names | None = None,
        newest_first: bool = False,
        framework: Framework | None = None,
    ) -> Loan:
        """Borrows the oldest items: all of them, unless `max_items` is set.

        The items stay in the queue until they are acknowledged. See `Loan`. Groups are never split,
        and if the first is larger than `max_items`, it is lent alone.

        min_items: Wait up to `wait` seconds for this many items, and then take whatever is there,
            which may be nothing.
        not_older_than: Drop the items that were produced by weights older than this version.
        lease: Seconds after which unacknowledged items return to the queue, even if this process is
            still alive.
        set_aside: Take only the items that were set aside after five failed deliveries.
        having: Take only items that have all of these fields.
        lacking: Take only items that lack one or more of these fields, in order to add them with
            `Loan.add_fields`. Such a drain is a stage: acknowledging does not remove its items.
        fields: Fetch only these fields, and take only items that have them.
        newest_first: Take the newest items instead. The items of a group keep their order.
        """
        number = getattr(not_older_than, "number", not_older_than)
        if isinstance(number, numbers.Integral) and int(number) < 0:
            not_older_than = None
        header = messages.build(
            data_pb2.DrainHeader,
            table=self.name,
            max_items=messages.count("max_items", max_items),
            min_items=min_items,
            not_older_than=messages.version(not_older_than),
            lease=messages.duration("lease", lease),
            set_aside=set_aside,
            having=names_of("having", having),
            lacking=names_of("lacking", lacking),
            fields=None if fields is None else {"names": names_of("fields", fields)},
            newest_first=newest_first,
        )
        countdown, chosen = messages.Countdown(wait), choose_framework(framework)

        def attempt() -> Loan:
            countdown.set(header.wait)
            stream = self._connection.open("Data/Drain")
            try:
                stream.send(Upload(data_pb2.DrainRequest(header=header)))
                items = list(iter(lambda: _receive(stream, chosen), None))
                return Loan(items, stream, self._connection)
            except BaseException:
                stream.close()
                raise

        return self._connection.retry(attempt)


def names_of(keyword: str, names: Names) -> list[str]:
    """Returns `names` as a list. A string is one name, and not a list of its letters."""
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if all(isinstance(name, str) for name in listed):
        return listed
    raise messages.invalid(f"{keyword} cannot be {reprlib.repr(names)}: give the names of fields")


def _receive(stream: Stream, framework: Framework) -> Item | None:
    """Receives the next item of a drain, or returns None after the last one."""
    destination = NewTensors(lambda spec: new_slot(spec, framework))
    response = expect(stream.receive(data_pb2.DrainResponse, destination.place))
    if response.end:
        return None
    return Item(**messages.fields_of(response.item), tensors=destination.tensors or {})
