"""The errors that Shrinkship raises on purpose. Each message names the cause."""


class ShrinkshipError(Exception):
    """The root of them all."""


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


class StorageError(ShrinkshipError):
    """The disk or the cache's quota has no room, or the cache cannot be written."""


class NotReadyError(ShrinkshipError):
    """No model is loaded."""
