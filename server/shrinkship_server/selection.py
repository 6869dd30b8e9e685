"""Which of a release's variants a device should try, in what order, and why not the others. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from shrinkship_bridge.fit import cannot_load, over_latency, over_memory
from shrinkship_bridge.offer import Choice
from shrinkship_bridge.profile import Profile
from shrinkship_bridge.speed import slowdown
from shrinkship_bridge.wire import MB
from shrinkship_registry.records import FamilyRecord, VariantRecord
from shrinkship_registry.tiers import Tier, check_tiers, tier_of

# Scaling a lab timing by a probe often misses by tens of percent, so a guess rules a variant out only beyond this.
GUESS_SLACK = 1.5

Timings = Mapping[tuple[str, str, int], float]


class Selection(NamedTuple):
    choices: tuple[Choice, ...]
    rejected: dict[str, str]


def select(family: FamilyRecord, tier: Tier, profile: Profile, timings: Timings) -> Selection:
    """`timings` has the p95 that field trials found, by (variant, chip, speed class)."""
    floors = _floors(family, tier, profile)
    ranked, rejected = [], {}
    for variant in family.variants:
        name, metric = variant.signed.name, variant.signed.metric
        step = next((step for step, (_, floor) in enumerate(floors) if metric >= floor), None)
        if misfit := _misfit(variant, tier, profile, timings):
            rejected[name] = misfit
        elif step is None:
            lowest, floor = floors[-1]
            rejected[name] = f"has {family.metric} {metric:.4g}, under the floor of tier {lowest}, {floor:.4g}"
        else:
            size = variant.download_bytes
            ranked.append((step, (-metric, size) if tier.prefer == "best" else (size, -metric), name))
    choices = tuple(Choice(name, floors[step][0] if step else None) for step, _, name in sorted(ranked))
    return Selection(choices, rejected)


def _floors(family: FamilyRecord, tier: Tier, profile: Profile) -> list[tuple[str, float]]:
    """The tier's own floor, then each lower one that it may step down to."""
    rules = check_tiers(family.tiers)
    names = [rule.name for rule in rules]
    # A release made for other tiers than today's is read by its own rules.
    own = tier.name if tier.name in names else (tier_of(profile, rules) or rules[0]).name
    floors = [(own, family.floors[own])]
    for name in reversed(names[: names.index(own)]) if tier.fallback else ():
        if family.floors[name] < floors[-1][1]:
            floors.append((name, family.floors[name]))
    return floors


def _misfit(variant: VariantRecord, tier: Tier, profile: Profile, timings: Timings) -> str | None:
    return (
        cannot_load(variant.signed, profile)
        or over_memory(variant.signed.peak_memory_bytes, profile.max_memory_mb or tier.max_memory_mb)
        or _over_tier_limits(variant, tier)
        or _too_slow(variant, profile, profile.max_p95_ms or tier.max_p95_ms, timings)
    )


def _over_tier_limits(variant: VariantRecord, tier: Tier) -> str | None:
    if tier.max_download_mb and variant.download_bytes > tier.max_download_mb * MB:
        return f"is a download of {variant.download_bytes / MB:.3g} MB, and the tier allows {tier.max_download_mb:g} MB"
    if tier.max_macs and variant.macs and variant.macs > tier.max_macs:
        return f"takes {variant.macs:,} multiply-adds, and the tier allows {tier.max_macs:,.0f}"
    return None


def _too_slow(variant: VariantRecord, profile: Profile, budget: float | None, timings: Timings) -> str | None:
    signed = variant.signed
    if measured := timings.get((signed.name, profile.chip, profile.speed)):
        over = over_latency(measured, budget)
        return over and f"{over} (from trials on such devices)"
    guess = signed.p95_ms * slowdown(profile.speed, signed.lab_speed)
    if budget is not None and guess > budget * GUESS_SLACK:
        return f"{over_latency(guess, budget)} (a guess from the speed class)"
    return None
