"""A set of weak references that one thread can go through while others change it.

Before Python 3.14, `weakref.WeakSet` raises RuntimeError in that case, even in `list(items)`.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakSet(Generic[T]):
    """Holds objects by their identity, in the order in which they were added."""

    def __init__(self) -> None:
        self._by_id: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()

    def add(self, item: T) -> None:
        self._by_id[id(item)] = item

    def discard(self, item: T) -> None:
        self._by_id.pop(id(item), None)

    def __iter__(self) -> Iterator[T]:
        # `valuerefs` copies the references in one step, during which no other thread runs.
        return (item for each in self._by_id.valuerefs() if (item := each()) is not None)
