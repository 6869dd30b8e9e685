"""The errors that Shrinkship raises on purpose. Each message names the cause."""

from collections.abc import Iterable

from shrinkship_bridge.redaction import redacted, secret_in


class ShrinkshipError(Exception):
    """The root of them all. A key, token or password that a message quotes is taken out of it."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(each) if isinstance(each, str) else each for each in args))


class FormatError(ShrinkshipError):
    """A file or message is damaged, or comes from a newer version of Shrinkship."""


class NewerFormatError(FormatError):
    """It comes from a newer version, so it is not damaged, and nothing may replace it."""


class PatchError(FormatError):
    """A patch is damaged, or was made for another base."""


class TrustError(ShrinkshipError):
    """A signature or hash does not hold."""


class InputError(ShrinkshipError, ValueError):
    """An argument does not fit: an array outside the contract, say."""


class EngineError(ShrinkshipError):
    """The runtime is missing, or refused to load or run a file."""


class NetworkError(ShrinkshipError):
    """The server could not be reached, or did not give what was asked. `status` is its HTTP status, if it answered."""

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
    """No model is loaded."""


def refuse_secrets(known_tokens: Iterable[str] = (), /, **arguments: object) -> None:
    """Call this before arguments are used. Otherwise a misplaced secret ends up in an OSError or a file's name."""
    for name, value in arguments.items():
        if kind := secret_in(value, known_tokens):
            raise InputError(f"`{name}` holds {kind}, which does not belong there and is not shown")
