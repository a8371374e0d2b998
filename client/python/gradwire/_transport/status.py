"""Converts the status of a failed call to a `gradwire.Error`, for both transports."""

from gradwire import errors

# The exception class for a failed call, looked up by the server's reason, or else by status code.
_ERRORS: dict[str, type[errors.Error]] = {
    "ROUND_TIMED_OUT": errors.TimedOutError,
    "LEASE_EXPIRED": errors.TimedOutError,
    "READER_TOO_SLOW": errors.LimitError,
    "INVALID_ARGUMENT": errors.InvalidArgumentError,
    "OUT_OF_RANGE": errors.InvalidArgumentError,
    "NOT_FOUND": errors.NotFoundError,
    "FAILED_PRECONDITION": errors.ConflictError,
    "ALREADY_EXISTS": errors.ConflictError,
    "ABORTED": errors.ConflictError,
    "DEADLINE_EXCEEDED": errors.TimedOutError,
    "RESOURCE_EXHAUSTED": errors.LimitError,
    "UNAUTHENTICATED": errors.AccessError,
    "PERMISSION_DENIED": errors.AccessError,
    "UNIMPLEMENTED": errors.UnsupportedError,
    "UNAVAILABLE": errors.UnavailableError,
    # The server cancels a call when a stuck write keeps it from sending a status.
    "CANCELLED": errors.UnavailableError,
}


def error_for(code: str, reason: str | None, details: str) -> errors.Error:
    """`code` is the name of gRPC's status code, and `reason` is the server's, if it gave one."""
    if not reason and "status: 413" in details:
        return errors.LimitError(
            "a proxy found the call too large (HTTP 413): in nginx, set client_max_body_size 0",
            "LIMIT_EXCEEDED",
        )
    if not reason and code in ("INTERNAL", "UNKNOWN"):
        # A proxy that loses the server resets the call, or ends it with no status.
        return errors.UnavailableError(details)
    kind = _ERRORS.get(reason or "") or _ERRORS.get(code, errors.Error)
    return kind(details, reason or None)
