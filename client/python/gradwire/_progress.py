from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gradwire._transport import Meter

# True: a bar on standard error. Or a function of the bytes moved so far and in all.
Progress = bool | Meter


@contextlib.contextmanager
def meter_for(progress: Progress, label: str) -> Iterator[Meter | None]:
    if callable(progress) or not progress:
        yield progress if callable(progress) else None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=label, unit="B", unit_scale=True) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show


@contextlib.contextmanager
def meters_for(progress: Progress, name: str) -> Iterator[tuple[Meter | None, Meter | None]]:
    """For an exchange: the way up, and the way down."""
    with meter_for(progress, f"{name} up") as up, meter_for(progress, f"{name} down") as down:
        yield up, down
