"""The work that one call of `compress` may do, which is given as an effort or follows from a time.

The search reads only work, so its choices do not depend on how busy the machine is. A timed search measures its pace,
and between stages sets its total to what it can do in the time left. Those totals are its effort: given them again, a
search makes the same choices.
"""

import math
import time
from collections.abc import Sequence

from shrinkship.compression.graph.work import Meter

PACE_SHARE = 0.1  # of the time: the pace is a mean over about this much of the latest work
ASSUMED_S = 0.25  # of work at a pace of one, which outweighs measurements that are shorter still
# After start-up a timed search keeps this much, or loading the libraries would use up a very short time.
KEPT_SHARE, MOST_KEPT_S = 0.5, 10


class Budget(Meter):
    """Work done and work left. Give either `wall_seconds`, or an `effort` whose last total holds to the end."""

    def __init__(self, wall_seconds: float | None = None, effort: Sequence[float] = ()) -> None:
        super().__init__()
        self._wall_seconds, self._given, self._totals = wall_seconds, effort, list[float]()
        self._started = self._last_count = time.monotonic()
        self._deadline = self._started + (wall_seconds or math.inf)
        self._recent_work = self._recent_wall = 0.0

    def add(self, seconds: float, paced: bool = True) -> None:
        super().add(seconds)
        before, self._last_count = self._last_count, time.monotonic()
        if paced:
            wall = self._last_count - before
            kept = math.exp(-seconds / (PACE_SHARE * (self._wall_seconds or self._given[0])))
            self._recent_work, self._recent_wall = kept * self._recent_work + seconds, kept * self._recent_wall + wall

    def review(self) -> float:
        """Set the total for the next stage, and return `left`."""
        if self._wall_seconds is None:
            self._totals.append(self._given[min(len(self._totals), len(self._given) - 1)])
        else:
            self._totals.append(max(round(self.seconds + self._pace * self.wall_left, 1), 0.1))
        return self.left

    def end_start_up(self) -> None:
        if self._wall_seconds:
            self._deadline = max(self._deadline, time.monotonic() + min(KEPT_SHARE * self._wall_seconds, MOST_KEPT_S))

    def add_interrupted(self, seconds: float) -> None:
        """Count the work of an earlier run, and the time that it would take now."""
        self.add(seconds, paced=False)
        self._deadline -= seconds / self._pace

    @property
    def total(self) -> float:
        return self._totals[-1]

    @property
    def left(self) -> float:
        """The work that remains of the total at the last review. It is negative once that is used up."""
        return self.total - self.seconds

    @property
    def effort(self) -> tuple[float, ...]:
        """The total at each review so far, without repeats of the last."""
        totals = list(self._totals)
        while len(totals) > 1 and totals[-1] == totals[-2]:
            totals.pop()
        return tuple(totals)

    @property
    def wall_elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def wall_left(self) -> float:
        """The time to the deadline or, for an effort, a forecast of the time that the work left will take."""
        if self._wall_seconds is None:
            return (self._given[-1] - self.seconds) / self._pace
        return self._deadline - time.monotonic()

    @property
    def _pace(self) -> float:
        return (self._recent_work + ASSUMED_S) / (self._recent_wall + ASSUMED_S)
