"""Chooses the bounds that a trial puts on one part of an output, and estimates how often broken outputs pass them."""

import functools
import itertools
import math
from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np
from scipy.special import expit, logit

from shrinkship_bridge.protocol.manifest import Bound, Check
from shrinkship_bridge.runtimes.inputs import Array

# A bound's half-width, as a share of the range of a call's values. Integer kernels round differently from chip to chip;
# a wrong kernel is off by far more.
TOLERANCE = 0.15
MAX_LOG_ODDS_SHIFT = 0.7  # how far a probability's log-odds may move: a factor of two in the odds
MIN_VALUES_FOR_RANGE = 8  # a call with fewer values does not show the part's range
BLOCKS = 3  # a call's values are cut into this many blocks, so that bounds lie all over the output
MIN_BOUNDS, MAX_BOUNDS = 10, 96
MIN_CALLS_IF_GUESSABLE = 22  # for outputs that a broken model may get right half of the time by chance
# One miss is allowed for this many bounds. Discrete outputs get more misses, since a class number flips at a near tie
# even on a correct runtime.
BOUNDS_PER_MISS, DISCRETE_BOUNDS_PER_MISS = 10, 4
SIMULATED_FAULTS, MAX_FALSE_PASS_RATE = 20_000, 2e-4
SPARE_MISSES = 5  # how many more bounds than allowed a constant must miss, for `Strength.ROBUST`


class Strength(IntEnum):
    """Which broken outputs a check is shown to reject. Each level includes those before it."""

    NONE = auto()
    REJECTS_CONSTANTS = auto()
    REJECTS_UNRELATED = auto()
    # Constants fail with misses to spare, in case rare values are commoner than they were in the probes.
    ROBUST = auto()


