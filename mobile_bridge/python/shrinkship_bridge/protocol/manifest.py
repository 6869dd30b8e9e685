"""What the publisher signs."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from shrinkship_bridge.protocol.basics import FORMAT, Count, File, Name, Sha256, decode
from shrinkship_bridge.protocol.contract import Contract

PAYLOAD_TYPE = "application/vnd.shrinkship.manifest+json"
MAX_PROBES = 64


class Probe(Struct, frozen=True, array_like=True):
    """A further synthetic input. In the inputs that the sample has a range for, each value comes `run` times."""

    seed: Count
    run: Annotated[int, Meta(ge=1, le=2**31 - 1)]


class Bound(Struct, frozen=True, array_like=True):
    """Where the value at a flat `index` must lie. Call 0 is on the sample's seed, and call 1 on its first probe."""

    call: Count
    index: Count
    low: float
    high: float


class Check(Struct, frozen=True):
    """Bounds on one output, of which at most `misses` may fail."""

    output: Count
    misses: Count
    bounds: tuple[Bound, ...]


class Sample(Struct, frozen=True, omit_defaults=True):
    """The trial's synthetic inputs, as seeds, and what a correct runtime gives for them.

    `outputs` has evenly spaced values of each output for `seed`. They tell little of an output that is mostly zeros,
    so `checks` bound the most distinctive values. `ranges` has, for each input, the range of the probes' values, or
    None to take the contract's.
    """

    seed: Count
    outputs: tuple[tuple[float, ...], ...]
    tolerances: tuple[float, ...]
    probes: Annotated[tuple[Probe, ...], Meta(max_length=MAX_PROBES)] = ()
    ranges: tuple[tuple[float, float] | None, ...] = ()
    checks: tuple[Check, ...] = ()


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


class _Envelope(Struct):
    payload: bytes


def manifest_in(signed: bytes) -> Manifest:
    """Read a manifest that was verified when it arrived, or came inside the app. Needs no crypto library."""
    return decode(decode(signed, _Envelope, "the signed manifest").payload, Manifest, "the manifest")
