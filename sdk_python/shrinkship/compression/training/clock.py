"""The only place where the search and the training loop read the time."""

import time


class Clock:
    """Wall time, and a count of training batches, by which a subclass can measure work in place of wall time."""

    def __init__(self) -> None:
        self.batches = 0

    def now(self) -> float:
        """Seconds since an arbitrary start."""
        return time.perf_counter()


class Stopwatch:
    """The time since it was made."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._started = clock, clock.now()

    @property
    def seconds(self) -> float:
        return self._clock.now() - self._started
