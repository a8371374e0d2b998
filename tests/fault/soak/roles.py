"""Who takes part. This does not import PyTorch, which only the workers' processes need."""

from dataclasses import dataclass

from ledger import LEDGERS, TRAINERS
from workers import deltas, groups, items, reductions, weights

# A smaller bundle never goes through shared memory.
_SMALLEST_SHARED = 512 << 10
# About how many bytes a turn sends each way on its connection, apart from tensors.
_MESSAGES = 400


@dataclass(frozen=True)
class Role:
    subject: str
    # The job, as MODULE.FUNCTION in `workers`.
    job: str
    count: int
    # About how many bytes of tensors a turn moves, up and down.
    tensor_bytes: tuple[int, int] = (0, 0)
    # False if it reports what a call did in several steps, which Ctrl-C could fall between.
    is_interrupted: bool = True
    # True if the subject's other roles move no tensors while this one is stalled.
    stalls_last: bool = False
    pause: float = 0.03

    @property
    def moves_large_bundles(self):
        return max(self.tensor_bytes) >= _SMALLEST_SHARED

    def traffic(self, direction, shares_memory):
        """The bytes of a turn on the connection: a fault strikes somewhere among them."""
        size = self.tensor_bytes[direction]
        return _MESSAGES + (0 if shares_memory and size >= _SMALLEST_SHARED else size)


def _trainer(name, job, count=TRAINERS):
    return Role(name, job, count, (LEDGERS[name].sent_bytes,) * 2)


ROLES = {
    "plain": _trainer("plain", "steps.plain"),
    "overlap": _trainer("overlap", "steps.overlap"),
    "backward": _trainer("backward", "steps.during_backward", count=2),
    "stepping": _trainer("stepping", "steps.on_workers"),
    "streaming": _trainer("streaming", "syncs.streamer"),
    "retrier": Role("retries", "steps.retrier", 1, is_interrupted=False),
    "reducer": Role("reductions", "reductions.reducer", 3, (reductions.BYTES,) * 2, False),
    "publisher": Role("weights", "weights.publisher", 1, (weights.BYTES, 0), pause=0.15),
    "puller": Role("weights", "weights.puller", 2, (0, weights.BYTES)),
    "patcher": Role("deltas", "deltas.patcher", 1, (deltas.DELTA_BYTES, 0), stalls_last=True),
    "follower": Role("deltas", "deltas.follower", 2, (0, deltas.DELTA_BYTES)),
    "subscriber": Role("deltas", "deltas.subscriber", 2, (0, deltas.DELTA_BYTES), pause=0.05),
    "producer": Role("items", "items.producer", 2, (items.LARGE_BYTES, 0), False, pause=0.02),
    "consumer": Role("items", "items.consumer", 2, (0, items.LARGE_BYTES), False),
    "sampler": Role("groups", "groups.sampler", 2, (groups.BYTES, 0), False),
    "scorer": Role("groups", "groups.scorer", 2, (0, groups.BYTES), False),
    "learner": Role("groups", "groups.learner", 2, (0, groups.BYTES), False),
}
SUBJECTS = list(dict.fromkeys(role.subject for role in ROLES.values()))
