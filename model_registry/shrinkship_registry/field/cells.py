"""Cells, the sums of the reports that share a key: what a report adds, suppression, and percentiles. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from datetime import date
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shrinkship_bridge.protocol.report import BUCKETS, OUTCOME_SAMPLES, UsageReport, bucket_ms

MIN_REPORTS = 20
OTHER = "other"
BUCKET, PAIRS = "bucket:", "pairs:"
TRUE, DRAWN, SQUARES = "true:", "drawn:", "squares:"  # of an outcome

Totals = Counter[str]
# A release's trials, by (chip, speed class) and then by variant.
ClassTrials = Mapping[tuple[str, int], Mapping[str, Totals]]


class Cell(NamedTuple):
    """The key that reports are summed under. `kind` is "trial" or "usage". The release implies the contract."""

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
    return f"{BUCKET}{bucket}"


_MEASURES = [(bucket_measure(bucket), f"{PAIRS}{bucket}") for bucket in range(BUCKETS)]


def usage_totals(report: UsageReport, outcomes: Collection[str]) -> Totals:
    """What a usage report adds, given the outcomes that its contract declares.

    The squares show how much reports differ, which intervals need. `pairs:` does that for every edge of the histogram
    at once: the k-th fastest sample adds 2k - 1, so up to any edge a report adds the square of its samples there.
    """
    totals = {"reports": 1, "stepped_down": int(report.stepped_down)}  # a Counter is slower to fill
    totals["over_budget"], totals["over_budget_squares"] = report.over_budget, report.over_budget**2
    faster = 0
    for bucket in sorted(set(report.samples)):
        samples, (count, pairs) = report.samples.count(bucket), _MEASURES[bucket]
        totals[count], totals[pairs] = samples, samples * (2 * faster + samples)
        faster += samples
    for name, true in report.outcomes.items():
        if name in outcomes:
            totals |= {TRUE + name: true, DRAWN + name: OUTCOME_SAMPLES, SQUARES + name: true**2}
    return Counter(totals)


def suppress_small_cells(cells: Mapping[Cell, Totals]) -> dict[Cell, Totals]:
    """The cells that may be shown. Small ones are merged into the chip "other", which is dropped if still small."""
    merged: dict[Cell, Totals] = defaultdict(Counter)
    for cell, totals in cells.items():
        merged[cell if totals["reports"] >= MIN_REPORTS else cell._replace(chip=OTHER)].update(totals)
    return {cell: _without_rare_outcomes(each) for cell, each in merged.items() if each["reports"] >= MIN_REPORTS}


def _without_rare_outcomes(totals: Totals) -> Totals:
    """Drop each outcome that too few of a cell's devices recorded, since its sum would describe those few."""
    for outcome in [name.removeprefix(DRAWN) for name in totals if name.startswith(DRAWN)]:
        if totals[DRAWN + outcome] < MIN_REPORTS * OUTCOME_SAMPLES:
            for prefix in (TRUE, DRAWN, SQUARES):
                del totals[prefix + outcome]
    return totals


def used_by_selection(measure: str) -> bool:
    """Whether selection needs this measure of a trial."""
    return measure == "reports" or measure.startswith((BUCKET, "verdict:"))


def histogram_of(totals: Totals) -> NDArray[np.int64]:
    histogram = np.zeros(BUCKETS, np.int64)
    for name, total in totals.items():
        if name.startswith(BUCKET):
            histogram[int(name.removeprefix(BUCKET))] = total
    return histogram


def percentile_ms(histogram: NDArray[Any], percent: float) -> float:
    """A percentile of a histogram that is not empty, taking samples as evenly spread within their bucket."""
    below = np.cumsum(histogram)
    rank = below[-1] * percent / 100
    bucket = int(np.searchsorted(below, rank))
    return bucket_ms(bucket + 1 - float(below[bucket] - rank) / float(histogram[bucket]))
