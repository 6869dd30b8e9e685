"""Keeps a model up to date on a device, and runs it offline."""

from shrinkship_bridge.bridge import Bridge
from shrinkship_bridge.errors import (
    EngineError,
    FormatError,
    InputError,
    NetworkError,
    NotReadyError,
    PatchError,
    ShrinkshipError,
    StorageError,
    TrustError,
)
from shrinkship_bridge.model import Model
from shrinkship_bridge.result import UpdateResult

__all__ = [
    "Bridge",
    "EngineError",
    "FormatError",
    "InputError",
    "Model",
    "NetworkError",
    "NotReadyError",
    "PatchError",
    "ShrinkshipError",
    "StorageError",
    "TrustError",
    "UpdateResult",
]
