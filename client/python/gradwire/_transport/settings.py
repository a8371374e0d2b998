"""The settings of a connection to one server, which `Connection` and the transports share."""

import dataclasses
from pathlib import Path

from gradwire._transport.tls import Tls


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `gradwire.connect` that apply to one server, already validated."""

    address: str
    worker: str
    retry_timeout: float
    keepalive: float
    stream_window: int
    shared_memory: bool
    tls: Tls | None
    token: str = dataclasses.field(repr=False)
    token_file: Path | None
