"""Whole pushes, in which every value is the push's stamp, and whole pulls of every model."""

import ledger
import numpy as np
from promises import WHOLE, require

MODEL = "published"
_SHAPE = (5, 120_000)
BYTES = 4 * _SHAPE[0] * _SHAPE[1]


def publish(client, stamp):
    tensors = np.full(_SHAPE, stamp, np.float32)
    parts = {str(row): values for row, values in enumerate(tensors)}
    return client.push(MODEL, parts, metadata={"stamp": str(stamp)})


def ledgers_on(client):
    """For a reader that has just started. The first ones may miss a ledger that is yet to come."""
    return [model.name for model in client.list_models() if model.name in ledger.LEDGERS]


def publisher(client, _assignment, report, _generator):
    def push(serial):
        report("read", MODEL, publish(client, serial).version, serial, "pushes")

    return push


def puller(client, _assignment, report, generator):
    names = [MODEL, MODEL, *ledgers_on(client)]

    def pull(_serial):
        name = generator.choice(names)
        pulled = client.pull(name, framework="numpy")
        if name == MODEL:
            digest = int(pulled.metadata["stamp"])
            values = np.stack(list(pulled.tensors.values()))
            if values.shape != _SHAPE or (values != digest).any():
                require(False, WHOLE, f"push {digest} came with values of {np.unique(values)}")
        else:
            digest = ledger.check(pulled.model, ledger.marks_of(name, pulled.tensors))
        report("read", name, pulled.version, digest, "pulls")

    return pull
