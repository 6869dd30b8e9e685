"""Whether a candidate is worse than the stable release, and what to do about it. No I/O."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shrinkship_bridge.protocol.report import PER_OCTAVE, bucket_ms
from shrinkship_registry.admin.guard import TrialCounts
from shrinkship_registry.field.cells import MIN_REPORTS, percentile_ms
from shrinkship_registry.field.evidence import Evidence
from shrinkship_server.guard.e_values import Rate, above_baseline, above_limit

# Thresholds on the log e-value. A candidate exactly on a test's margin reaches the first in 1 rollout of 200 at most.
STRONG_EVIDENCE = math.log(200)
# With the margin, a candidate that equals the stable release reaches this in under 1 of 100 (`benchmarks.guard`).
WEAK_EVIDENCE = math.log(12)
MIN_BASELINE_TRIALS = 200  # with fewer trials of the stable release than this, the fixed limits apply too
_LIMIT_MARGIN = 0.01  # added to those limits, for a rate that so few trials of the stable release may have missed
SLOWER = 1.1
# The share of stable's devices beyond each cut: half for a general slowdown, and a twentieth for one on a few phones.
_TAILS = {0.5: "the typical device", 0.05: "the slowest devices"}
_BEYOND_CUT = 5  # a speed class is compared once this many of stable's trials lie beyond its cut


@dataclass(frozen=True)
class Finding:
    """A harm in a candidate: in a few words (`harm`), with figures (`why`), and whether to `withdraw` or only pause.

    Every role can read `why`, so its figures are rounded and it has no count of the open day. Publish it only once: the
    difference between two versions could show what one device reported.
    """

    harm: str
    why: str
    withdraw: bool = False


@dataclass(frozen=True)
class _Check:
    """One rate that the guard tests.

    A candidate may have `times` the stable release's rate `plus` a margin, or `limit` if that rate is unknown. It is
    paused once the log e-value reaches `pause_at`, and withdrawn at `withdraw_at`.
    """

    harm: str
    verb: str
    count: Callable[[TrialCounts], int]
    times: float = 1.2
    plus: float = 0.001
    limit: float = 0.01
    pause_at: float = STRONG_EVIDENCE
    withdraw_at: float = STRONG_EVIDENCE

    def rate(self, counts: TrialCounts) -> Rate:
        return Rate(self.count(counts), counts.trials)

    def share(self, counts: TrialCounts) -> float:
        return self.count(counts) / counts.trials

    def rounded(self, counts: TrialCounts) -> str:
        percent = 100 * self.share(counts)
        step = 1 if percent < 10 else 5
        return "under 1%" if percent < 1 else f"about {step * round(percent / step)}%"

    def describe(self, counts: TrialCounts) -> str:
        return f"release {counts.release} {self.verb} {self.rounded(counts)} of its trials"


_CHECKS = (
    # Crashes are reported late, and a pause can be undone, so they get nearly all of the allowance for false alarms.
    _Check("crashes too often", "crashed in", lambda each: each.crashed, pause_at=WEAK_EVIDENCE),
    _Check("is broken too often", "did not load or was wrong in", lambda each: each.broken),
    # Missed budgets get a wide margin: the device goes on to another variant, and trials demote the first.
    _Check(
        "passes too few trials",
        "failed",
        lambda each: each.trials - each.passed,
        times=1.25,
        plus=0.05,
        limit=0.75,
        withdraw_at=math.inf,
    ),
)


def find_harm(candidate: Evidence, stable: Evidence | None) -> Finding | None:
    """The worst harm that the trials show, if any. Asking after every report does not raise the false alarm rate."""
    if candidate.counts.trials < MIN_REPORTS:
        return None
    if stable is None or stable.counts.trials < MIN_REPORTS:
        return _over_limit(candidate.counts, None)
    finding = _worse_rate(candidate.counts, stable.counts) or _slower(candidate, stable)
    if finding or stable.counts.trials >= MIN_BASELINE_TRIALS:
        return finding
    return _over_limit(candidate.counts, stable.counts)


def _worse_rate(candidate: TrialCounts, stable: TrialCounts) -> Finding | None:
    findings = []
    for check in _CHECKS:
        evidence = above_baseline(check.rate(candidate), check.rate(stable), check.times, check.plus)
        if evidence >= check.pause_at:
            why = f"{check.describe(candidate)}, against {check.rounded(stable)} for release {stable.release}"
            findings.append(Finding(check.harm, why, evidence >= check.withdraw_at))
    return max(findings, key=lambda each: each.withdraw, default=None)


def _over_limit(candidate: TrialCounts, stable: TrialCounts | None) -> Finding | None:
    """Test against the fixed limits. This only pauses, as nothing shows that another release would be better."""
    for check in _CHECKS:
        if stable and check.share(stable) >= check.limit:
            continue  # the stable release seems to do it too
        limit = check.limit + (_LIMIT_MARGIN if stable else 0)
        if above_limit(check.rate(candidate), limit) >= check.pause_at:
            why = (
                f"{check.describe(candidate)}; the limit is {limit:.0%} while there are too few trials of a stable "
                "release to compare with"
            )
            return Finding(check.harm, why)
    return None


def _slower(candidate: Evidence, stable: Evidence) -> Finding | None:
    """Test for a slowdown within each speed class, so that a candidate is not blamed if slow phones update first."""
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
        # The cuts are estimates too. This is their effective sample size, under the candidate's mix of speed classes.
        effective = 1 / np.sum((sizes / devices) ** 2 / [before.sum() for _, before in classes])
        if above_baseline(Rate(beyond, devices), Rate(tail * effective, effective)) >= STRONG_EVIDENCE:
            shift = np.average([_cut(times, tail) for times, _ in classes] - cuts, weights=sizes)
            percent = 5 * round(20 * (max(2 ** (shift / PER_OCTAVE), SLOWER) - 1))
            why = (
                f"release {candidate.counts.release} is slower than release {stable.counts.release}: the p95 of its "
                f"trials is about {percent}% higher on {who}, comparing phones of the same speed class"
            )
            return Finding("is slower", why)
    return None


def _cut(histogram: NDArray[np.int64], tail: float) -> float:
    """The quantile above which the share `tail` of a histogram lies, as a position on the bucket scale."""
    return PER_OCTAVE * math.log2(percentile_ms(histogram, 100 * (1 - tail)) / bucket_ms(0))


def _beyond(histogram: NDArray[np.int64], position: float) -> float:
    return float(histogram @ np.clip(np.arange(1, len(histogram) + 1) - position, 0, 1))
