"""Asks a step's reply for only the changed rows of sparse parameters, and writes those rows."""

from __future__ import annotations

from collections.abc import Iterable

from gradwire._tensors.parts import Assembly
from gradwire._tensors.rows import Rows
from gradwire._tensors.slots import Slot
from gradwire._tensors.torch_rows import write_rows


class ChangedRows:
    """Remembers which parameters have had sparse gradients, and which the script has changed."""

    def __init__(self) -> None:
        self._sparse: set[str] = set()
        self._written: set[str] = set()

    def wanted(self, sent: Iterable[object], written: Iterable[str]) -> list[str]:
        """Returns a step's `takes_rows`. A written tensor needs all its rows from the server."""
        if any(issubclass(kind, Rows) for kind in set(map(type, sent))):
            self._sparse.update(each.spec.name for each in sent if isinstance(each, Rows))
        self._written.update(written)
        return sorted(self._sparse - self._written)

    def take(self, reply: Assembly, slots: dict[str, Slot]) -> bool:
        """Completes a reply that has filled the module. Returns whether it had rows."""
        self._written.clear()
        rows = [each for parts in reply.rows().values() for each in parts]
        for each in rows:
            # Tied names may share one tensor, which is written once.
            tensors = {id(slots[name].value): slots[name].value for name in each.names}
            for tensor in tensors.values():
                write_rows(each, tensor)
        return bool(rows)
