"""Divides a model's parameters into fragments, by the rule in docs/slow-links.md."""

from __future__ import annotations

import heapq
from collections.abc import Mapping


def divide(sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """Returns the names in each fragment. `sizes` has each parameter's number of elements.

    Equal tensors are dealt out in turn, so the layers of a deep model are strided as in the paper.
    """
    fragments: list[list[str]] = [[] for _ in range(count)]
    totals = [(0, number) for number in range(count)]
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        total, number = totals[0]
        fragments[number].append(name)
        heapq.heapreplace(totals, (total + sizes[name], number))
    return fragments
