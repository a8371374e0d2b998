"""Makes every shard leave out a contribution that has a NaN or an infinity in any part.

A shard sees only its own part, and would count the values beside another part's NaN, which are
often the worst ones. So such a contribution is sent as NaNs throughout. Each shard then treats it
as one server would.
"""

from __future__ import annotations

import collections
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradwire._tensors.convert import slots_of
from gradwire._tensors.rows import Rows
from gradwire._transport import dtypes


def find(sources: Sequence[Any]) -> str:
    """Returns the name of a tensor that is not finite, or "". Buffers do not count."""
    sums = collections.defaultdict(list)
    for source in filter(_is_checked, sources):
        values = _value_of(source).values() if isinstance(source, Rows) else _value_of(source)
        if isinstance(values, np.ndarray):
            if not np.isfinite(values).all():
                return str(source.spec.name)
        else:
            sums[values.device].append((source, values, values.detach().sum().isfinite()))
    # Sums are fast, and are read with one wait for each device. They may overflow, however.
    for entries in sums.values():
        are_finite = sys.modules["torch"].stack([flag for *_, flag in entries]).tolist()
        for (source, values, _), is_finite in zip(entries, are_finite, strict=True):
            if not (is_finite or values.isfinite().all()):
                return str(source.spec.name)
    return ""


def spread(sources: Sequence[Any]) -> list[Any]:
    """Returns `sources` with NaNs in place of all the values that `find` checks."""
    return [_as_nans(source) if _is_checked(source) else source for source in sources]


def reason(name: str) -> str:
    """Replaces a shard's reason, which names the first tensor that it got."""
    return f'tensor "{name}" holds a NaN or an infinity'


def _is_checked(source: Any) -> bool:
    spec = source.spec
    is_number = dtypes.is_float_or_complex(spec) and dtypes.is_reducible(spec)
    return is_number and not (spec.is_buffer or spec.alias_of)


def _value_of(source: Any) -> Any:
    """A drift is computed only as it is sent, so its parameter stands for it."""
    return source.current if hasattr(source, "current") else source.value


def _as_nans(source: Any) -> Any:
    name, value = source.spec.name, _value_of(source)
    if isinstance(source, Rows):
        kind: Any = type(source)
        return kind(name, value * math.nan)
    if isinstance(value, np.ndarray):
        return slots_of({name: np.full_like(value, math.nan)})[0]
    return slots_of({name: value.new_full((), math.nan).expand(value.shape)})[0]
