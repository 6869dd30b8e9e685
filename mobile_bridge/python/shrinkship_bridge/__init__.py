"""Keeps a model up to date on a device, and runs it offline.

Start with `Bridge.from_config`, whose `model` method gives a `Model`. Every error is a `ShrinkshipError`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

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
from shrinkship_bridge.update.result import UpdateResult

if TYPE_CHECKING:
    from shrinkship_bridge.bridge import Bridge
    from shrinkship_bridge.model import Model
else:

    def __getattr__(name: str) -> object:
        """These two bring NumPy, which the command line, a user of this package's wire types, has no time for."""
        if name not in ("Bridge", "Model"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{name.lower()}"), name)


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
