"""The manual's pages, and their fenced blocks."""

import re
from typing import NamedTuple

from support.server import ROOT

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for pattern in ("*.md", "docs/*.md", "examples/README.md", "examples/*/README.md")
    for path in sorted(ROOT.glob(pattern))
}
FENCE = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.M)


class Block(NamedTuple):
    page: str
    language: str
    text: str


BLOCKS = [Block(page, *found) for page, text in PAGES.items() for found in FENCE.findall(text)]
DIAGRAMS = [block for block in BLOCKS if block.language == "mermaid"]


def find(page, words):
    found = [block for block in BLOCKS if block.page == page and words in block.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} have {words!r}"
    return found[0]


def prose(page):
    return FENCE.sub("", PAGES[page])
