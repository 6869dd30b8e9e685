"""Which values of one part of an output a trial bounds, and how often broken outputs would stay in those bounds."""

import functools
import itertools
import math
from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np
from scipy.special import expit, logit

from shrinkship_bridge.protocol.manifest import Bound, Check
from shrinkship_bridge.runtimes.inputs import Array

# Of a call's range. Integer kernels round differently from chip to chip; a wrong kernel is off by far more.
TOLERANCE = 0.15
MOST_LOG_ODDS = 0.7  # that a probability may move by, which is a factor of two
WIDE = 8  # values: with so many, one call shows the part's range
BLOCKS = 3  # that a call's values are cut into, so that bounds lie all over the output
FEWEST_BOUNDS, MOST_BOUNDS = 10, 96
FEWEST_GUESSES = 22  # calls, where a broken model may get each one right half of the time
BOUNDS_A_MISS, DISCRETE_BOUNDS_A_MISS = 10, 4  # a class number flips at a near tie, however sound the runtime
DECOYS, MOST_PASSING = 20_000, 2e-4
SPARE_MISSES = 5


class Proof(IntEnum):
    """What a check is shown to fail. Each includes those before it."""

    NONE = auto()
    CONSTANTS = auto()
    UNRELATED = auto()
    AMPLE = auto()  # a constant misses by several bounds, so it holds even if rare values are commoner than they seemed


