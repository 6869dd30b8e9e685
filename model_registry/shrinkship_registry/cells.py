"""Cells: what reports add up to, how small ones are hidden, and percentiles. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import date
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shrinkship_bridge.report import BUCKETS, bucket_ms

MIN_REPORTS = 20
OTHER = "other"
HISTOGRAM = np.dtype("<u4")
_BUCKET = "bucket:"

Totals = Counter[str]
# A release's trials, by (chip, speed class) and then by variant.
ClassTrials = Mapping[tuple[str, int], Mapping[str, Totals]]


class Cell(NamedTuple):
    """`kind` is "trial" or "usage". A release has one contract, so that needs no field."""

    day: date
    model: str
    kind: str
    release: int
    variant: str
    tier: str
    chip: str


class Tally(NamedTuple):
    """What one report adds. A trial also gives its device's speed class."""

    cell: Cell
    totals: Totals
    speed: int | None = None


def bucket_measure(bucket: int) -> str:
    return f"{_BUCKET}{bucket}"


def fold(cells: Mapping[Cell, Totals]) -> dict[Cell, Totals]:
    """The cells that may be shown. Small ones become the chip "other", which is dropped if it is still small."""
    folded: dict[Cell, Totals] = defaultdict(Counter)
    for cell, totals in cells.items():
        folded[cell if totals["reports"] >= MIN_REPORTS else cell._replace(chip=OTHER)].update(totals)
    return {cell: totals for cell, totals in folded.items() if totals["reports"] >= MIN_REPORTS}


def teaches(measure: str) -> bool:
    """Whether selection needs this measure of a trial."""
    return measure == "reports" or measure.startswith((_BUCKET, "verdict:"))


def histogram_of(totals: Totals) -> NDArray[np.int64]:
    histogram = np.zeros(BUCKETS, np.int64)
    for name, total in totals.items():
        if name.startswith(_BUCKET):
            histogram[int(name.removeprefix(_BUCKET))] = total
    return histogram


def split(totals: Totals) -> tuple[bytes, dict[str, int]]:
    """A cell's histogram as it is stored, and its other measures."""
    stored = histogram_of(totals).astype(HISTOGRAM).tobytes()
    return stored, {name: total for name, total in totals.items() if not name.startswith(_BUCKET)}


def percentile_ms(histogram: NDArray[Any], percent: float) -> float:
    """A percentile of a histogram that is not empty, taking samples as evenly spread within their bucket."""
    below = np.cumsum(histogram)
    rank = below[-1] * percent / 100
    bucket = int(np.searchsorted(below, rank))
    return bucket_ms(bucket + 1 - float(below[bucket] - rank) / float(histogram[bucket]))
