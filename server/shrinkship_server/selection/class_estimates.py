"""Latency and failure estimates from trials, for each class of device: a chip at a speed class. No I/O.

Anyone can work out an estimate by asking for offers under different budgets, so it must show nothing of one trial.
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
# The steps that times are rounded to: four between each two budgets. With one, variants near a budget would tie.
_STEPS = [low * (high / low) ** (part / 4) for low, high in pairwise(BUDGET_STEPS) for part in range(4)]


class Tuning(NamedTuple):
    """How far selection trusts each kind of estimate. `python -m benchmarks.selection --fit` gives the values.

    A variant with `min_trials` timed trials in a class counts as measured, and is expected to take their `percentile`.
    Until then its time is a guess, so it keeps its rank up to a multiple of the budget: `lab_margin` in a class with no
    timings, and `class_margin` in one that has timings of other variants.
    """

    lab_margin: float = 1.15
    class_margin: float = 1.3
    min_trials: int = 5
    percentile: float = 50


TUNING = Tuning()


class ClassEstimate(NamedTuple):
    """What trials show about one class of device, by variant name.

    `ratios` has the field's p95 over the lab's guess. `measured` are the variants whose ratio comes from this very
    class and release, and `failing` those that fail in nearly all of their trials.
    """

    ratios: Mapping[str, float] = {}
    measured: frozenset[str] = frozenset()
    failing: frozenset[str] = frozenset()

    def expected_ms(self, variant: SignedVariant, speed: int) -> float:
        """The expected p95. A variant with too few timings gets the geometric mean of the others' ratios."""
        ratio = self.ratios.get(variant.name) or geometric_mean(self.ratios.values() or [1])
        return lab_guess_ms(variant, speed) * ratio


ClassEstimates = Mapping[tuple[str, int], ClassEstimate]


def lab_guess_ms(variant: SignedVariant, speed: int) -> float:
    """The p95 that the lab measured, scaled to a speed class."""
    # A record made by hand may give no time at all, and ratios divide by this.
    return max(variant.p95_ms * slowdown(speed, variant.lab_speed), 1e-6)


def estimate_classes(family: FamilyRecord, trials: ClassTrials, tuning: Tuning = TUNING) -> ClassEstimates:
    """Each class's estimate. Offers are public, so a class has none until it has enough trials to hide any one."""
    return {
        (chip, speed): _estimate(family, speed, by_variant, tuning)
        for (chip, speed), by_variant in trials.items()
        if sum(totals["reports"] for totals in by_variant.values()) >= MIN_REPORTS
    }


def with_earlier(estimates: ClassEstimates, earlier: ClassEstimates) -> ClassEstimates:
    """Fill in the classes that have no trials of this release with an earlier release's ratios, as guesses only."""
    return {**{key: ClassEstimate(estimate.ratios) for key, estimate in earlier.items()}, **estimates}


def estimate_for(estimates: ClassEstimates, profile: Profile) -> ClassEstimate:
    """A device's estimate. A rare chip gets that of all rare chips of its speed, as a guess, since they differ."""
    if profile.chip != OTHER and (own := estimates.get((profile.chip, profile.speed))):
        return own
    return estimates.get((OTHER, profile.speed), ClassEstimate())._replace(measured=frozenset())


def _estimate(family: FamilyRecord, speed: int, by_variant: Mapping[str, Totals], tuning: Tuning) -> ClassEstimate:
    ratios, failing = {}, set()
    for variant in (each.signed for each in family.variants if each.signed.name in by_variant):
        totals = by_variant[variant.name]
        histogram = histogram_of(totals)
        if histogram.sum() >= tuning.min_trials:
            ratios[variant.name] = _coarse(percentile_ms(histogram, tuning.percentile)) / lab_guess_ms(variant, speed)
        # The added trial counts as a success, so that it takes nine faults, and not one unlucky device.
        if sum(totals[f"verdict:{each}"] for each in _FAULTS) >= FAILING_SHARE * (totals["reports"] + 1):
            failing.add(variant.name)
    return ClassEstimate(ratios, frozenset(ratios), frozenset(failing))


def _coarse(ms: float) -> float:
    """`ms` rounded to the middle of its step, to hide one device's time. No budget that an app can state is crossed."""
    above = bisect_left(_STEPS, ms, 1, len(_STEPS) - 1)
    return geometric_mean(_STEPS[above - 1 : above + 1])
