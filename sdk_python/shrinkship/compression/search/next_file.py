"""Which file to try next for a tier. No I/O."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

from shrinkship.compression.search.forecast import Goal
from shrinkship.compression.variants.choose import Candidate, TierTarget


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


def first_passing(
    options: Sequence[float], passes: Callable[[float], bool], may_try: Callable[[], bool]
) -> float | None:
    """The first of the rising `options` that passes, by bisection, or None if none does.

    Once `may_try` says no, the answer errs high: the lowest option that has passed so far, or else the last option.
    """
    low, high = 0, len(options)
    while low < high:
        if not may_try():
            return options[min(high, len(options) - 1)]
        middle = (low + high) // 2
        low, high = (low, middle) if passes(options[middle]) else (middle + 1, high)
    return options[low] if low < len(options) else None
