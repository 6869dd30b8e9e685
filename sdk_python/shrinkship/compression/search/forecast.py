"""How small a student the time left can train up to a floor. Pure arithmetic on what the cycles so far reached.

The *gap* is how far a student is under a ceiling a little above the teacher. It closes as a power of the training
time, and opens as a power of the cut in cost. Each cycle's result corrects the last forecast.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

CLOSES_WITH_TIME = 0.43
CAUTION = 1.2  # on the cost, until some student has passed
OPENS_WITH_CUTS = 0.6
FIRST_CUT, SMALLEST_CUT = 0.2, 0.88  # as the share of the cost that is left

# Shares of a floor's time. The first floor starts with a race between kinds of student.
FIRST_FLOOR = (0.2, 0.1, 0.16, 0.24, 0.3)
LATER_FLOOR = (0.2, 0.3, 0.5)


@dataclass(frozen=True)
class Progress:
    """A student's cost and metric, after `seconds` of training in all since it left the teacher."""

    cost: float
    metric: float
    seconds: float


@dataclass(frozen=True)
class Goal:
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


def plan(rungs: Sequence[Progress], goal: Goal, cycles: Sequence[float]) -> tuple[int, float]:
    """Which rung to train next, and the cost to cut it to first. `rungs[0]` is the teacher; `cycles` are in seconds."""
    passed = [rung.cost for rung in rungs[1:] if rung.metric >= goal.aim]
    ahead, caution = sum(cycles), 1 if passed else CAUTION

    def reachable(rung: Progress, seconds: float) -> float:
        """The cost at which the rung's kind of student would just reach the aim, after `seconds` in all."""
        gap = goal.gap(rung.metric) * math.pow(seconds / rung.seconds, -CLOSES_WITH_TIME)
        return rung.cost * math.pow(gap / goal.gap(goal.aim), 1 / OPENS_WITH_CUTS)

    least = 0.0
    for index in range(len(rungs) - 1, 0, -1):
        rung = rungs[index]
        factor = reachable(rung, rung.seconds + ahead) / rung.cost
        if rung.metric >= goal.aim:
            return index, min(
                max(rung.cost * max(factor ** (0.8 if len(cycles) > 1 else 0.5), FIRST_CUT), least),
                SMALLEST_CUT * min(passed),
            )
        if index > 1 and _stalled(rungs[index - 1], rung, goal, ahead):
            # Halfway, on a log scale, to what has passed or to the teacher.
            least = max(least, math.sqrt(rung.cost * min(passed, default=rungs[0].cost)))
            continue
        # The more training a fresh start would throw away, the more a student gets the benefit of the doubt.
        if factor < 1.1 + rung.seconds / ahead / 3 and least <= rung.cost < min(passed, default=rungs[0].cost):
            cut = max((caution * factor) ** 0.6, 0.4) if len(cycles) > 2 or passed else 1
            return index, rung.cost if cut > SMALLEST_CUT else min(max(rung.cost * cut, least), rung.cost)
        least = max(least, min(caution * reachable(rung, ahead), 3 * rung.cost))
    return 0, min(least or FIRST_CUT * rungs[0].cost, SMALLEST_CUT * rungs[0].cost)


def _stalled(before: Progress, after: Progress, goal: Goal, ahead: float) -> bool:
    """Whether a student that trained on gained so little that, at that pace, it will not even reach the floor."""
    if before.cost != after.cost or after.seconds <= before.seconds:
        return False
    pace = max(after.metric - before.metric, 0) / math.log(after.seconds / before.seconds)
    return after.metric + pace * math.log(1 + ahead / after.seconds) < goal.floor
