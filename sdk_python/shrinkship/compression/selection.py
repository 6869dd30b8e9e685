"""Which measured files make up the family, and what to tell the user about a tier that none of them meets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shrinkship.compression.examiner import Measured
from shrinkship.compression.network import Network
from shrinkship_bridge import fit
from shrinkship_bridge.wire import MB
from shrinkship_registry.figures import size
from shrinkship_registry.records import Score, Stage
from shrinkship_registry.tiers import Tier


@dataclass(frozen=True, eq=False)
class Candidate:
    """A file that ran. An update names the hash of the file that it replaces, and the size of the patch from it."""

    measured: Measured
    stages: tuple[Stage, ...]
    test: Score | None = None
    network: Network | None = None
    previous: str | None = None
    patch_bytes: int | None = None

    @property
    def metric(self) -> float:
        return self.measured.score.value

    def __str__(self) -> str:
        signed, test = self.measured.signed, f" ({self.test.value:.4f} on test)" if self.test else ""
        return (
            f"{self.metric:.4f}{test}, {size(self.measured.download_bytes)} to download, "
            f"{size(signed.peak_memory_bytes)} of memory, p95 {signed.p95_ms:.3g} ms"
        )


@dataclass(frozen=True)
class Demand:
    """What a tier asks of a candidate."""

    tier: Tier
    floor: float
    test_floor: float | None = None

    def meets_val_floor(self, candidate: Candidate) -> bool:
        return candidate.metric >= self.floor

    def meets_floor(self, candidate: Candidate) -> bool:
        certified = candidate.test is None or self.test_floor is None or candidate.test.value >= self.test_floor
        return certified and self.meets_val_floor(candidate)

    def over_limits(self, candidate: Candidate) -> list[str]:
        tier, signed, macs = self.tier, candidate.measured.signed, candidate.stages[-1].macs or 0
        reasons = [
            fit.over_latency(signed.p95_ms, tier.max_p95_ms),
            fit.over_memory(signed.peak_memory_bytes, tier.max_memory_mb),
        ]
        if candidate.measured.download_bytes > (tier.max_download_mb or math.inf) * MB:
            reasons.append(
                f"is {size(candidate.measured.download_bytes)}, and the budget is {tier.max_download_mb:g} MB"
            )
        if macs > (tier.max_macs or math.inf):
            reasons.append(f"takes {macs:,} MACs, and the budget is {tier.max_macs:,.0f}")
        return [reason for reason in reasons if reason]

    def only_too_slow(self, candidate: Candidate) -> bool:
        return self.over_limits(candidate) == [fit.over_latency(candidate.measured.signed.p95_ms, self.tier.max_p95_ms)]

    def accepts(self, candidate: Candidate) -> bool:
        return self.meets_floor(candidate) and not self.over_limits(candidate)


def choose(demands: Sequence[Demand], candidates: Sequence[Candidate]) -> list[tuple[Demand, list[Candidate]]]:
    """For each tier, the accepted candidate of each runtime with the smallest download.

    The server knows only `val` metrics. So a tier's floor rises above any other tier's choice that failed its `test`.
    """
    chosen = []
    for demand in demands:
        accepted = sorted(filter(demand.accepts, candidates), key=lambda each: -each.measured.download_bytes)
        chosen.append((demand, list({each.measured.signed.runtime: each for each in accepted}.values())))
    kept = [each for _, own in chosen for each in own]
    for place, (demand, own) in enumerate(chosen):
        failed = [each for each in kept if demand.meets_val_floor(each) and not demand.meets_floor(each)]
        if own and failed:
            worst = max(failed, key=lambda each: each.metric)
            if worst.metric >= (least := min(each.metric for each in own)):
                return choose(demands, [each for each in candidates if each is not worst])
            chosen[place] = replace(demand, floor=least), own
    return chosen


def explain_unmet(demand: Demand, candidates: Sequence[Candidate], metric: str) -> str:
    test = "" if demand.test_floor is None else f" ({demand.test_floor:.4f} on test)"
    lines = [f"Nothing meets tier {demand.tier.name!r}, whose floor is {metric} {demand.floor:.4f}{test}."]
    good = sorted(filter(demand.meets_floor, candidates), key=lambda each: each.measured.download_bytes)
    small = [each for each in candidates if not demand.over_limits(each)]
    if good:
        lines.append(f"  The smallest that reaches the floor {'; it '.join(demand.over_limits(good[0]))}: {good[0]}")
    if small:
        lines.append(f"  The best inside the budgets: {max(small, key=lambda each: each.metric)}")
    if candidates:
        lines.append(f"  The knee of the curve: {knee(candidates)}")
    return "\n".join(lines)


ADVICE = (
    "Try more minutes or a lower floor; a lower input resolution; a cascade, in which a small model passes its "
    "unsure cases to a larger one; or keeping this model off the device."
)


def knee(candidates: Sequence[Candidate]) -> Candidate:
    """The candidate that stands furthest above the line from the smallest to the best, with bytes on a log scale."""
    smallest = min(candidates, key=lambda each: each.measured.download_bytes)
    best = max(candidates, key=lambda each: each.metric)
    slope = (best.metric - smallest.metric) / max(
        math.log(best.measured.download_bytes / smallest.measured.download_bytes), 1e-9
    )
    return max(candidates, key=lambda each: each.metric - slope * math.log(each.measured.download_bytes))
