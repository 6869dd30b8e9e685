"""Which step the search takes next with a teacher that is too large to train again. No I/O.

It cuts while the student has metric to spare, and trains while it has none. If training will not bring a student back
to the floor, it returns to the last one that held, and cuts less.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from shrinkship.compression.search.forecast import Goal, Progress
from shrinkship.compression.search.resume import Checkpoint

CUT = 0.75  # the share of the cost that a cut keeps
SMALLEST_CUT = 0.95
SPARE_SHARE = 0.3  # of the drop that the floor allows is kept for rounding
USUAL_BITS = 2  # that a weight needs when rounding may use the whole drop. Each further bit quarters the loss
COST_EXPONENT = 0.15  # so that of two downloads of about one size, the faster model wins


class Step(NamedTuple):
    """Cut a checkpoint to this share of its cost or, at 1, train it."""

    checkpoint: int
    kept: float


def next_step(checkpoints: Sequence[Progress], goal: Goal, cycles_left: float) -> Step | None:
    """None once two cuts of the teacher, `checkpoints[0]`, have failed. `cycles_left` is the time left for training."""
    index, last = len(checkpoints) - 1, checkpoints[-1]
    passing = [at for at, each in enumerate(checkpoints) if each.metric >= wanted_before_cut(goal)]
    held = min(reversed(passing), key=lambda at: checkpoints[at].cost, default=0)
    # Each cut that had to be given up makes the next one half as deep, unless only a higher floor gave it up.
    pairs = itertools.pairwise(checkpoints)
    given_up = sum(after.cost > before.cost and before.metric < goal.aim for before, after in pairs)
    if held == index or checkpoints[held].cost < last.cost:
        return Step(held, _cut(given_up) if cycles_left >= 1.5 or not held else 1)
    if _will_not_recover(checkpoints, goal, cycles_left):
        if given_up and not held:
            return None
        is_gentler = checkpoints[held].cost * _cut(given_up + 1) > last.cost * 1.01
        if cycles_left >= 1.5 and is_gentler:
            return Step(held, _cut(given_up + 1))
        return Step(held or index, 1)
    return Step(index, 1)


def wanted_before_cut(goal: Goal) -> float:
    return max(goal.floor + SPARE_SHARE * max(goal.teacher - goal.floor, 0), goal.aim)


def by_likely_size(checkpoints: Sequence[Checkpoint], goal: Goal) -> list[int]:
    """The float checkpoints that reach the floor, and the teacher, by their forecast download: the smallest first."""
    reaching = [at for at, each in enumerate(checkpoints) if each.float_weights and each.progress.metric >= goal.floor]
    return sorted({0, *reaching}, key=lambda at: (likely_size(checkpoints[at], goal), -at))


def likely_size(checkpoint: Checkpoint, goal: Goal) -> float:
    """A figure that grows with the download, once the checkpoint is rounded as coarsely as its spare metric allows."""
    drop = max(goal.teacher - goal.floor, goal.noise / 4, 1e-9)
    spare = min(max(checkpoint.progress.metric - goal.aim, drop / 256), 2 * drop)
    bits = USUAL_BITS + math.log2(drop / spare) / 2
    return checkpoint.float_weights * bits * math.pow(checkpoint.progress.cost, COST_EXPONENT)


def _cut(given_up: int) -> float:
    return min(math.pow(CUT, 0.5**given_up), SMALLEST_CUT)


def _will_not_recover(checkpoints: Sequence[Progress], goal: Goal, cycles_left: float) -> bool:
    """Whether the last student has been trained, and at that pace will end well under the aim."""
    same = [each for each in checkpoints[1:] if each.cost == checkpoints[-1].cost]
    if len(same) < 2:
        return False
    cycles = len(same) - 1
    # The first cycle gains about three times what each doubling of the time does afterwards.
    per_doubling = max(same[-1].metric - same[0].metric, 0) / (3 + math.log2(cycles))
    return same[-1].metric + per_doubling * math.log2(1 + cycles_left / cycles) < goal.aim - goal.noise / 4
