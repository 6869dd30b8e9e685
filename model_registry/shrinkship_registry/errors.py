"""The errors of the registry and the server. The client raises them again from the HTTP status of an answer."""

from shrinkship_bridge.errors import ShrinkshipError, TrustError


class NotFoundError(ShrinkshipError):
    """There is no such model, release, teacher, token or file. HTTP 404."""


class ConflictError(ShrinkshipError):
    """The request clashes with someone else's change or with the guard's. HTTP 409.

    Read the current state, and repeat the request if it still makes sense.
    """


class StaleError(ConflictError):
    """The request named a revision of a rollout, and what it would change has changed since.

    The client raises it as a plain `ConflictError`, since the two share a status.
    """


class AccessError(ShrinkshipError):
    """The token is wrong, revoked, suspended or missing, or a device's app key is wrong. HTTP 401."""


class RoleError(AccessError):
    """The token is valid, but its role does not allow the request. HTTP 403."""


class ServerError(ShrinkshipError):
    """The server cannot start, cannot be reached, or failed while it answered."""


class BusyError(ServerError):
    """The server is overloaded or stopping, or its storage is unavailable. HTTP 503: try again shortly."""


# The HTTP status that carries each error. Any other ShrinkshipError travels as 400.
STATUSES: dict[type[ShrinkshipError], int] = {
    AccessError: 401,
    RoleError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    TrustError: 422,
    BusyError: 503,
}


def status_of(error: Exception) -> int:
    """The HTTP status for an error: that of its nearest class in `STATUSES`, or else 400."""
    return next((STATUSES[kind] for kind in type(error).__mro__ if kind in STATUSES), 400)
