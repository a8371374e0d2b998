"""The public `Loan` and `Item` classes, which are what `Queue.drain` returns."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

from gradwire._services.table import NUMBERS_PER_MESSAGE
from gradwire._tensors.convert import Tensors, slots_of
from gradwire._tensors.device import packed
from gradwire._transport import messages
from gradwire._transport.connection import Connection, expect
from gradwire._transport.finalizer import finalizer
from gradwire._transport.interface import Stream, Upload, bytes_of
from gradwire.errors import ClosedError, Error
from gradwire.results import Version
from gradwire.v1 import data_pb2

T = TypeVar("T")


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
    # True once the script has looked at the item's contents.
    _is_opened = False

    # Type checkers would take this method to mean that an item has every attribute.
    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            if name in ("tensors", "metadata"):
                object.__setattr__(self, "_is_opened", True)
            return object.__getattribute__(self, name)

    def bytes(self, name: str) -> bytes:
        """Returns the tensor `name` as bytes. A value that was put as bytes arrives as uint8."""
        (slot,) = slots_of({name: self.tensors[name]})
        return bytes_of(slot).tobytes()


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
        # The items at which an iteration has stopped. `zip` and `break` may leave these unused.
        self._stopped_at: set[Item] = set()
        self._end = finalizer(self, stream.close)

    def groups(self) -> Iterator[list[Item]]:
        """Yields the items of each group. An item that is in no group comes alone."""
        return self._in_turn(self._groups())

    def _groups(self) -> Iterator[list[Item]]:
        first = 0
        while first < len(self._delivered):
            stop = first + max(self._delivered[first].group_size, 1)
            yield self._delivered[first:stop]
            first = stop

    def add_fields(
        self, item: Item | int, tensors: Tensors, *, compression: messages.Compression = None
    ) -> None:
        """Adds fields to an item, replacing any of the same names. The drain must have `lacking`.

        The fields take effect when the item, with all of its group, is acknowledged. If the server
        refuses them, the loan ends.
        """
        item_id = item.id if isinstance(item, Item) else item
        self._check_open()
        if not isinstance(item_id, int) or item_id not in self._unsettled:
            raise messages.invalid(
                f"{reprlib.repr(item_id)} is not an item on this loan: give one item, "
                "before you acknowledge or release it"
            )
        encoding = messages.encoding(compression)
        sources = packed(slots_of(tensors, tie_dicts=False), encoding)
        self._unread.discard(item_id)
        self._stopped_at.clear()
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

    def _check_open(self) -> None:
        if self._unsettled and not self._end.alive:
            raise ClosedError("these items were given back: drain them again")

    def _settle(self, field: str, items: Item | int | Iterable[Item | int] | None) -> None:
        """Acknowledges or releases items, as `field` says, and closes the loan if none remain."""
        chosen = [items] if isinstance(items, Item | int) else items
        ids = (
            [*self._unsettled] if chosen is None else [getattr(item, "id", item) for item in chosen]
        )
        self._check_open()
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
        if not any(item._is_opened for item in self._stopped_at):
            self._unread.update(item.id for item in self._stopped_at)
        if failure is None and self._end.alive:
            self.ack(self._unsettled - self._unread)
            self.close()
        with contextlib.suppress(Error):
            self.close()

    # The methods below override list's accessors, to record which items the caller has read.

    def _read(self, found: T) -> T:
        items = _items_in(found)
        self._unread.difference_update(item.id for item in items)
        self._stopped_at.difference_update(items)
        return found

    def _in_turn(self, entries: Iterator[T]) -> Iterator[T]:
        """Yields items or groups, and notes the one at which the caller stops."""
        previous: list[Item] = []
        for entry in entries:
            items = _items_in(entry)
            # A caller that opens nothing may be keeping the items for after the block.
            opens = any(item._is_opened for item in previous)
            fresh = {item for item in items if opens and item.id in self._unread}
            self._read(entry)
            self._stopped_at = fresh
            yield entry
            self._stopped_at, previous = set(), items

    def __iter__(self) -> Iterator[Item]:
        return self._in_turn(super().__iter__())

    def __reversed__(self) -> Iterator[Item]:
        return self._in_turn(super().__reversed__())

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


def _items_in(found: object) -> list[Item]:
    entries = found if isinstance(found, list) else [found]
    return [entry for entry in entries if isinstance(entry, Item)]