@dataclass(frozen=True)
class PartValues:
    """The values of one part of an output, flattened, with a row for each call.

    Attributes:
        values: For the calls that a trial may make.
        noise: How far rounding may move each of `values`.
        pool: For all the synthetic inputs that were tried.
        real: For real rows.
        size: The largest magnitude in the whole output for the real rows.
        discrete: Whether the part holds class numbers or a mask.
    """

    values: Array
    noise: Array
    pool: Array
    real: Array
    size: float
    discrete: bool

    @property
    def probabilities(self) -> bool:
        return bool(self.pool.min() >= 0 and self.pool.max() <= 1)

    @functools.cached_property
    def ranges(self) -> Array:
        """For each call, the range that its tolerance is a share of."""
        return _ranges(self.values, self.pool)

    @functools.cached_property
    def resolution(self) -> float:
        """The smallest difference that counts: a few steps of a quantized output, or a tiny one for floats."""
        distinct = np.unique(self.pool.ravel()[:: self.pool.size // 2**16 + 1])
        step = np.diff(distinct).min() if len(distinct) >= 8 else 0
        # Runtimes approximate a sigmoid to about seven decimals, however small it is.
        return max(2.5 * float(step), 1e-5 * min(self.size, 1), 1e-6 if self.probabilities else 1e-30)


def margins(part_values: PartValues) -> Array:
    """For each value, how far a correct runtime may be from it through rounding, whatever `TOLERANCE` allows."""
    values, noise, pool = part_values.values, part_values.noise, part_values.pool
    if part_values.discrete:
        return np.full_like(values, np.ptp(pool))
    typical = np.sqrt(np.square(noise, dtype=float).mean(1, keepdims=True))
    margin: Array = np.maximum(3 * np.maximum(noise, typical), np.abs(values) / 256 + part_values.resolution)
    if part_values.probabilities:  # a probability's error comes from its logit's, so bound that
        odds, pooled = (logit(each.astype(float).clip(1e-7, 1 - 1e-7)) for each in (values, pool))
        shift = np.minimum(TOLERANCE * _ranges(odds, pooled), MAX_LOG_ODDS_SHIFT)
        margin = np.maximum(margin, np.maximum(expit(odds + shift) - values, values - expit(odds - shift)))
    return margin


def make_check(output: int, indices: Array, part_values: PartValues) -> tuple[Check, Strength]:
    """The strongest check of a part, in the fewest calls. `indices` are the part's flat positions in the output."""
    if part_values.discrete:
        return _check(output, indices, part_values, np.where(part_values.noise > 0, np.ptp(part_values.pool), 0) + 0.4)
    min_widths = margins(part_values)
    checks = [_check(output, indices, part_values, np.maximum(min_widths, TOLERANCE * part_values.ranges))]
    # Next to one large probability, all the small ones lie within `TOLERANCE` of each other. Bounds on their log-odds
    # still tell them apart.
    if checks[0][1] < Strength.ROBUST and part_values.probabilities and part_values.noise.any():
        checks.append(_check(output, indices, part_values, min_widths))
    return max(checks, key=lambda each: each[1])


def _check(output: int, indices: Array, part_values: PartValues, widths: Array) -> tuple[Check, Strength]:
    """Add one call's bounds at a time, with these half-`widths`, and return the best check found on the way."""
    faults, mean = _SimulatedFaults(part_values), part_values.pool.mean(0)
    guessable = part_values.discrete or len(mean) <= 2
    bounds: list[Bound] = []
    best: tuple[tuple[Strength, bool, bool, float], Check] | None = None
    for call, (values, width) in enumerate(zip(part_values.values, widths, strict=True)):
        added = [
            _bound(call, at, float(values[at]), float(width[at])) for at in _distinctive_indices(values, width, mean)
        ]
        if len(bounds) + len(added) > MAX_BOUNDS:
            break
        bounds += added
        faults.add(added)
        constant_misses = _constant_misses(bounds)
        max_misses = len(bounds) // (DISCRETE_BOUNDS_PER_MISS if part_values.discrete else BOUNDS_PER_MISS)
        strength, misses = max((_strength(faults, constant_misses, each), each) for each in range(max_misses + 1))
        enough = len(bounds) >= MIN_BOUNDS and (
            call + 1 >= MIN_CALLS_IF_GUESSABLE or not guessable or strength is Strength.NONE
        )
        # Some models give nearly the same output for every input, so outputs for other inputs may always pass. More
        # bounds enlarge the manifest, so they are kept only if they cut that rate by a power of ten.
        other_inputs = faults.pass_rates(misses)[1]
        rank = strength, misses > 0, enough, int(-math.log10(other_inputs)) if other_inputs else math.inf
        if best is None or rank > best[0]:
            placed = (Bound(each.call, int(indices[each.index]), each.low, each.high) for each in bounds)
            best = rank, Check(output, misses, tuple(placed))
        if rank == (Strength.ROBUST, True, True, math.inf):
            break
    assert best is not None
    return best[1], best[0][0]


def _strength(faults: "_SimulatedFaults", constant_misses: int, misses: int) -> Strength:
    if constant_misses <= misses:
        return Strength.NONE
    if faults.pass_rates(misses)[0] > MAX_FALSE_PASS_RATE:
        return Strength.REJECTS_CONSTANTS
    return Strength.ROBUST if constant_misses >= misses + SPARE_MISSES else Strength.REJECTS_UNRELATED


def _ranges(values: Array, pool: Array) -> Array:
    """For each call, the range of its values, or that of the whole `pool` if a call has too few.

    Each call's logits may have an offset of their own, which would inflate a range taken over several calls.
    """
    if values.shape[1] < MIN_VALUES_FOR_RANGE:
        return np.full((len(values), 1), np.ptp(pool))
    ranges: Array = np.maximum(np.ptp(values, 1, keepdims=True), np.median(np.ptp(pool, 1)) / 2)
    return ranges


def _distinctive_indices(values: Array, width: Array, mean: Array) -> list[int]:
    """The indices to bound in one call: values far from the call's median, or from the `mean` at their index."""
    found: list[int] = []
    for residual in (values - np.median(values), values - mean - np.median(values - mean)):
        starts = np.linspace(0, len(residual), min(BLOCKS, max(len(residual) // 3, 1)) + 1).astype(int)
        sides = []
        for excess in (residual / width, -residual / width):
            tops = [int(start + excess[start:end].argmax()) for start, end in itertools.pairwise(starts)]
            sides.append((sorted(tops, key=lambda at: -excess[at]), sum(excess[at] > 1 for at in tops)))
        # As many low values as high ones, so that no constant is near most of them.
        count = max(*(outliers for _, outliers in sides), int(not found))
        found += [at for tops, _ in sides for at in tops[:count]]
    return list(dict.fromkeys(found))


def _bound(call: int, index: int, value: float, width: float) -> Bound:
    """The bound `value` ± `width`, rounded outwards to few digits, since every device downloads it."""
    digits = 1 - math.floor(math.log10(width))
    low, high = math.floor((value - width) * 10.0**digits), math.ceil((value + width) * 10.0**digits)
    return Bound(call, index, float(f"{low}e{-digits}"), float(f"{high}e{-digits}"))


def _constant_misses(bounds: list[Bound]) -> int:
    """The fewest bounds that a constant output would miss, whatever its value."""
    return min(sum(not other.low <= each.low <= other.high for other in bounds) for each in bounds)


class _SimulatedFaults:
    """Counts the bounds that simulated broken outputs miss.

    They are made of the model's own values, which is the hardest case to detect. Two kinds are unrelated outputs:
    another call's values, or this call's own, shifted to other indices. Three kinds stand for a model that ignores or
    garbles its input, and have values at the right indices: from a random call, from always the same call, or from a
    real row.
    """

    def __init__(self, part_values: PartValues) -> None:
        self._part_values, self._random = part_values, np.random.default_rng(0)
        self._misses = np.zeros((5, SIMULATED_FAULTS), int)

    def add(self, bounds: list[Bound]) -> None:
        """Count the misses of one more call's bounds."""
        pool, own = self._part_values.pool, self._part_values.values[bounds[0].call]
        indices, low, high = (np.array([getattr(each, key) for each in bounds]) for key in ("index", "low", "high"))
        others, stuck = (
            self._random.integers(len(pool), size=(SIMULATED_FAULTS, 1)),
            np.arange(SIMULATED_FAULTS)[:, None] % len(pool),
        )
        moved = (indices + self._random.integers(len(own), size=(SIMULATED_FAULTS, 1))) % len(own)
        shuffled = own[moved] if len(own) >= MIN_VALUES_FOR_RANGE else pool[others, moved]
        real = self._part_values.real[
            self._random.integers(len(self._part_values.real), size=(SIMULATED_FAULTS, 1)), indices
        ]
        values = np.stack([pool[others, moved], shuffled, pool[others, indices], pool[stuck, indices], real])
        self._misses += ((values < low) | (values > high)).sum(2)

    def pass_rates(self, misses: int) -> tuple[float, float]:
        """The shares that pass with `misses` allowed: of unrelated outputs, and of outputs for other inputs."""
        shares = (self._misses <= misses).mean(1)
        return float(shares[:2].max()), float(shares[2:].max())
