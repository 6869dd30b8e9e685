"""Which of a release's variants a device should try, in what order, and why not the others. No I/O."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from shrinkship_bridge.protocol.basics import MB
from shrinkship_bridge.protocol.fit import cannot_load, over_latency, over_memory
from shrinkship_bridge.protocol.offer import Choice
from shrinkship_bridge.protocol.profile import Profile
from shrinkship_registry.records import FamilyRecord, VariantRecord
from shrinkship_registry.tiers import Tier, in_order, tier_of
from shrinkship_server.selection.class_estimates import (
    TUNING,
    ClassEstimate,
    ClassEstimates,
    Tuning,
    estimate_for,
    lab_guess_ms,
)

# Devices of one class differ, so a variant stays as a last resort up to this far past the time that demotes it.
LAST_RESORT = 1.15
# A lab guess this many times the budget is not worth a download, even for a device that has nothing else.
MAX_OVER_BUDGET = 4


class Selection(NamedTuple):
    choices: tuple[Choice, ...]
    rejected: dict[str, str]


class _Ranked(NamedTuple):
    """A variant's sort key, best first.

    `late_ms` is its expected p95 if it will probably miss the budget, or else 0. `step` is how many floors it is below
    the device's own.
    """

    failing: bool
    late_ms: float
    step: int
    preference: tuple[float, float]
    name: str


class _Timing(NamedTuple):
    expected_ms: float
    budget_ms: float
    demoted_above_ms: float
    source: str


def select(
    family: FamilyRecord,
    tier: Tier,
    profile: Profile,
    estimates: ClassEstimates,
    denied: Mapping[str, str] = MappingProxyType({}),
    tuning: Tuning = TUNING,
) -> Selection:
    """The variants to offer a device, best first, and the reason for leaving out each other one.

    `denied` gives the reason for each variant that this device must not get, even as a last resort.
    """
    floors, estimate = _floors(family, tier, profile), estimate_for(estimates, profile)
    ranked, over_budget, rejected = [], [], {}
    for variant in family.variants:
        name, metric = variant.signed.name, variant.signed.metric
        lowest, floor = floors[-1]
        if misfit := denied.get(name) or _misfit(variant, tier, profile):
            rejected[name] = misfit
            continue
        if not metric >= floor:
            rejected[name] = f"has {family.metric} {metric:.4g}, under the floor of tier {lowest}, {floor:.4g}"
            continue
        timing = _timing(variant, tier, profile, estimate, tuning)
        entry = _rank(variant, tier, floors, estimate, timing)
        if timing.expected_ms <= timing.demoted_above_ms * LAST_RESORT:
            ranked.append(entry)
            continue
        missed = f"misses the budget of {timing.budget_ms:g} ms at p95"
        reason = missed if estimate.ratios else over_latency(timing.expected_ms, timing.budget_ms)
        rejected[name] = f"{reason} ({timing.source})"
        if lab_guess_ms(variant.signed, profile.speed) <= timing.budget_ms * MAX_OVER_BUDGET:
            over_budget.append(entry)
    # Keep one variant that is over budget if no other works: only a trial can correct a wrong guess or forged reports.
    if over_budget and all(each.failing for each in ranked):
        ranked.append(min(over_budget, key=lambda each: (each.failing, each.name in estimate.measured, each)))
        del rejected[ranked[-1].name]
    choices = tuple(Choice(each.name, floors[each.step][0] if each.step else None) for each in sorted(ranked))
    return Selection(choices, rejected)


def explain_order(
    family: FamilyRecord, tier: Tier, profile: Profile, estimates: ClassEstimates, choices: Sequence[Choice]
) -> dict[str, str]:
    """For the choices that `select` made: why the first one leads, and why each other one is behind it."""
    floors, estimate = _floors(family, tier, profile), estimate_for(estimates, profile)
    variants = {each.signed.name: each for each in family.variants}
    timings = {each.variant: _timing(variants[each.variant], tier, profile, estimate, TUNING) for each in choices}
    entries = [_rank(variants[name], tier, floors, estimate, timing) for name, timing in timings.items()]
    reasons = {}
    for entry in entries:
        first, timing, flaws = entries[0], timings[entry.name], []
        if entry.failing:
            flaws.append("fails on nearly all such devices")
        if entry.late_ms:
            flaws.append(f"will probably miss the budget of {timing.budget_ms:g} ms at p95 ({timing.source})")
        if entry.step:
            flaws.append(f"is under the floor of tier {floors[0][0]}, and meets that of {floors[entry.step][0]}")
        if entry is first:
            strength = f"the highest {family.metric}" if tier.prefer == "best" else "the smallest download"
            reasons[entry.name] = (
                f"is the best that is left, though it {' and '.join(flaws)}"
                if flaws
                else f"has {strength} of those that fit and meet the floor of {floors[0][1]:.4g}"
            )
            continue
        if (entry.failing, entry.late_ms, entry.step) == (first.failing, first.late_ms, first.step):
            flaws.append(_less_preferred(variants[entry.name], variants[first.name], tier, family.metric))
        elif first.late_ms and entry.failing == first.failing and entry.late_ms > first.late_ms:
            flaws.append(f"is expected to be slower than {first.name}")
        reasons[entry.name] = " and ".join(flaws)
    return reasons


def _less_preferred(variant: VariantRecord, first: VariantRecord, tier: Tier, metric: str) -> str:
    larger = variant.download_bytes > first.download_bytes and f"is a larger download than {first.signed.name}"
    worse = variant.signed.metric < first.signed.metric and f"has a lower {metric} than {first.signed.name}"
    reason = (worse or larger) if tier.prefer == "best" else (larger or worse)
    return reason or f"ties with {first.signed.name}, which comes first by name"


def _rank(
    variant: VariantRecord, tier: Tier, floors: Sequence[tuple[str, float]], estimate: ClassEstimate, timing: _Timing
) -> _Ranked:
    name, metric, size = variant.signed.name, variant.signed.metric, variant.download_bytes
    late_ms = timing.expected_ms if timing.expected_ms > timing.demoted_above_ms else 0
    step = next(step for step, (_, floor) in enumerate(floors) if metric >= floor)
    preference = (-metric, size) if tier.prefer == "best" else (size, -metric)
    return _Ranked(name in estimate.failing, late_ms, step, preference, name)


def _timing(variant: VariantRecord, tier: Tier, profile: Profile, estimate: ClassEstimate, tuning: Tuning) -> _Timing:
    budget = profile.max_p95_ms or tier.max_p95_ms or math.inf
    margin, source = _margin(estimate, variant.signed.name, tuning)
    return _Timing(estimate.expected_ms(variant.signed, profile.speed), budget, budget * margin, source)


def _floors(family: FamilyRecord, tier: Tier, profile: Profile) -> list[tuple[str, float]]:
    """The tier's own floor, then each lower one that it may step down to."""
    rules = in_order(family.tiers)
    names = [rule.name for rule in rules]
    # A release made for other tiers than today's is read by its own rules.
    own = tier.name if tier.name in names else (tier_of(profile, rules) or rules[0]).name
    floors = [(own, family.floors[own])]
    for name in reversed(names[: names.index(own)]) if tier.fallback else ():
        if family.floors[name] < floors[-1][1]:
            floors.append((name, family.floors[name]))
    return floors


def _misfit(variant: VariantRecord, tier: Tier, profile: Profile) -> str | None:
    return (
        cannot_load(variant.signed, profile)
        or over_memory(variant.signed.peak_memory_bytes, profile.max_memory_mb or tier.max_memory_mb)
        or _over_tier_limits(variant, tier)
    )


def _over_tier_limits(variant: VariantRecord, tier: Tier) -> str | None:
    if tier.max_download_mb and variant.download_bytes > tier.max_download_mb * MB:
        return f"is a download of {variant.download_bytes / MB:.3g} MB, and the tier allows {tier.max_download_mb:g} MB"
    if tier.max_macs and variant.macs and variant.macs > tier.max_macs:
        return f"takes {variant.macs:,} multiply-adds, and the tier allows {tier.max_macs:,.0f}"
    return None


def _margin(estimate: ClassEstimate, variant: str, tuning: Tuning) -> tuple[float, str]:
    """The multiple of the budget above which a variant is demoted, and where its expected time comes from."""
    if variant in estimate.measured:
        return 1, "from trials on such devices"
    if estimate.ratios:
        return tuning.class_margin, "a guess from related trials"
    return tuning.lab_margin, "a guess from the speed class"
