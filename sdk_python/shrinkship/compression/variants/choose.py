"""Which measured files make up the family, and what to tell the user about a tier that none of them meets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shrinkship.compression.graph.network import Network
from shrinkship.compression.tasks.base import Task
from shrinkship.compression.variants.evaluate import Measured
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol import fit
from shrinkship_bridge.protocol.basics import MB
from shrinkship_registry.display.figures import size
from shrinkship_registry.records import Stage
from shrinkship_registry.tiers import Tier, check_floor


@dataclass(frozen=True, eq=False)
class Candidate:
    """A measured file that may become a variant.

    Attributes:
        measured: Its score, size, memory and latency.
        stages: The stages of compression that led to it.
        network: What it was exported from, unless it was imported.
        previous: For an update, the hash of the file that it replaces.
        patch_bytes: For an update, the size of the patch from that file.
        imported: For an imported file, its hash as it was given, before any rewriting.
    """

    measured: Measured
    stages: tuple[Stage, ...]
    network: Network | None = None
    previous: str | None = None
    patch_bytes: int | None = None
    imported: str | None = None

    @property
    def metric(self) -> float:
        return self.measured.score.value

    def __str__(self) -> str:
        signed, deviation = self.measured.signed, self.measured.deviation
        return (
            f"{self.metric:.4f}, {size(self.measured.download_bytes)} to download, "
            f"{size(signed.peak_memory_bytes)} of memory, p95 {signed.p95_ms:.3g} ms"
            f"{f', but {deviation}' if deviation.too_far else ''}"
        )


@dataclass(frozen=True)
class TierTarget:
    """What a tier asks of a candidate."""

    tier: Tier
    floor: float

    def meets_floor(self, candidate: Candidate) -> bool:
        return candidate.metric >= self.floor and not candidate.measured.deviation.too_far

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


def targets_of(tiers: Sequence[Tier], task: Task, metric: float) -> list[TierTarget]:
    """Each tier's floor under a teacher's `metric`. Raises InputError for a drop that would let anything pass."""
    for tier in tiers:
        # For a metric within (0, 1], a max_drop of 3 is a mistake for 0.03, whatever the task.
        if tier.min_metric is None and 0 < metric <= 1:
            check_floor(tier, is_share=True)
        if tier.min_metric is None and (task.is_share or metric > 1) and tier.floor(metric) <= 0:
            raise InputError(
                f"tier {tier.name!r} lets {task.name} drop from {metric:.4f} to zero, so that anything would pass: "
                "check the model and the labels of val, or give a smaller max_drop"
            )
    return [TierTarget(tier, tier.floor(metric)) for tier in tiers]


def choose(targets: Sequence[TierTarget], candidates: Sequence[Candidate]) -> list[tuple[TierTarget, list[Candidate]]]:
    """For each tier, the accepted candidate of each runtime with the smallest download."""
    chosen = []
    for target in targets:
        accepted = sorted(filter(target.accepts, candidates), key=lambda each: -each.measured.download_bytes)
        chosen.append((target, list({each.measured.signed.runtime: each for each in accepted}.values())))
    return chosen


def explain_unmet(target: TierTarget, candidates: Sequence[Candidate], metric: str) -> str:
    lines = [f"Nothing meets tier {target.tier.name!r}, whose floor is {metric} {target.floor:.4f}."]
    over_floor = sorted(filter(target.meets_floor, candidates), key=lambda each: each.measured.download_bytes)
    in_budget = [each for each in candidates if not target.over_limits(each)]
    if over_floor:
        lines.append(
            f"  The smallest that reaches the floor {'; it '.join(target.over_limits(over_floor[0]))}: {over_floor[0]}"
        )
    if in_budget:
        lines.append(f"  The best inside the budgets: {max(in_budget, key=lambda each: each.metric)}")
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
