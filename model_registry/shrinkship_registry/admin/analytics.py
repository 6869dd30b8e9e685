"""Field figures, on the wire."""

from datetime import date
from typing import Literal

from msgspec import Struct

from shrinkship_bridge.wire import Count

Dimension = Literal["tier", "variant", "release", "chip", "day"]


class LatencyQuery(Struct, frozen=True, forbid_unknown_fields=True):
    by: tuple[Dimension, ...] = ()


class LatencyRow(Struct, frozen=True, omit_defaults=True):
    """`simulated` says that some of the reports come from a simulated day."""

    reports: Count
    p50_ms: float
    p95_ms: float
    simulated: bool
    tier: str | None = None
    variant: str | None = None
    release: int | None = None
    chip: str | None = None
    day: date | None = None
