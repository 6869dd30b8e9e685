"""What the publisher signs."""

import math

from msgspec import Struct

from shrinkship_bridge.contract import Contract
from shrinkship_bridge.wire import FORMAT, Count, File, Name, Sha256

PAYLOAD_TYPE = "application/vnd.shrinkship.manifest+json"


class Sample(Struct, frozen=True):
    """The trial's synthetic input, as a seed, and a few values of each output that it must give."""

    seed: Count
    outputs: tuple[tuple[float, ...], ...]
    tolerances: tuple[float, ...]


class SignedVariant(Struct, frozen=True, omit_defaults=True):
    """One runnable file. Its timings were taken on a machine of speed `lab_speed`.

    An embedding model has a match `threshold` and a `space`. Templates enrolled in another space still
    match only if `cross_thresholds` has a threshold for that space.
    """

    name: Name
    file: File
    runtime: str
    runtime_version: str
    backends: tuple[str, ...]
    metric: float
    peak_memory_bytes: Count
    p50_ms: float
    p95_ms: float
    lab_speed: float
    sample: Sample
    threshold: float | None = None
    space: str | None = None
    cross_thresholds: dict[str, float] = {}


class Manifest(Struct, frozen=True):
    """One release. Higher metrics are better, and `floors` has the least that each tier accepts."""

    model: Name
    release: Count
    min_release: Count
    contract_hash: Sha256
    contract: Contract
    floors: dict[Name, float]
    variants: tuple[SignedVariant, ...]
    assets: dict[Name, File]
    format: int = FORMAT

    @property
    def lowest_floor(self) -> float:
        """No device runs a variant that scores under this."""
        return min(self.floors.values(), default=-math.inf)
