"""Describes a call that all the ranks of a team make together. `Shards.together` runs it.

A *team* is several processes that act as one worker, such as the ranks of an FSDP2 model.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

from gradwire._tensors.error_feedback import Residuals
from gradwire._tensors.placement import Destination, owner_of
from gradwire._transport.interface import Spec
from gradwire._transport.interrupts import UninterruptedWrite
from gradwire._transport.progress import Progress


class Errand:
    """Holds the server's request for a refresh until a team's ranks can answer it together.

    The request arrives on a background thread, but only the script's thread may talk to the other
    ranks. That thread therefore calls `take` and `run` while it waits for one of its own calls.
    """

    def __init__(self, is_due: Callable[[int], bool], run: Callable[[int], None]) -> None:
        self._is_due, self.run, self._number = is_due, run, 0
        self.wakes = threading.Event()

    def ask(self, number: int) -> None:
        """Notes that the server wants version `number`. Any thread may call it."""
        self._number = number
        self.wakes.set()

    def take(self) -> int:
        """Returns the number that was asked for, once, if it is due. Otherwise returns 0."""
        number = self._number
        if not (number and self._is_due(number)):
            return 0
        self._number = 0
        return number


@dataclasses.dataclass(frozen=True)
class Transfer:
    """The tensors that a call sends and receives, and how a team moves its shares of them."""

    sent: Sequence[Any] = ()
    into: Destination = dataclasses.field(default_factory=Destination)
    encoding: int = 0
    progress: Progress = False
    write: UninterruptedWrite | None = None
    # The remaining fields matter only to a team. `parts.cut` explains `cut_as`.
    cut_as: Callable[[Spec], str | None] = owner_of
    residuals: Residuals | None = None
    # Returns the number of the version that is received, given the call's result.
    version_of: Callable[[Any], int] | None = None
    # If True, the tensors are sent only once the server has shown that it needs them.
    may_be_refused: bool = False
    retry: bool = True
    errand: Errand | None = None
