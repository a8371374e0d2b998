"""Models whose weights say exactly which contributions were counted, and how often.

Every contribution owns one column, and its gradient is -1 there in each row. Rounds sum, and SGD
has a rate of 1, so a cell is the number of times that its contribution counted in that row. Adagrad
with that rate also takes a cell to 1 in one step, and to more in two. Its state is a second ledger:
if that has counted a gradient which the weights have not, the next try leaves a cell below 1.
"""

import zlib
from dataclasses import dataclass

import numpy as np
from promises import ONCE, REAL_WORK, WHOLE, require

COLUMNS = 65536
TRAINERS = 3
# No contribution owns this column. Gradients that must never count use it.
UNUSED = 0


@dataclass(frozen=True)
class Ledger:
    # Each row is a tensor.
    rows: int
    # With overlap, a lost worker counts in the first rows only.
    overlap: bool = False
    # A contribution counts in the rows of one fragment.
    fragments: int = 1
    # If the workers step, the server has only a copy, which may lack their last steps.
    is_copy: bool = False

    @property
    def sent_bytes(self):
        return 4 * COLUMNS * self.rows // self.fragments

    def rows_of(self, fragment):
        return range(fragment, self.rows, self.fragments)

    def marks_for(self, outcome):
        """The marks that a contribution with this outcome may have."""
        if outcome == "applied":
            return [sum(1 << row for row in self.rows_of(each)) for each in range(self.fragments)]
        if outcome == "partial":
            return [(1 << rows) - 1 for rows in range(self.rows if self.overlap else 0)]
        return [0]


LEDGERS = {
    # Ten rows fill several chunks, so that a fault can fall between two. Five do with overlap.
    "plain": Ledger(10),
    "overlap": Ledger(10, overlap=True),
    "backward": Ledger(5, overlap=True),
    "stepping": Ledger(2, is_copy=True),
    "streaming": Ledger(4, fragments=3),
}


def column_of(assignment, serial):
    column = serial * TRAINERS + assignment.index
    require(column < assignment.columns, REAL_WORK, f"the ledger is full at turn {serial}")
    return column


def marks_of(name, tensors):
    """Returns each column's *mark*, which has a bit for each row in which it counts."""
    marks = 0
    for row in range(LEDGERS[name].rows):
        cells = np.asarray(tensors[str(row)])
        counted = cells == 1
        if (odd := ~counted & (cells != 0)).any():
            column = odd.argmax()
            require(False, ONCE, f"contribution {column} counts {cells[column]} times in {name!r}")
        marks |= counted * np.uint16(1 << row)
    return marks


def check(model, marks):
    """Checks one version by itself, and returns a digest to compare with other readers'."""
    ledger = LEDGERS[model.name]
    is_allowed = np.zeros(1 << ledger.rows, bool)
    is_allowed[[0, *ledger.marks_for("applied"), *ledger.marks_for("partial")]] = True
    for mark in np.flatnonzero((np.bincount(marks, minlength=len(is_allowed)) > 0) & ~is_allowed):
        where = f"version {model.version.number} of {model.name!r}"
        column = (marks == mark).argmax()
        require(False, WHOLE, f"{where} has contribution {column} in rows {mark:b} only, in binary")
    require(not marks[UNUSED], ONCE, f"a withdrawn gradient counts in {model.name!r}")
    return zlib.crc32(marks)


def check_outcome(name, marks, column, outcome):
    require(
        marks[column] in LEDGERS[name].marks_for(outcome),
        ONCE,
        f"contribution {column} to {name!r} was {outcome}, "
        f"and counts in rows {marks[column]:b}, in binary",
    )
