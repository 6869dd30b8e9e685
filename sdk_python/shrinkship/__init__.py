"""Shrink a model for each class of phone, and ship it."""

from importlib import import_module
from typing import TYPE_CHECKING

# Each public name, and the module that has it. They load on first use, so importing this package costs nothing.
_HOMES = {
    "Client": "shrinkship.client",
    "Family": "shrinkship.family",
    "ShrinkshipError": "shrinkship_bridge.errors",
    "Tier": "shrinkship_registry.tiers",
}

if TYPE_CHECKING:
    from shrinkship.client import Client as Client
    from shrinkship.family import Family as Family
    from shrinkship_bridge.errors import ShrinkshipError as ShrinkshipError
    from shrinkship_registry.tiers import Tier as Tier
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
