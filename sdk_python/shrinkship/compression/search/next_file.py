"""Which file to try next for a tier. No I/O."""

import math
from collections.abc import Mapping
from enum import Enum, auto

from shrinkship.compression.search.forecast import Goal
from shrinkship.compression.variants.choose import Candidate, TierTarget

FIRST_BITS, FEWEST_BITS = 2.2, 1.2  # a DEFLATE code takes a bit or more, so fewer would save little
# As factors on the bits.
STRIDE, RESOLUTION = 1.3, 1.05
MARGIN = 1.1  # about a quarter less loss from rounding


class Next(Enum):
    """What to try after a file, for the same tier."""

    HIGHER_PRECISION = auto()
    ANOTHER_STUDENT = auto()
    A_CHEAPER_STUDENT = auto()
    STOP = auto()


def what_next(
    target: TierTarget, goal: Goal, candidate: Candidate | None, *, served: bool, trained: bool, out_of_time: bool
) -> Next:
    """What follows a try at a file. `candidate` is None if the try gave no file.

    `served` says that the tier now has a file. `trained` says that its student was trained for a grid.
    """
    if served:
        return Next.STOP
    if candidate and target.meets_floor(candidate):  # and so is over a budget
        return Next.A_CHEAPER_STUDENT
    if trained:
        return Next.ANOTHER_STUDENT if out_of_time else Next.HIGHER_PRECISION
    # A float network is the last resort, so its tries ignore the time, unless the floor is well over the teacher.
    return Next.STOP if candidate and target.floor > goal.teacher + goal.noise else Next.HIGHER_PRECISION


def bits_to_try(tried: Mapping[float, float], goal: Goal) -> float | None:
    """The next grid to score, given the metric on those `tried`. None once the fewest bits are known."""
    if not tried:
        return FIRST_BITS
    if (high := min(_with_margin(tried, goal), default=None)) is None:
        finest = max(tried)
        return None if finest == 8 else min(round(finest * (MARGIN if tried[finest] >= goal.floor else STRIDE), 2), 8)
    if (low := max((bits for bits in tried if bits < high), default=None)) is None:
        return None if high == FEWEST_BITS else max(round(high / STRIDE, 2), FEWEST_BITS)
    return round(math.sqrt(low * high), 2) if high > RESOLUTION * low else None


def fewest_bits(tried: Mapping[float, float], goal: Goal) -> float:
    """The coarsest grid that meets the floor with a margin, or failing that without one, or else the finest of all."""
    return min(_with_margin(tried, goal) or [bits for bits in tried if tried[bits] >= goal.floor], default=8)


def _with_margin(tried: Mapping[float, float], goal: Goal) -> list[float]:
    """The grids that reach the aim, or reach the floor with more bits than another that does.

    Asking for the aim alone would double the bits of a student whose own metric is only one row of `val` over it.
    """
    over_floor = [bits for bits, metric in tried.items() if metric >= goal.floor]
    return [bits for bits in over_floor if tried[bits] >= goal.aim or bits >= round(MARGIN * min(over_floor), 2)]
