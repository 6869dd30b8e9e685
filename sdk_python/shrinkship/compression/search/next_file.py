"""Which file to try next for a tier. No I/O."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

from shrinkship.compression.search.forecast import Goal
from shrinkship.compression.variants.choose import Candidate, TierTarget


class Next(Enum):
    """Where the making of files for a tier goes from here."""

    WIDER_NUMBERS = auto()
    ANOTHER_STUDENT = auto()
    A_CHEAPER_STUDENT = auto()
    STOP = auto()


def what_next(
    target: TierTarget, goal: Goal, made: Candidate | None, *, served: bool, trained: bool, out_of_time: bool
) -> Next:
    """After one more try. `made` is None if it gave no file, and came from the teacher itself unless `trained`."""
    if served:
        return Next.STOP
    if made and target.meets_floor(made):  # and so is over a budget
        return Next.A_CHEAPER_STUDENT
    if trained:
        return Next.ANOTHER_STUDENT if out_of_time else Next.WIDER_NUMBERS
    # The teacher is the last resort, so it goes on whatever the time, unless the floor is well over it.
    return Next.STOP if made and target.floor > goal.teacher + goal.noise else Next.WIDER_NUMBERS


def fewest(options: Sequence[float], passes: Callable[[float], bool], may_try: Callable[[], bool]) -> float | None:
    """The first of the rising `options` that passes, by bisection. Cut short, the least that has, or the last."""
    low, high = 0, len(options)
    while low < high:
        if not may_try():
            return options[min(high, len(options) - 1)]
        middle = (low + high) // 2
        low, high = (low, middle) if passes(options[middle]) else (middle + 1, high)
    return options[low] if low < len(options) else None
