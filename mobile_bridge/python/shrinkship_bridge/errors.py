"""The errors that Shrinkship raises on purpose. Each message names the cause."""

from collections.abc import Iterable

from shrinkship_bridge.redaction import redacted, secret_in


class ShrinkshipError(Exception):
    """The base of every error that Shrinkship raises. Any key, token or password is removed from the message."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(each) if isinstance(each, str) else each for each in args))


class FormatError(ShrinkshipError):
    """A file or message is damaged, or comes from a newer version of Shrinkship."""


class NewerFormatError(FormatError):
    """A file or message is from a newer Shrinkship. It is not damaged, so nothing may overwrite it."""


class PatchError(FormatError):
    """A patch is damaged, or was made for another base."""


class TrustError(ShrinkshipError):
    """A signature or hash does not match, or a manifest is not the one that was asked for."""


class InputError(ShrinkshipError, ValueError):
    """An argument does not fit: an array outside the contract, say."""


class EngineError(ShrinkshipError):
    """The runtime is missing, or refused to load or run a file."""


class NetworkError(ShrinkshipError):
    """The server could not be reached, or did not give what was asked.

    Args:
        message: The cause.
        status: The HTTP status, or None if the server did not answer.
        retry_after_s: The pause that the server asked for.
    """

    def __init__(self, message: str, status: int | None = None, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s

    @property
    def ends_update(self) -> bool:
        """Whether asking for something else, or sending reports, is of no use now."""
        return self.status is None or self.retry_after_s > 0


class Deferred(ShrinkshipError):
    """The app declined a download or cancelled the update. `update()` turns this into its result."""


class StorageError(ShrinkshipError):
    """The disk or the cache's quota has no room, or the cache cannot be written."""


class NotReadyError(ShrinkshipError):
    """No model is loaded. `Model.reason` says why."""


def refuse_secrets(known_tokens: Iterable[str] = (), /, **arguments: object) -> None:
    """Raise InputError if an argument holds a key or token, before it can end up in an OSError or a file's name."""
    for name, value in arguments.items():
        if kind := secret_in(value, known_tokens):
            raise InputError(f"`{name}` holds {kind}, which does not belong there and is not shown")
