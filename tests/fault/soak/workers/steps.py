"""Workers that wrap an optimizer. The ledger shows what became of each of their gradients."""

import dataclasses
import itertools
import time
from unittest import mock

import ledger
import torch
from promises import KEEPALIVE, ONCE, RETRIED, STEPS_KEPT, require

import gradwire
from gradwire._torch.early.exchange import Exchange

# The others keep the long default timeout, so only their roster can end a wait for the dead.
_OVERLAP = {"overlap": True, "timeout": KEEPALIVE}


def new_rows(assignment):
    rows = ledger.LEDGERS[assignment.role].rows
    return torch.nn.ParameterList(torch.zeros(assignment.columns) for _ in range(rows))


def check_result(report, result, column, marks):
    """Checks and reports a contribution, given the marks of the version that its reply brought."""
    name = result.model.name
    report("read", name, result.version, ledger.check(result.model, marks), "step replies")
    ledger.check_outcome(name, marks, column, result.outcome)
    report("contributed", name, column, str(result.outcome), result.version.epoch)


class _Trainer:
    def __init__(self, client, assignment, report, algorithm, **options):
        self.name, self.rows = assignment.role, new_rows(assignment)
        self._assignment, self._report = assignment, report
        local = algorithm(self.rows.parameters(), lr=1)
        self.optimizer = client.optimizer(
            self.name, self.rows, local, workers=None, sum=True, **options
        )

    def marks(self):
        return ledger.marks_of(self.name, self.rows.state_dict())

    def set_gradients(self, column):
        gradient = torch.zeros(self._assignment.columns)
        gradient[column] = -1
        for row in self.rows:
            row.grad = gradient

    def step(self, serial, compute_gradients=None):
        name, column = self.name, ledger.column_of(self._assignment, serial)
        before, epoch = self.marks(), self.optimizer.version.epoch
        (compute_gradients or self.set_gradients)(column)
        started, steps_itself = time.monotonic(), self.optimizer.step_on == "workers"
        try:
            result = self.optimizer.step()
        except gradwire.TimedOutError as error:
            if not ledger.LEDGERS[name].overlap or error.reason != "ROUND_TIMED_OUT":
                raise
            # A reply that was cut short may have left the weights partly new.
            self._report("contributed", name, column, "timed_out", epoch)
            return
        marks = self.marks()
        if steps_itself and result.outcome == "stale" and marks[column]:
            # The audit knows whether the server could still tell that it had counted.
            self._report("counted_unawares", name, column, started, time.monotonic())
            result = dataclasses.replace(result, outcome=gradwire.Outcome.APPLIED)
        check_result(self._report, result, column, marks)
        # A crash takes a model back to its checkpoint, unless the workers step.
        if result.version.epoch == epoch or steps_itself:
            lost = (before & ~marks).nonzero()[0]
            require(not len(lost), STEPS_KEPT, f"{name!r} lost contributions {lost[:5]}")


def plain(client, assignment, report, _generator, **options):
    # Without the staleness, a repeat would be refused for its age, and request ids go untested.
    return _Trainer(client, assignment, report, torch.optim.SGD, max_staleness=5, **options).step


def overlap(*arguments):
    return plain(*arguments, **_OVERLAP)


def during_backward(client, assignment, report, generator):
    """Its gradients leave during `backward`, and some are withdrawn. Adagrad shows any trace."""
    trainer = _Trainer(client, assignment, report, torch.optim.Adagrad, **_OVERLAP)
    confirm = Exchange.confirm

    def confirm_and_report(exchange, confirmation):
        responses = confirm(exchange, confirmation)
        report("counted", "steps sent during backward")
        return responses

    mock.patch.object(Exchange, "confirm", confirm_and_report).start()

    def backward(column):
        early = trainer.optimizer._trainee.early
        # Amid so many faults, the pause between two tries would soon be hundreds of steps.
        early._next_try = 0
        changes_its_mind = generator.random() < 0.1
        trainer.optimizer.zero_grad()
        sum(-row[ledger.UNUSED if changes_its_mind else column] for row in trainer.rows).backward()
        if changes_its_mind:
            trainer.set_gradients(column)
            if early._exchange:
                report("counted", "gradients changed after they had left")

    return lambda serial: trainer.step(serial, backward)


def on_workers(client, assignment, report, _generator):
    """Each has its own Adagrad, whose state must have counted just what the weights have."""
    trainer = _Trainer(client, assignment, report, torch.optim.Adagrad, step_on="workers")
    if trainer.optimizer.steps:
        report("counted", "optimizer states loaded by a new worker")

    def step(serial):
        trainer.step(serial)
        steps = trainer.optimizer.steps
        for row in trainer.rows:
            state = trainer.optimizer.state[row]
            require(
                torch.equal(state["sum"], row) and state["step"] == steps,
                ONCE,
                f"at step {steps} its weights count {row.sum():g} gradients, and its optimizer "
                f"{state['sum'].sum():g} in {state['step']:g} steps",
            )

    return step


def retrier(client, _assignment, report, _generator):
    """Its weight is its number of steps, while floods of others' steps leave that alone."""
    model = torch.nn.ParameterDict({"own": torch.zeros(1)})
    model["own"].grad = -torch.ones(1)
    optimizer = client.optimizer(RETRIED, model, torch.optim.SGD(model.parameters(), 1), workers=1)

    def step(_serial):
        before, epoch = model["own"].item(), optimizer.version.epoch
        optimizer.step()
        gained = model["own"].item() - before
        # The step that this worker's predecessor died in may land late.
        if optimizer.version.epoch == epoch and next(turns) > 2:
            require(gained <= 1, ONCE, f"one step of {RETRIED!r} added {gained}")
        report("counted", "steps of the retrier")

    turns = itertools.count()
    return step
