"""The time that one call of `compress` may take."""

from shrinkship.compression.training.clock import Clock, Stopwatch


class Budget:
    """Seconds on a clock, counted from now. Any part may ask what is left; only `run.py` charges and refunds."""

    def __init__(self, seconds: float, clock: Clock) -> None:
        self.clock = clock
        self._seconds, self._since_start = seconds, Stopwatch(clock)

    @property
    def elapsed(self) -> float:
        return self._since_start.seconds

    @property
    def left(self) -> float:
        """Negative once the time is up."""
        return self._seconds - self.elapsed

    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.clock)

    def charge(self, seconds: float) -> None:
        """Count time that did not pass on this clock, such as that of an interrupted run."""
        self._seconds -= seconds

    def refund(self, seconds: float) -> None:
        self._seconds += seconds
