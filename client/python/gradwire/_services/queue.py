"""The public `Queue` class, a handle to a queue on the server."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Iterable, Mapping

from gradwire._services.loan import Item, Loan
from gradwire._services.table import Table
from gradwire._tensors.convert import Framework, Tensors, choose_framework, new_slot, slots_of
from gradwire._tensors.placement import NewTensors
from gradwire._transport import messages
from gradwire._transport.connection import expect
from gradwire._transport.interface import Stream, Upload
from gradwire._transport.progress import Progress
from gradwire.results import Version
from gradwire.v1 import data_pb2

# The name of one field, or of several.
Names = str | Iterable[str]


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
