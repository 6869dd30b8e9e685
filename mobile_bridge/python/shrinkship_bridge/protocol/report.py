"""What a device sends back: a few bucketed timings, and nothing that tells it from others like it."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from shrinkship_bridge.protocol.basics import FORMAT, Count, Name, Sha256
from shrinkship_bridge.protocol.profile import MAX_SEGMENT

SAMPLES = 16
OUTCOME_SAMPLES = 4
PER_OCTAVE = 8
BUCKETS = 28 * PER_OCTAVE  # from one microsecond to four and a half minutes

Bucket = Annotated[int, Meta(ge=0, lt=BUCKETS)]
Verdict = Literal["passed", "slow", "memory", "wrong_output", "load_failed", "crashed"]


def bucket_of(ms: float) -> int:
    return min(int(PER_OCTAVE * math.log2(max(ms * 1000, 1))), BUCKETS - 1)


def bucket_ms(position: float) -> float:
    """The time at a position on the bucket scale: bucket `b` runs from position `b` to `b + 1`."""
    return math.pow(2, position / PER_OCTAVE) / 1000


class _Report(Struct, frozen=True, kw_only=True, tag_field="kind"):
    """`profile` is the segment of the check-in. The day is the server's, since a device's clock may be wrong."""

    model: Name
    contract: Sha256
    release: Count
    variant: Name
    profile: Annotated[str, Meta(max_length=MAX_SEGMENT)]
    stepped_down: bool = False
    format: int = FORMAT


class TrialReport(_Report, frozen=True, kw_only=True, tag="trial"):
    """`p95` is missing where the variant never ran. `downloaded_bytes` is all that was fetched for it.

    `repeat` says that the device has had this verdict on this release before, so that the guard counts it once.
    """

    verdict: Verdict
    p95: Bucket | None = None
    downloaded_bytes: Count = 0
    repeat: bool = False


class UsageReport(_Report, frozen=True, kw_only=True, tag="usage"):
    """One day's use. `over_budget` is how many of the samples missed the device's latency budget.

    `outcomes` gives, for each outcome that the app recorded, how many of `OUTCOME_SAMPLES` draws were true.
    """

    samples: Annotated[tuple[Bucket, ...], Meta(min_length=SAMPLES, max_length=SAMPLES)]
    over_budget: Annotated[int, Meta(ge=0, le=SAMPLES)] = 0
    outcomes: Annotated[dict[Name, Annotated[int, Meta(ge=0, le=OUTCOME_SAMPLES)]], Meta(max_length=8)] = {}


Report = TrialReport | UsageReport


class Reports(Struct, frozen=True):
    """The body of `POST /v1/reports`. Trials and usage never travel in one.

    Without `all_bytes`, as from a bridge of 0.1.0, `downloaded_bytes` counts only the patches to the variant's file.
    """

    app_key: Annotated[str, Meta(max_length=100)]
    reports: Annotated[tuple[Report, ...], Meta(min_length=1, max_length=16)]
    format: int = FORMAT
    all_bytes: bool = False
