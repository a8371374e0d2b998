"""Workers that take local steps, and sync one fragment at a time in the background.

Before each sync, a local step leaves the module at the run's weights plus 1 in the turn's column,
so that the drift is a ledger's gradient. The module never holds the run's new weights, but the mix
is exact, so they can be worked out from it.
"""

import ledger
import torch
from promises import OWN_STEPS, STEPS_KEPT, require

from workers.steps import check_result, new_rows

# What the turn's column holds after the local step that is taken while the sync is under way. No
# version has that value, so it shows which rows have kept their local steps.
_MOVED_ON = 3


def streamer(client, assignment, report, generator):
    name, rows = assignment.role, new_rows(assignment)
    terms = ledger.LEDGERS[name]
    inner = torch.optim.SGD(rows.parameters(), lr=1)
    outer = client.local_steps(
        name,
        rows,
        torch.optim.SGD(rows.parameters(), lr=1),
        workers=None,
        sum=True,
        fragments=terms.fragments,
        delay=2,
    )
    # The run's weights at `outer.version`. A turn takes them out, and Ctrl-C thus loses them.
    known = []

    def copy_of_module():
        return torch.stack(list(rows)).detach()

    def marks_of(cells):
        return ledger.marks_of(name, {str(row): each for row, each in enumerate(cells)})

    def step_to(cells, column, value):
        cells[:, column] = value
        for row, target in zip(rows, cells, strict=True):
            row.grad = row.detach() - target
        inner.step()

    def pull():
        outer.pull()
        return copy_of_module()

    def sync(serial):
        column = ledger.column_of(assignment, serial)
        own = known.pop() if known and generator.random() < 0.95 else pull()
        known.clear()
        before, epoch = marks_of(own), outer.version.epoch
        fragment = list(terms.rows_of(outer.steps % terms.fragments))
        step_to(own, column, 1)
        outer.sync()
        step_to(own, column, _MOVED_ON)
        require(torch.equal(copy_of_module(), own), OWN_STEPS, "a sync was mixed in too soon")
        inner.zero_grad()
        inner.step()

        result, run = outer.last_result, copy_of_module()
        is_local = run[:, column] == _MOVED_ON
        if result.applied:
            for row in fragment:
                run[row].mul_(2).sub_(own[row])
            kept = is_local.nonzero().flatten().tolist()
            require(
                sorted(kept + fragment) == list(range(terms.rows)),
                OWN_STEPS,
                f"rows {kept} have their local steps after a sync of rows {fragment}",
            )
        run[is_local, column] = 0
        marks = marks_of(run)
        check_result(report, result, column, marks)
        if result.version.epoch == epoch:
            lost = (before & ~marks).nonzero()[0]
            require(not len(lost), STEPS_KEPT, f"{name!r} lost contributions {lost[:5]}")
        known.append(run)

    return sync