@dataclass(frozen=True)
class Responses:
    """A part's `values` for the calls that a trial may make, with a row for each, and the `noise` in each value.

    `pool` has the values for all the inputs that were tried, and `real` those for real rows. `size` is the largest
    value in the whole of the output for those rows.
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
        """A few steps of a quantized output, or for floats what is too small to mean anything."""
        distinct = np.unique(self.pool.ravel()[:: self.pool.size // 2**16 + 1])
        step = np.diff(distinct).min() if len(distinct) >= 8 else 0
        # Runtimes approximate a sigmoid to about seven decimals, however small it is.
        return max(2.5 * float(step), 1e-5 * min(self.size, 1), 1e-6 if self.probabilities else 1e-30)


def margins(responses: Responses) -> Array:
    """For each value, how far a sound runtime may be from it for reasons other than its share of the range."""
    values, noise, pool = responses.values, responses.noise, responses.pool
    if responses.discrete:
        return np.full_like(values, np.ptp(pool))
    typical = np.sqrt(np.square(noise, dtype=float).mean(1, keepdims=True))
    margin: Array = np.maximum(3 * np.maximum(noise, typical), np.abs(values) / 256 + responses.resolution)
    if responses.probabilities:  # their errors are those of their logits
        odds, pooled = (logit(each.astype(float).clip(1e-7, 1 - 1e-7)) for each in (values, pool))
        reach = np.minimum(TOLERANCE * _ranges(odds, pooled), MOST_LOG_ODDS)
        margin = np.maximum(margin, np.maximum(expit(odds + reach) - values, values - expit(odds - reach)))
    return margin


def make_check(output: int, places: Array, responses: Responses) -> tuple[Check, Proof]:
    """The fewest calls' bounds that rule out the most. `places` are the part's flat positions in the output."""
    if responses.discrete:
        return _check(output, places, responses, np.where(responses.noise > 0, np.ptp(responses.pool), 0) + 0.4)
    least = margins(responses)
    checks = [_check(output, places, responses, np.maximum(least, TOLERANCE * responses.ranges))]
    # Beside one likely event, all the unlikely ones lie within a share of the range. Their odds still tell them apart.
    if checks[0][1] < Proof.AMPLE and responses.probabilities and responses.noise.any():
        checks.append(_check(output, places, responses, least))
    return max(checks, key=lambda each: each[1])


def _check(output: int, places: Array, responses: Responses, widths: Array) -> tuple[Check, Proof]:
    decoys, usual = _Decoys(responses), responses.pool.mean(0)
    guessable = responses.discrete or len(usual) <= 2
    bounds: list[Bound] = []
    best: tuple[tuple[Proof, bool, bool, float], Check] | None = None
    for call, (values, width) in enumerate(zip(responses.values, widths, strict=True)):
        added = [_bound(call, at, float(values[at]), float(width[at])) for at in _telling(values, width, usual)]
        if len(bounds) + len(added) > MOST_BOUNDS:
            break
        bounds += added
        decoys.add(added)
        constant_misses = _constant_misses(bounds)
        wanted = len(bounds) // (DISCRETE_BOUNDS_A_MISS if responses.discrete else BOUNDS_A_MISS)
        proof, misses = max((_proof(decoys, constant_misses, each), each) for each in range(wanted + 1))
        enough = len(bounds) >= FEWEST_BOUNDS and (call + 1 >= FEWEST_GUESSES or not guessable or proof is Proof.NONE)
        # To some models all inputs look alike. More bounds are then worth their bytes only for a tenfold gain.
        other_inputs = decoys.passing(misses)[1]
        merits = proof, misses > 0, enough, int(-math.log10(other_inputs)) if other_inputs else math.inf
        if best is None or merits > best[0]:
            placed = (Bound(each.call, int(places[each.index]), each.low, each.high) for each in bounds)
            best = merits, Check(output, misses, tuple(placed))
        if merits == (Proof.AMPLE, True, True, math.inf):
            break
    assert best is not None
    return best[1], best[0][0]


def _proof(decoys: "_Decoys", constant_misses: int, misses: int) -> Proof:
    if constant_misses <= misses:
        return Proof.NONE
    if decoys.passing(misses)[0] > MOST_PASSING:
        return Proof.CONSTANTS
    return Proof.AMPLE if constant_misses >= misses + SPARE_MISSES else Proof.UNRELATED


def _ranges(values: Array, pool: Array) -> Array:
    """Logits may each have an offset of their own, so where a call has enough values, only those count."""
    if values.shape[1] < WIDE:
        return np.full((len(values), 1), np.ptp(pool))
    ranges: Array = np.maximum(np.ptp(values, 1, keepdims=True), np.median(np.ptp(pool, 1)) / 2)
    return ranges


def _telling(values: Array, width: Array, usual: Array) -> list[int]:
    """The places that stand out in this call, and those that stand out from what is `usual` in their place."""
    found: list[int] = []
    for lead in (values - np.median(values), values - usual - np.median(values - usual)):
        starts = np.linspace(0, len(lead), min(BLOCKS, max(len(lead) // 3, 1)) + 1).astype(int)
        sides = []
        for excess in (lead / width, -lead / width):
            tops = [int(start + excess[start:end].argmax()) for start, end in itertools.pairwise(starts)]
            sides.append((sorted(tops, key=lambda at: -excess[at]), sum(excess[at] > 1 for at in tops)))
        # As many low values as high ones, so that no constant is near most of them.
        count = max(*(telling for _, telling in sides), int(not found))
        found += [at for tops, _ in sides for at in tops[:count]]
    return list(dict.fromkeys(found))


def _bound(call: int, index: int, value: float, width: float) -> Bound:
    """Rounded outwards to the digits that matter, since each device downloads them."""
    digits = 1 - math.floor(math.log10(width))
    low, high = math.floor((value - width) * 10.0**digits), math.ceil((value + width) * 10.0**digits)
    return Bound(call, index, float(f"{low}e{-digits}"), float(f"{high}e{-digits}"))


def _constant_misses(bounds: list[Bound]) -> int:
    """The fewest bounds that an output of one value all over would miss, whatever the value."""
    return min(sum(not other.low <= each.low <= other.high for other in bounds) for each in bounds)


class _Decoys:
    """Counts the bounds that broken outputs miss. They are made of the model's own values, which is the hardest case.

    An unrelated output is another call's values, or this call's own, moved to other places. A model that ignores or
    garbles its input gives other calls' values in their places: another's each time, always the same one's, or a
    real row's.
    """

    def __init__(self, responses: Responses) -> None:
        self._responses, self._random = responses, np.random.default_rng(0)
        self._misses = np.zeros((5, DECOYS), int)

    def add(self, bounds: list[Bound]) -> None:
        """One call's bounds."""
        pool, own = self._responses.pool, self._responses.values[bounds[0].call]
        places, low, high = (np.array([getattr(each, key) for each in bounds]) for key in ("index", "low", "high"))
        others, stuck = self._random.integers(len(pool), size=(DECOYS, 1)), np.arange(DECOYS)[:, None] % len(pool)
        moved = (places + self._random.integers(len(own), size=(DECOYS, 1))) % len(own)
        shuffled = own[moved] if len(own) >= WIDE else pool[others, moved]
        real = self._responses.real[self._random.integers(len(self._responses.real), size=(DECOYS, 1)), places]
        values = np.stack([pool[others, moved], shuffled, pool[others, places], pool[stuck, places], real])
        self._misses += ((values < low) | (values > high)).sum(2)

    def passing(self, misses: int) -> tuple[float, float]:
        """The share of the unrelated outputs that pass, and of those for other inputs."""
        shares = (self._misses <= misses).mean(1)
        return float(shares[:2].max()), float(shares[2:].max())
