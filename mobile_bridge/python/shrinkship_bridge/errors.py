"""The errors that Shrinkship raises on purpose. Each message names the cause."""


class ShrinkshipError(Exception):
    """The root of them all."""


class FormatError(ShrinkshipError):
    """A file or message is damaged, or comes from a newer version of Shrinkship."""


class PatchError(FormatError):
    """A patch is damaged, or was made for another base."""


class TrustError(ShrinkshipError):
    """A signature or hash does not hold."""


class InputError(ShrinkshipError, ValueError):
    """An argument does not fit: an array outside the contract, say."""


class EngineError(ShrinkshipError):
    """The runtime is missing, or refused to load or run a file."""
