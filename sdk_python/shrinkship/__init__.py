"""Shrink a model for each class of phone, and ship it."""

from importlib import import_module
from typing import TYPE_CHECKING

from shrinkship_registry.extras import needs_extra

# Each public name, and the module that has it. They load on first use, so importing this package costs nothing.
_HOMES = {
    "Client": "shrinkship.client",
    "Family": "shrinkship.family",
    "ShrinkshipError": "shrinkship_bridge.errors",
    "Tier": "shrinkship_registry.tiers",
    "Classification": "shrinkship.compression.tasks.classification",
    "ExportError": "shrinkship.compression.errors",
    "NextWord": "shrinkship.compression.tasks.next_word",
    "Student": "shrinkship.compression.student",
    "Task": "shrinkship.compression.tasks.base",
    "UnmetTierError": "shrinkship.family",
    "Verification": "shrinkship.compression.tasks.verification",
    "compress": "shrinkship.compression.compress",
    "distill": "shrinkship.compression.steps",
    "export": "shrinkship.compression.steps",
    "prune": "shrinkship.compression.steps",
    "quantize": "shrinkship.compression.steps",
}

if TYPE_CHECKING:
    from shrinkship.client import Client as Client
    from shrinkship.compression.compress import compress as compress
    from shrinkship.compression.errors import ExportError as ExportError
    from shrinkship.compression.steps import distill as distill
    from shrinkship.compression.steps import export as export
    from shrinkship.compression.steps import prune as prune
    from shrinkship.compression.steps import quantize as quantize
    from shrinkship.compression.student import Student as Student
    from shrinkship.compression.tasks.base import Task as Task
    from shrinkship.compression.tasks.classification import Classification as Classification
    from shrinkship.compression.tasks.next_word import NextWord as NextWord
    from shrinkship.compression.tasks.verification import Verification as Verification
    from shrinkship.family import Family as Family
    from shrinkship.family import UnmetTierError as UnmetTierError
    from shrinkship_bridge.errors import ShrinkshipError as ShrinkshipError
    from shrinkship_registry.tiers import Tier as Tier
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with needs_extra("compress"):
            return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
