"""Which of a release's variants a device should try, in what order, and why not the others. No I/O."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from shrinkship_bridge.fit import cannot_load, over_latency, over_memory
from shrinkship_bridge.offer import Choice
from shrinkship_bridge.profile import Profile
from shrinkship_bridge.wire import MB
from shrinkship_registry.records import FamilyRecord, VariantRecord
from shrinkship_registry.tiers import Tier, check_tiers, tier_of
from shrinkship_server.learning import TUNING, Lesson, Lessons, Tuning, lab_guess_ms, lesson_for

# Devices of one class differ, so a variant stays as a last resort up to this far past the point where it sinks.
LAST_RESORT = 1.15
# A lab guess this many times the budget is not worth a download, even for a device that has nothing else.
HOPELESS = 4


class Selection(NamedTuple):
    choices: tuple[Choice, ...]
    rejected: dict[str, str]


class _Ranked(NamedTuple):
    """Sorts best first. `late_ms` is the expected p95 of a variant that will probably miss the budget, or else 0."""

    failing: bool
    late_ms: float
    step: int
    preference: tuple[float, float]
    name: str


def select(
    family: FamilyRecord,
    tier: Tier,
    profile: Profile,
    lessons: Lessons,
    denied: Mapping[str, str] = MappingProxyType({}),
    tuning: Tuning = TUNING,
) -> Selection:
    """`denied` gives the reason for each variant that this device must not get, even as a last resort."""
    floors, lesson = _floors(family, tier, profile), lesson_for(lessons, profile)
    budget = profile.max_p95_ms or tier.max_p95_ms or math.inf
    ranked, spares, rejected = [], [], {}
    for variant in family.variants:
        name, metric, size = variant.signed.name, variant.signed.metric, variant.download_bytes
        step = next((step for step, (_, floor) in enumerate(floors) if metric >= floor), None)
        if misfit := denied.get(name) or _misfit(variant, tier, profile):
            rejected[name] = misfit
            continue
        if step is None:
            lowest, floor = floors[-1]
            rejected[name] = f"has {family.metric} {metric:.4g}, under the floor of tier {lowest}, {floor:.4g}"
            continue
        expected = lesson.expected_ms(variant.signed, profile.speed)
        doubt, source = _doubt(lesson, name, tuning)
        preference = (-metric, size) if tier.prefer == "best" else (size, -metric)
        entry = _Ranked(name in lesson.failing, expected if expected > budget * doubt else 0, step, preference, name)
        if expected <= budget * doubt * LAST_RESORT:
            ranked.append(entry)
            continue
        # Offers are public, and a time from trials may be a single device's.
        reason = f"misses the budget of {budget:g} ms at p95" if lesson.ratios else over_latency(expected, budget)
        rejected[name] = f"{reason} ({source})"
        if lab_guess_ms(variant.signed, profile.speed) <= budget * HOPELESS:
            spares.append(entry)
    # Guesses can be wrong and reports forged, and only a trial can correct either.
    if spares and all(each.failing for each in ranked):
        ranked.append(min(spares, key=lambda each: (each.failing, each.name in lesson.settled, each)))
        del rejected[ranked[-1].name]
    choices = tuple(Choice(each.name, floors[each.step][0] if each.step else None) for each in sorted(ranked))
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


def _doubt(lesson: Lesson, variant: str, tuning: Tuning) -> tuple[float, str]:
    """How far over the budget an expected time may be before the variant sinks, and where that time comes from."""
    if variant in lesson.settled:
        return 1, "from trials on such devices"
    if lesson.ratios:
        return tuning.class_doubt, "a guess from related trials"
    return tuning.lab_doubt, "a guess from the speed class"
