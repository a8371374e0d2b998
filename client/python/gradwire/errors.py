"""The client's exceptions, which all derive from `gradwire.Error`.

To handle an error, test its class or its `reason`, never its text.
"""


class Error(Exception):
    """The base class of the client's exceptions.

    `reason` is the protocol's stable error code, such as "MODEL_NOT_FOUND", or None if the error
    has no code.
    """

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason


class InvalidArgumentError(Error, ValueError):
    """A name, tensor or setting is wrong. Nothing was changed."""


class NotFoundError(Error, LookupError):
    """The model, version or other object that the call names is not on the server."""


class ConflictError(Error):
    """The call conflicts with the server's state.

    For example, the settings differ from the server's, the model was replaced, or a name is in use.
    """


class TimedOutError(Error, TimeoutError):
    """Too few workers contributed to a round in time, a transfer stalled, or a lease expired."""


class LimitError(Error):
    """The call would exceed one of the server's limits, or a queue or the disk is full."""


class UnsupportedError(Error, NotImplementedError):
    """The server does not support the requested feature."""


class UnavailableError(Error, ConnectionError):
    """The server could not be reached in time."""


class AccessError(Error, PermissionError):
    """The token is missing, unknown or does not allow the call, or the worker has been evicted."""


class ClosedError(Error):
    """The client, or the object that was called, has been closed."""


class ForkError(Error):
    """This process was forked while its parent was using gRPC, so it cannot use gRPC itself."""
