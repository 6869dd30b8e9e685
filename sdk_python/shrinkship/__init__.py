"""Shrink a model for each class of phone, ship it as a patch, and see how it runs.

Example:
    import shrinkship as ss

    tiers = [ss.Tier("entry", max_drop=0.03), ss.Tier("flagship", min_ram_mb=6000, max_drop=0.005)]
    family = ss.compress(teacher, train=train, val=val, tiers=tiers, max_minutes=10)
    client = ss.Client(url, token)
    client.rollout("digits", client.publish("digits", family, signing_key="signing.pem"), percent=100)

To compress, with the `compress` extra installed:
    compress: Searches for each tier's smallest good enough variant of a teacher, and returns a `Family`.
    Classification, NextWord, Verification: The built-in tasks. Subclass `Task` for another.
    prune, distill, quantize, export: The single steps, on a `Student`.

To ship, with no extra:
    Tier: A class of device, with its quality floor and budgets.
    Family: One teacher's variants, as files with their measurements.
    Client: Publishes a family, rolls it out, and reads the figures from the field.
    shrinkship.keys: Makes and reads signing keys.
    shrinkship.fleet, shrinkship.simulation: Simulated devices, to rehearse a rollout.

On the device, the package `shrinkship_bridge` updates and runs the model. Every error that Shrinkship raises on purpose
is a `ShrinkshipError`.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from shrinkship_registry.extras import needs_extra

# Each public name, and the module that has it. They load on first use, so importing this package costs nothing.
_MODULES = {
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

    def _available() -> list[str]:
        """`help()` loads every listed name, so it would fail on those of a compressor that cannot be imported."""
        from importlib.util import find_spec

        can_compress = sys.platform != "win32" and find_spec("executorch") is not None
        return [name for name, module in _MODULES.items() if can_compress or ".compression." not in module]

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return _available()
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with needs_extra("compress"):
            return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_available()})
