"""What the registry refuses. The client raises the same errors again on its side of the wire."""

from shrinkship_bridge.errors import ShrinkshipError, TrustError


class NotFoundError(ShrinkshipError):
    """There is no such model, release, teacher or file."""


class ConflictError(ShrinkshipError):
    """Someone else changed it first. Look again, and repeat the request if it still makes sense."""


class StaleError(ConflictError):
    """The request named a revision, and what it is about has changed since."""


class AccessError(ShrinkshipError):
    """The token or app key is wrong."""


class RoleError(AccessError):
    """The token is right, but its role does not allow this."""


class ServerError(ShrinkshipError):
    """The server cannot start, cannot be reached, or failed."""


class BusyError(ServerError):
    """The server cannot do this just now. Its answer says when to try again."""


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
    return next((STATUSES[kind] for kind in type(error).__mro__ if kind in STATUSES), 400)
