"""Percentiles and shares with confidence intervals, from sums alone. No I/O.

A report's samples come from one device, so the report is the unit: the error of a share is taken from how much that
share varies between reports. A percentile's interval is that of the share below it, read back through the histogram.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shrinkship_bridge.protocol.report import PER_OCTAVE, SAMPLES, bucket_ms
from shrinkship_registry.field.cells import BUCKET, PAIRS
from shrinkship_registry.field.packed_cells import Sums
from shrinkship_registry.wilson import Floats, wilson_interval

ALPHA = 0.05


class Estimate(NamedTuple):
    """An end that the reports cannot give is infinite, or 0."""

    value: Floats
    low: Floats
    high: Floats


@dataclass(frozen=True)
class Curves:
    """Latency distributions, one a row, with a column for each edge of the buckets from `first` on.

    `below` is the share of samples under the edge, and `spread` the variance of that share between `units` reports.
    """

    first: int
    below: Floats
    spread: Floats
    units: Floats

    @classmethod
    def of(cls, sums: Sums) -> "Curves":
        """`sums` has at least one row."""
        buckets = buckets_of(sums)
        reports = sums["reports"].astype(np.float64)
        below = _running(sums, BUCKET, buckets)
        below /= reports[:, None] * SAMPLES
        spread = _running(sums, PAIRS, buckets)
        spread /= reports[:, None] * SAMPLES**2
        spread -= below**2
        return cls(buckets.start, below, spread, reports - 1)

    def percentile(self, percent: float, alpha: float = ALPHA) -> Estimate:
        share = percent / 100
        position = self._position(np.full(len(self.units), share))[0]
        rows, edge = np.arange(len(position)), np.minimum(position.astype(np.intp), self.below.shape[1] - 2)
        spread = most = np.zeros(len(rows))
        for side, weight in ((edge, edge + 1 - position), (edge + 1, position - edge)):
            spread = spread + weight * self.spread[rows, side]
            most = most + weight * self.below[rows, side] * (1 - self.below[rows, side])
        # The variance is itself estimated, from the few reports in the tail, so widen the interval as Student's t does.
        widening = 1 + (_z(alpha) ** 2 + 1) / (4 * np.maximum(self.units * min(share, 1 - share), 1))
        low, high = wilson_interval(share, self.units / _design_effect(spread, most, SAMPLES) / widening**2, _z(alpha))
        # With few reports, all of them may have missed a slow minority of devices that holds the percentile.
        bounded = share**self.units <= alpha / 2
        return Estimate(
            self._ms(position),
            self._ms(np.minimum(position, np.minimum(*self._position(low)))),
            np.where(bounded, self._ms(np.maximum(position, np.maximum(*self._position(high)))), np.inf),
        )

    def _position(self, shares: Floats) -> tuple[Floats, Floats]:
        """The bucket positions at which the curves reach `shares`, by linear and by logistic interpolation.

        An interval covers both, since no number of reports shows how the samples lie inside a bucket.
        """
        rows = np.arange(len(shares))
        edge = np.clip((self.below >= shares[:, None]).argmax(axis=1), 1, None) - 1
        points = np.array([self.below[rows, edge], shares, self.below[rows, edge + 1]])
        inside = np.clip(points, 1e-12, 1 - 1e-12)
        even, thinning = (
            edge + (at - start) / np.maximum(end - start, 1e-300)
            for start, at, end in (points, np.log(inside / (1 - inside)))
        )
        return even, thinning

    def _ms(self, position: Floats) -> Floats:
        return bucket_ms(self.first) * np.exp2(position / PER_OCTAVE)


def buckets_of(sums: Sums) -> range:
    used = [int(name.removeprefix(BUCKET)) for name in sums.measures if name.startswith(BUCKET)]
    return range(min(used), max(used) + 1)


def share_of(total: NDArray[Any], squares: NDArray[Any], reports: NDArray[Any], draws: int) -> Estimate:
    """The share of true draws. Each report counted those among its `draws`, and `squares` adds the counts squared."""
    share = total / (reports * draws)
    spread = squares / (reports * draws**2) - share**2
    return Estimate(
        share, *wilson_interval(share, reports / _design_effect(spread, share * (1 - share), draws), _z(ALPHA))
    )


def ratio_of(top: Estimate, bottom: Estimate) -> Estimate:
    """The ratio of two independent estimates, with their intervals combined on a log scale."""
    ratio = top.value / bottom.value
    down = np.hypot(np.log(top.value / top.low), np.log(bottom.high / bottom.value))
    up = np.hypot(np.log(top.high / top.value), np.log(bottom.value / bottom.low))
    return Estimate(ratio, ratio * np.exp(-down), ratio * np.exp(up))


def _running(sums: Sums, prefix: str, buckets: range) -> Floats:
    running = np.zeros((len(buckets) + 1, len(sums.keys)))
    for place, bucket in enumerate(buckets):
        np.add(running[place], sums[f"{prefix}{bucket}"], out=running[place + 1])
    return running.T


def _design_effect(spread: Floats, most: Floats, draws: int) -> Floats:
    """A report's design effect over its `draws`: 1 / `draws` if they are independent, and 1 if all alike or unknown."""
    return np.clip(np.divide(spread, most, out=np.ones_like(most), where=most > 1e-12), 1 / draws, 1)


def _z(alpha: float) -> float:
    return NormalDist().inv_cdf(1 - alpha / 2)
