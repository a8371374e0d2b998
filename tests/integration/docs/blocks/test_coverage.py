"""Every fenced block of the manual is run by a test, or checked if it is no program."""

import importlib
from pathlib import Path

from integration.docs.manual import BLOCKS, DIAGRAMS, find

RUN_ELSEWHERE = [
    # integration/frameworks runs these three, because importing the frameworks is slow.
    *(("docs/frameworks.md", f"Gradwire{k}(") for k in ("Trainer", "Accelerator", "Strategy")),
    # integration/teams runs this one, which needs several processes.
    ("docs/optimizers.md", "fully_shard"),
    # The test of that example runs this one.
    ("examples/README.md", "a3c.py"),
]


def run_here():
    """Yields the page and the phrase of each block that a test in this folder `runs`."""
    for path in Path(__file__).parent.glob("test_*.py"):
        module = importlib.import_module(f"integration.docs.blocks.{path.stem}")
        tests = [each for name, each in vars(module).items() if name.startswith("test_")]
        for mark in (mark for test in tests for mark in getattr(test, "pytestmark", ())):
            if mark.args[:1] == ("blocks",):
                ((page, phrases),) = mark.args[1]
                yield from ((page, words) for words in phrases)


def test_every_block_is_run():
    known = [find(page, words) for page, words in [*run_here(), *RUN_ELSEWHERE]] + DIAGRAMS
    assert [block for block in BLOCKS if known.count(block) != 1] == []
