"""The client of the Gradwire parameter server. Start with `gradwire.connect`."""

from gradwire._connect import connect
from gradwire.batches import Batches
from gradwire.client import Client
from gradwire.errors import (
    AccessError,
    ClosedError,
    ConflictError,
    Error,
    ForkError,
    InvalidArgumentError,
    LimitError,
    NotFoundError,
    TimedOutError,
    UnavailableError,
    UnsupportedError,
)
from gradwire.membership import Membership
from gradwire.queue import Item, Loan, Queue
from gradwire.replay import Replay
from gradwire.results import (
    Batch,
    ModelInfo,
    Outcome,
    PushResult,
    Reduced,
    RoundRecord,
    SavedModel,
    ServerStatus,
    Snapshot,
    StepResult,
    TableInfo,
    Version,
)
from gradwire.tls import Tls
from gradwire.writer import Writer

__version__ = "0.1.0"

__all__ = [
    "AccessError",
    "Batch",
    "Batches",
    "Client",
    "ClosedError",
    "ConflictError",
    "Error",
    "ForkError",
    "InvalidArgumentError",
    "Item",
    "LimitError",
    "Loan",
    "Membership",
    "ModelInfo",
    "NotFoundError",
    "Outcome",
    "PushResult",
    "Queue",
    "Reduced",
    "Replay",
    "RoundRecord",
    "SavedModel",
    "ServerStatus",
    "Snapshot",
    "StepResult",
    "TableInfo",
    "TimedOutError",
    "Tls",
    "UnavailableError",
    "UnsupportedError",
    "Version",
    "Writer",
    "connect",
]
