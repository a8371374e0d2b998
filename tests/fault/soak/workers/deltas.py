"""Delta pushes, and readers that take deltas. Every bit of a version follows from its stamp.

The readers also write to their own weights now and then, which the next version must undo.
"""

import ledger
import numpy as np
from promises import EXACT, KEPT_PUSH, require

from workers.weights import ledgers_on

MODEL = "patched"
# Each tensor's type and size, and its period: each element changes once in so many stamps.
_TENSORS = {
    "slow": (np.float32, 140_000, 200),
    "half": (np.float16, 20_000, 20),
    "frozen": (np.float32, 2_000, 1 << 30),
    "dense": (np.int64, 100, 1),
}
_WHOLE_BYTES = sum(np.dtype(dtype).itemsize * size for dtype, size, _ in _TENSORS.values())
# About the size of one push's deltas.
DELTA_BYTES = 6000


def _bits(values):
    return values.view(f"u{values.itemsize}")


def _plan(dtype, size, period):
    """Returns random bits, NaNs among them, and for each element its stride and its phase."""
    generator, width = np.random.default_rng(size), np.dtype(dtype).itemsize
    first, stride = np.frombuffer(generator.bytes(2 * size * width), f"u{width}").reshape(2, -1)
    return first, stride | 1, generator.integers(period, size=size, dtype=np.uint32)


_PLANS = {name: _plan(*terms) for name, terms in _TENSORS.items()}


def tensors_at(stamp):
    tensors = {}
    for name, (dtype, _, period) in _TENSORS.items():
        first, stride, phase = _PLANS[name]
        changes = ((phase + stamp) // period).astype(first.dtype)
        tensors[name] = (first + stride * changes).view(dtype)
    return tensors


class _Moved:
    """A `progress` function that adds up the sizes of a call's transfers."""

    bytes = 0

    def __call__(self, done, total):
        self.bytes += total if done == total else 0


def publish(client, stamp, **options):
    return client.push(MODEL, tensors_at(stamp), metadata={"stamp": str(stamp)}, **options)


def patcher(client, _assignment, report, _generator):
    def push(serial):
        pushed = publish(client, serial, delta=True, progress=(moved := _Moved()))
        how = "delta pushes" if moved.bytes < _WHOLE_BYTES / 2 else "delta pushes that went whole"
        report("read", MODEL, pushed.version, serial, how)

    return push


class _Held:
    """A reader's copy of one model."""

    def __init__(self, pulled, report):
        self.model, self.tensors, self._report = pulled.model, pulled.tensors, report
        # The version that was held at the last local write, until another one has been checked.
        self._written_at = None

    def write_sometimes(self, generator):
        if generator.random() < 0.2:
            self._written_at = self.model.version
            bits = _bits(generator.choice(list(self.tensors.values())))
            bits[generator.randrange(bits.size)] ^= 1 << generator.randrange(8 * bits.itemsize)

    def check(self, model, how):
        before, self.model = self.model.version, model
        if model.version == self._written_at:
            return
        if model.name == MODEL:
            digest, number = int(model.metadata["stamp"]), model.version.number
            require(number >= before.number, KEPT_PUSH, f"{number} followed {before.number}")
            for name, expected in tensors_at(digest).items():
                wrong = np.flatnonzero(_bits(self.tensors[name]) != _bits(expected))
                require(not len(wrong), EXACT, f"{name!r} of push {digest} is wrong at {wrong[:5]}")
        else:
            # A ledger's check takes -0 for 0.
            signs = any(np.signbit(each).any() for each in self.tensors.values())
            require(not signs, EXACT, f"{model.name!r} has a sign bit")
            digest = ledger.check(model, ledger.marks_of(model.name, self.tensors))
        self._report("read", model.name, model.version, digest, how)
        if self._written_at:
            self._written_at = None
            self._report("counted", "local writes undone")


def follower(client, _assignment, report, generator):
    """It also follows a ledger, whose deltas come from steps, and which goes back in a crash."""
    ledgers = ledgers_on(client)
    names = [MODEL, *generator.sample(ledgers, min(len(ledgers), 1))]
    copies = [_Held(client.pull(name, framework="numpy"), report) for name in names]

    def pull(_serial):
        held, moved = generator.choice(copies), _Moved()
        held.write_sometimes(generator)
        name, version = held.model.name, held.model.version
        if pulled := client.pull(name, into=held.tensors, have=version, progress=moved):
            is_delta = moved.bytes < pulled.model.size_bytes / 2
            held.check(pulled.model, "delta pulls" if is_delta else "delta pulls that went whole")
        else:
            held.check(held.model, "delta pulls of nothing new")

    return pull


def subscriber(client, _assignment, report, generator):
    held = _Held(client.pull(MODEL, framework="numpy"), report)
    subscription = client.subscribe(MODEL, held.tensors, have=held.model.version)

    def update(_serial):
        # An interrupted update may have written a version, or a part of one.
        subscription.update()
        held.check(subscription.model, "updates")
        held.write_sometimes(generator)
        # A subscription that has stopped fetching makes this turn hang.
        newest = next(client.watch(MODEL)).version.number
        while subscription.version.number < newest:
            fetched = subscription._fetcher.newest(1)
            subscription.update()
            is_delta = fetched and not fetched.pending.is_whole
            held.check(subscription.model, "updates from deltas" if is_delta else "updates")

    return update
