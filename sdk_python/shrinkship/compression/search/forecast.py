"""How small a student the time left can train up to a floor. Pure arithmetic on the results of the cycles so far.

The *gap* is how far a student is under a ceiling a little above the teacher. It closes as a power of the training
time, and opens as a power of the cut in cost. Each cycle's result corrects the last forecast.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

TIME_EXPONENT = 0.43  # twice the training time closes about a quarter of the gap
COST_EXPONENT = 0.6  # half the cost widens the gap by about a half
CAUTION = 1.2  # on the forecast cost, until some student has passed: a larger one that passes is better than none
OPTIMISM = 1.5  # on a pace from two noisy metrics, since giving a student up loses all its training
# As shares of the cost that is kept.
FIRST_CUT = 0.2  # before there is any result to forecast from
DEEPEST_CUT = 0.3  # of a student that has passed: a forecast from one noisy metric can be far out
SMALLEST_CUT = 0.88  # one that keeps more is not worth a cycle


@dataclass(frozen=True)
class Progress:
    """A student's cost and metric, with its weights on their grid, after `seconds` of training in all."""

    cost: float
    metric: float
    seconds: float


@dataclass(frozen=True)
class Goal:
    """A floor to reach, beside the teacher's metric."""

    floor: float
    teacher: float
    noise: float  # half the width of the teacher's confidence interval

    @property
    def aim(self) -> float:
        """A little over the floor: a student picked for just clearing it on `val` would miss it on new data."""
        return self.floor + min(0.2 * max(self.teacher - self.floor, 0), self.noise / 3)

    def gap(self, metric: float) -> float:
        scale = max(self.teacher - self.aim, self.noise / 2, 1e-9)
        return max(max(self.teacher, self.aim) + scale / 2 - metric, scale / 4)


def plan(checkpoints: Sequence[Progress], goal: Goal, cycles: Sequence[float]) -> tuple[int, float]:
    """The index of the checkpoint to train next, and the cost to cut it to first.

    `checkpoints[0]` is the teacher, and `cycles` are the seconds of this floor's remaining cycles. The newest
    checkpoint that can still reach the aim is chosen. Each that cannot raises the least cost that is tried after it.
    """
    passed = [student.cost for student in checkpoints[1:] if student.metric >= goal.aim]
    seconds_ahead, caution = sum(cycles), 1 if passed else CAUTION

    def reachable(student: Progress, seconds: float) -> float:
        """The cost at which a student of this kind would just reach the aim, after `seconds` in all."""
        gap = goal.gap(student.metric) * math.pow(seconds / student.seconds, -TIME_EXPONENT)
        return student.cost * math.pow(gap / goal.gap(goal.aim), 1 / COST_EXPONENT)

    least_cost, most_cost = 0.0, min(passed, default=checkpoints[0].cost)
    for index in range(len(checkpoints) - 1, 0, -1):
        student = checkpoints[index]
        factor = reachable(student, student.seconds + seconds_ahead) / student.cost
        if student.metric >= goal.aim:
            # It goes at most halfway, on a log scale, to an earlier student that ended far under the floor.
            failed = [each.cost for each in checkpoints[1:index] if _is_far_under(each, student, goal)]
            least_cost = max(least_cost, math.sqrt(student.cost * max(failed, default=0)))
            # The exponents take only a part of the forecast cut, and less of it when no later cycle could correct it.
            return index, min(
                max(student.cost * max(factor ** (0.8 if len(cycles) > 1 else 0.5), DEEPEST_CUT), least_cost),
                SMALLEST_CUT * most_cost,
            )
        if index > 1 and _stalled(checkpoints[index - 1], student, goal, seconds_ahead):
            # The next try is halfway, on a log scale, to the cheapest student that has passed, or to the teacher.
            least_cost = max(least_cost, math.sqrt(student.cost * most_cost))
            continue
        # A student that is forecast to be a little too small trains on, the more so the more training it has had.
        if factor < 1.1 + student.seconds / seconds_ahead / 3 and least_cost <= student.cost < most_cost:
            cut = max((caution * factor) ** 0.6, 0.4) if len(cycles) > 2 or passed else 1
            return index, student.cost if cut > SMALLEST_CUT else min(max(student.cost * cut, least_cost), student.cost)
        least_cost = max(least_cost, min(caution * reachable(student, seconds_ahead), 3 * student.cost))
    return 0, min(least_cost or FIRST_CUT * checkpoints[0].cost, SMALLEST_CUT * checkpoints[0].cost)


def _is_far_under(earlier: Progress, student: Progress, goal: Goal) -> bool:
    return earlier.cost < student.cost and goal.gap(earlier.metric) > 2 * goal.gap(goal.floor)


def _stalled(before: Progress, after: Progress, goal: Goal, seconds_ahead: float) -> bool:
    """Whether a student that trained on gained so little that, at that pace, it will not even reach the floor."""
    if before.cost != after.cost or after.seconds <= before.seconds:
        return False
    pace = max(after.metric - before.metric, 0) / math.log(after.seconds / before.seconds)
    return after.metric + OPTIMISM * pace * math.log(1 + seconds_ahead / after.seconds) < goal.floor
