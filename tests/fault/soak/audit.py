"""The checks that need every worker's reports. A report names the method that takes it."""

import operator
from collections import Counter, defaultdict

import ledger
from promises import ONCE, WHOLE, require
from queue_audit import GroupAudit, QueueAudit

# How long the server keeps the result of an all-reduce, in seconds.
_RESULTS_KEPT = 60


class Audit:
    def __init__(self):
        self.counts = Counter()
        # The serial number of the last turn that each worker has begun, and has ended.
        self.begun, self.finished = Counter(), Counter()
        self.items = QueueAudit("items", self.counts)
        self.groups = GroupAudit("grouped items", self.counts)
        self.server_exits = []
        self._digests = {}
        self._outcomes = defaultdict(list)

    def report(self, method, *arguments):
        operator.attrgetter(method)(self)(*arguments)

    def broken(self, promise, evidence):
        require(False, promise, evidence)

    def began(self, worker, serial):
        self.begun[worker] = serial

    def ended(self, worker, serial):
        self.finished[worker] = serial

    def counted(self, kind):
        self.counts[kind] += 1

    def read(self, model, version, digest, how):
        self.counts[how] += 1
        require(
            self._digests.setdefault((model, version), digest) == digest,
            WHOLE,
            f"two workers hold different weights as version {version.number} of {model!r}",
        )

    def contributed(self, model, column, outcome, epoch):
        self.counts[f"{model} steps {outcome}"] += 1
        self._outcomes[model].append((column, outcome, epoch))

    def counted_unawares(self, model, column, started, ended):
        """A worker that steps for itself was told `stale`, and then found its gradient counted."""
        self.counts[f"{model} steps whose result was gone"] += 1
        require(
            any(started < at < ended for at in self.server_exits)
            or ended - started > _RESULTS_KEPT,
            ONCE,
            f"contribution {column} to {model!r} was stale and counts, with no restart in between",
        )

    def check_final_weights(self, pulled):
        model = pulled.model
        marks, terms = ledger.marks_of(model.name, pulled.tensors), ledger.LEDGERS[model.name]
        self.read(model.name, model.version, ledger.check(model, marks), "pulls")
        for column, outcome, epoch in self._outcomes[model.name]:
            # A crash may undo a step, but nothing may count one that was refused.
            is_kept = epoch == model.version.epoch and not terms.is_copy
            if is_kept or outcome not in ("applied", "partial"):
                ledger.check_outcome(model.name, marks, column, outcome)
        if terms.overlap:
            in_part = int(((marks > 0) & (marks < (1 << terms.rows) - 1)).sum())
            self.counts[f"{model.name} contributions that count in part"] = in_part
