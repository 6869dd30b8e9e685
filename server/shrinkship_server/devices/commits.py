"""Group commit: the reports of requests that arrive together are added in one transaction.

The first request of a group writes for all of it, and each returns only once that is on disk. So nothing is ever queued
but in a request that is still open, and a server that finishes its requests has finished its reports.
"""

import threading
import time
from collections.abc import Callable, Sequence

from shrinkship_registry.errors import BusyError
from shrinkship_registry.field.cells import Tally
from shrinkship_server import metrics

WAIT_S = 10.0
# Under load a group stays open while requests keep joining it, since a larger one costs less for each report.
PAUSE_S, GATHER_S = 0.002, 0.06


class _Group:
    def __init__(self) -> None:
        self.tallies: list[Tally] = []
        self.requests, self.stored = 0, False
        # Not an Event: each waiter lets the next one through, so that they do not all wake to fight for the GIL.
        self.under_way = threading.Lock()
        self.under_way.acquire()


class GroupCommit:
    def __init__(self, write: Callable[[Sequence[Tally]], None]) -> None:
        self._write = write
        self._joining, self._writing = threading.Lock(), threading.Lock()
        self._open = _Group()
        self._crowded = False

    def add(self, tallies: Sequence[Tally]) -> None:
        """If this returns, the tallies were added once. If it raises, they were added once or not at all."""
        with self._joining:
            group = self._open
            group.tallies += tallies
            group.requests += 1
            leads = group.requests == 1
        if leads:
            self._lead(group)
        elif group.under_way.acquire(timeout=2 * WAIT_S):
            group.under_way.release()
        if not group.stored:
            raise BusyError("the server could not store the reports; its log has more")

    def _lead(self, group: _Group) -> None:
        if not self._writing.acquire(timeout=WAIT_S):
            self._close()
            self._end(group)
            return
        try:
            self._gather(group)
            self._close()
            self._crowded = group.requests > 1
            with metrics.COMMITS.time():
                self._write(group.tallies)
            group.stored = True
        finally:
            self._writing.release()
            self._end(group)

    def _gather(self, group: _Group) -> None:
        until = time.monotonic() + GATHER_S
        while (self._crowded or group.requests > 1) and time.monotonic() < until:
            before = group.requests
            time.sleep(PAUSE_S)
            if group.requests == before:
                return

    def _close(self) -> None:
        with self._joining:
            self._open = _Group()

    def _end(self, group: _Group) -> None:
        metrics.REPORTS.labels("stored" if group.stored else "failed").inc(len(group.tallies))
        group.under_way.release()
