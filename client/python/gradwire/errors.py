"""Every error is a `gradwire.Error`. Branch on its class or its `reason`, never on its text."""


class Error(Exception):
    """`reason` is the protocol's stable code, such as "MODEL_NOT_FOUND", if the error has one."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason


class InvalidArgumentError(Error, ValueError):
    """A name, tensor or setting is wrong. Nothing was changed."""


class NotFoundError(Error, LookupError):
    """What the call names is not on the server."""


class ConflictError(Error):
    """The server's state rules the call out: other settings, another model, a name in use."""


class TimedOutError(Error, TimeoutError):
    """Too few workers came, a transfer stalled, or a lease ended."""


class LimitError(Error):
    """The call would pass one of the server's limits, or a queue or the disk is full."""


class UnsupportedError(Error, NotImplementedError):
    """The server lacks what was asked for."""


class UnavailableError(Error, ConnectionError):
    """The server could not be reached in time."""


class AccessError(Error, PermissionError):
    """The token is missing, unknown, or read-only."""


class ClosedError(Error):
    """The client, or the object that was called, has been closed."""


class ForkError(Error):
    """gRPC was in use when this process was forked from its parent."""
