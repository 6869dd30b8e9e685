"""Whether a candidate is worse than the stable release, and what to do about it. No I/O."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shrinkship_bridge.report import PER_OCTAVE, bucket_ms
from shrinkship_registry.admin.guard import TrialCounts
from shrinkship_registry.cells import MIN_REPORTS, percentile_ms
from shrinkship_registry.evidence import Evidence
from shrinkship_server.betting import Rate, above_baseline, above_limit

PROOF = math.log(200)  # a candidate that sits exactly on a test's margin ever fails it once in 200 rollouts at most
FIRM_BASELINE = 200  # trials; against fewer, the fixed limits hold too
SLOWER = 1.1
# The share of stable's devices beyond each cut: half for a general slowdown, and a twentieth for one on a few phones.
_TAILS = {0.5: "the typical device", 0.05: "the slowest devices"}
_BEYOND_CUT = 5  # a speed class is compared once this many of stable's trials lie beyond its cut


@dataclass(frozen=True)
class Finding:
    """`harm` has no figures. `why` has, and those of timings must be given out once only, or two would subtract."""

    harm: str
    why: str
    withdraw: bool = False


@dataclass(frozen=True)
class _Check:
    """A candidate may have `times` the stable release's rate `plus` a margin, or `limit` if that rate is unknown."""

    harm: str
    verb: str
    count: Callable[[TrialCounts], int]
    times: float
    plus: float
    limit: float
    withdraw: bool

    def rate(self, counts: TrialCounts) -> Rate:
        return Rate(self.count(counts), counts.trials)

    def describe(self, counts: TrialCounts) -> str:
        events = self.count(counts)
        return f"{events:,} of {counts.trials:,} trials ({events / counts.trials:.1%})"


# Missed budgets get a wide margin: the device goes on to another variant, and selection learns to skip the first.
_CHECKS = (
    _Check("crashes too often", "crashed in", lambda each: each.crashed, 1.2, 0.001, 0.02, True),
    _Check("is broken too often", "did not load or was wrong in", lambda each: each.broken, 1.2, 0.001, 0.02, True),
    _Check("passes too few trials", "failed", lambda each: each.trials - each.passed, 1.25, 0.05, 0.75, False),
)


def judge(candidate: Evidence, stable: Evidence | None) -> Finding | None:
    """The gravest harm that the evidence proves. It may be asked after every report, for as long as one likes."""
    if candidate.counts.trials < MIN_REPORTS:
        return None
    if stable and stable.counts.trials >= MIN_REPORTS:
        finding = _worse_rate(candidate.counts, stable.counts) or _slower(candidate, stable)
        if finding or stable.counts.trials >= FIRM_BASELINE:
            return finding
    return _over_limit(candidate.counts)


def _worse_rate(candidate: TrialCounts, stable: TrialCounts) -> Finding | None:
    for check in _CHECKS:
        if above_baseline(check.rate(candidate), check.rate(stable), check.times, check.plus) >= PROOF:
            why = (
                f"release {candidate.release} {check.verb} {check.describe(candidate)}, "
                f"against {check.describe(stable)} for release {stable.release}"
            )
            return Finding(check.harm, why, check.withdraw)
    return None


def _over_limit(candidate: TrialCounts) -> Finding | None:
    """This only pauses: nothing shows that devices would be better off on another release."""
    for check in _CHECKS:
        if above_limit(check.rate(candidate), check.limit) >= PROOF:
            why = (
                f"release {candidate.release} {check.verb} {check.describe(candidate)}; the limit is "
                f"{check.limit:.0%} while there are under {FIRM_BASELINE} trials of a stable release to compare with"
            )
            return Finding(check.harm, why)
    return None


def _slower(candidate: Evidence, stable: Evidence) -> Finding | None:
    """Each device is compared with stable's devices of its own speed class, so it does not matter who updates first."""
    margin = PER_OCTAVE * math.log2(SLOWER)
    for tail, who in _TAILS.items():
        classes = [
            (times, before)
            for speed, times in candidate.times.items()
            if (before := stable.times.get(speed)) is not None and before.sum() * tail >= _BEYOND_CUT
        ]
        sizes = np.array([times.sum() for times, _ in classes], float)
        if (devices := sizes.sum()) < MIN_REPORTS:
            continue
        cuts = np.array([_cut(before, tail) for _, before in classes])
        beyond = sum(_beyond(times, cut + margin) for (times, _), cut in zip(classes, cuts, strict=True))
        # The cuts are estimates. Weighed as the candidate's devices are, they are worth this many of stable's trials.
        worth = 1 / np.sum((sizes / devices) ** 2 / [before.sum() for _, before in classes])
        if above_baseline(Rate(beyond, devices), Rate(tail * worth, worth)) >= PROOF:
            shift = np.average([_cut(times, tail) for times, _ in classes] - cuts, weights=sizes)
            percent = 5 * round(20 * (max(2 ** (shift / PER_OCTAVE), SLOWER) - 1))
            why = (
                f"release {candidate.counts.release} is slower than release {stable.counts.release}: the p95 of its "
                f"trials is about {percent}% higher on {who}, comparing phones of the same speed class"
            )
            return Finding("is slower", why)
    return None


def _cut(histogram: NDArray[np.int64], tail: float) -> float:
    """The position on the bucket scale beyond which a share of the histogram lies."""
    return PER_OCTAVE * math.log2(percentile_ms(histogram, 100 * (1 - tail)) / bucket_ms(0))


def _beyond(histogram: NDArray[np.int64], position: float) -> float:
    return float(histogram @ np.clip(np.arange(1, len(histogram) + 1) - position, 0, 1))
