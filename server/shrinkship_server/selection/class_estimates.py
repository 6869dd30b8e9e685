"""What trials teach about each class of device, which is a chip at a speed class. No I/O.

Anyone can work out a lesson by asking for offers under different budgets, so a lesson holds nothing about one trial.
"""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import pairwise
from statistics import geometric_mean
from typing import NamedTuple

from shrinkship_bridge.protocol.manifest import SignedVariant
from shrinkship_bridge.protocol.profile import BUDGET_STEPS, Profile
from shrinkship_bridge.runtimes.speed import slowdown
from shrinkship_registry.field.cells import MIN_REPORTS, OTHER, ClassTrials, Totals, histogram_of, percentile_ms
from shrinkship_registry.records import FamilyRecord

FAILING_SHARE = 0.9
_FAULTS = ("memory", "wrong_output", "load_failed", "crashed")
# Four to each gap between budgets. With whole gaps, variants that are near the budget tie, and the slower may lead.
_STEPS = [low * (high / low) ** (part / 4) for low, high in pairwise(BUDGET_STEPS) for part in range(4)]


class Tuning(NamedTuple):
    """The doubts and the percentile come from `python -m benchmarks.selection --fit`.

    A variant is settled by `settling_trials`, and is then expected to take their `percentile`. Until then it keeps its
    rank up to a multiple of the budget: `lab_doubt` in a class that has taught nothing, and otherwise `class_doubt`.
    """

    lab_doubt: float = 1.15
    class_doubt: float = 1.3
    settling_trials: int = 5
    percentile: float = 50


TUNING = Tuning()


class Lesson(NamedTuple):
    """`ratios` has the field's p95 over the lab's guess, for each variant that was timed often enough."""

    ratios: Mapping[str, float] = {}
    settled: frozenset[str] = frozenset()
    failing: frozenset[str] = frozenset()

    def expected_ms(self, variant: SignedVariant, speed: int) -> float:
        """A variant that too few have timed is taken to miss its guess as the others did."""
        ratio = self.ratios.get(variant.name) or geometric_mean(self.ratios.values() or [1])
        return lab_guess_ms(variant, speed) * ratio


Lessons = Mapping[tuple[str, int], Lesson]


def lab_guess_ms(variant: SignedVariant, speed: int) -> float:
    # A record made by hand may give no time at all, and ratios divide by this.
    return max(variant.p95_ms * slowdown(speed, variant.lab_speed), 1e-6)


def learn(family: FamilyRecord, trials: ClassTrials, tuning: Tuning = TUNING) -> Lessons:
    """Offers are public, so a class teaches nothing until its trials are too many to show one device."""
    return {
        (chip, speed): _lesson(family, speed, by_variant, tuning)
        for (chip, speed), by_variant in trials.items()
        if sum(totals["reports"] for totals in by_variant.values()) >= MIN_REPORTS
    }


def with_earlier(lessons: Lessons, earlier: Lessons) -> Lessons:
    """An earlier release's trials improve the guess for a class that has not tried this one. They settle nothing."""
    return {**{key: Lesson(lesson.ratios) for key, lesson in earlier.items()}, **lessons}


def lesson_for(lessons: Lessons, profile: Profile) -> Lesson:
    """A rare chip borrows from all the rare chips of its speed. They differ, so that settles nothing either."""
    if profile.chip != OTHER and (own := lessons.get((profile.chip, profile.speed))):
        return own
    return lessons.get((OTHER, profile.speed), Lesson())._replace(settled=frozenset())


def _lesson(family: FamilyRecord, speed: int, by_variant: Mapping[str, Totals], tuning: Tuning) -> Lesson:
    ratios, failing = {}, set()
    for variant in (each.signed for each in family.variants if each.signed.name in by_variant):
        totals = by_variant[variant.name]
        histogram = histogram_of(totals)
        if histogram.sum() >= tuning.settling_trials:
            ratios[variant.name] = _coarse(percentile_ms(histogram, tuning.percentile)) / lab_guess_ms(variant, speed)
        # One success is granted, so that it takes nine faults, and not one unlucky device.
        if sum(totals[f"verdict:{each}"] for each in _FAULTS) >= FAILING_SHARE * (totals["reports"] + 1):
            failing.add(variant.name)
    return Lesson(ratios, frozenset(ratios), frozenset(failing))


def _coarse(ms: float) -> float:
    """The middle of the step that holds `ms`. It compares with any budget that an app can state as `ms` does."""
    above = bisect_left(_STEPS, ms, 1, len(_STEPS) - 1)
    return geometric_mean(_STEPS[above - 1 : above + 1])
