"""The client of the Gradwire parameter server. Start with `gradwire.connect`."""

from gradwire.client import Client, connect
from gradwire.errors import (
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
from gradwire.results import (
    ModelInfo,
    Outcome,
    PushResult,
    Reduced,
    RoundRecord,
    ServerStatus,
    Snapshot,
    StepResult,
    Version,
)

__version__ = "0.1.0"

__all__ = [
    "Client",
    "ClosedError",
    "ConflictError",
    "Error",
    "ForkError",
    "InvalidArgumentError",
    "LimitError",
    "Membership",
    "ModelInfo",
    "NotFoundError",
    "Outcome",
    "PushResult",
    "Reduced",
    "RoundRecord",
    "ServerStatus",
    "Snapshot",
    "StepResult",
    "TimedOutError",
    "UnavailableError",
    "UnsupportedError",
    "Version",
    "connect",
]
