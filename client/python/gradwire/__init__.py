"""The Python client of the Gradwire parameter server. Start with `gradwire.connect`.

The names that this module exports, and the gRPC stubs in `gradwire.v1`, are the stable API. All
other modules are internal and may change.
"""

from typing import TYPE_CHECKING

from gradwire._connect import connect
from gradwire._serve import Server, serve
from gradwire._services.batches import Batches
from gradwire._services.collate import collate
from gradwire._services.loan import Item, Loan
from gradwire._services.membership import Membership
from gradwire._services.queue import Queue
from gradwire._services.replay import Replay
from gradwire._services.replay_writer import ReplayWriter
from gradwire._services.subscription import Subscription
from gradwire._services.tensor_stream import TensorStream
from gradwire._transport.tls import Tls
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
from gradwire.results import (
    Activity,
    Batch,
    Collated,
    GpuMemory,
    GroupStatus,
    HostMemory,
    KeptCheckpoint,
    ModelInfo,
    ModelReader,
    ModelStatus,
    OpenRound,
    Outcome,
    PushResult,
    QueueSettings,
    Reduced,
    ReplaySettings,
    RolledBack,
    RoundRecord,
    SavedModel,
    ServerStatus,
    Snapshot,
    StepResult,
    TableInfo,
    TableSettings,
    Version,
    WorkerEvent,
    WorkerEventKind,
)

if TYPE_CHECKING:
    from gradwire._torch.local_steps import LocalSteps as LocalSteps
    from gradwire._torch.optimizer import Optimizer as Optimizer
else:

    def __getattr__(name: str) -> type:
        """Imports `Optimizer` and `LocalSteps` on first use, because they import PyTorch."""
        if name == "Optimizer":
            from gradwire._torch.optimizer import Optimizer

            return Optimizer
        if name == "LocalSteps":
            from gradwire._torch.local_steps import LocalSteps

            return LocalSteps
        raise AttributeError(f"module 'gradwire' has no attribute {name!r}")


__version__ = "0.2.0"

__all__ = [
    "AccessError",
    "Activity",
    "Batch",
    "Batches",
    "Client",
    "ClosedError",
    "Collated",
    "ConflictError",
    "Error",
    "ForkError",
    "GpuMemory",
    "GroupStatus",
    "HostMemory",
    "InvalidArgumentError",
    "Item",
    "KeptCheckpoint",
    "LimitError",
    "Loan",
    "Membership",
    "ModelInfo",
    "ModelReader",
    "ModelStatus",
    "NotFoundError",
    "OpenRound",
    "Outcome",
    "PushResult",
    "Queue",
    "QueueSettings",
    "Reduced",
    "Replay",
    "ReplaySettings",
    "ReplayWriter",
    "RolledBack",
    "RoundRecord",
    "SavedModel",
    "Server",
    "ServerStatus",
    "Snapshot",
    "StepResult",
    "Subscription",
    "TableInfo",
    "TableSettings",
    "TensorStream",
    "TimedOutError",
    "Tls",
    "UnavailableError",
    "UnsupportedError",
    "Version",
    "WorkerEvent",
    "WorkerEventKind",
    "collate",
    "connect",
    "serve",
]
