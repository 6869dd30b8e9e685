"""Group commit: the reports of requests that arrive together are added in one transaction.

A request is answered only once its group has an outcome. So nothing is ever queued but for a request that is still
open, and a server that finishes its requests has finished its reports.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from enum import Enum, auto

from shrinkship_registry.field.cells import Tally
from shrinkship_registry.storage.database import DatabaseFailure
from shrinkship_registry.storage.outcomes import UnknownOutcomeError
from shrinkship_server.monitoring import metrics

WAIT_S = 10.0
# Under load a group stays open while requests keep joining it, since a larger one costs less for each report.
PAUSE_S, GATHER_S = 0.002, 0.06

_log = logging.getLogger(__name__)


class Outcome(Enum):
    STORED = auto()
    NOT_STORED = auto()  # and never will be
    UNKNOWN = auto()


class Group:
    """The reports that will share one transaction."""

    def __init__(self) -> None:
        self.tallies: list[Tally] = []
        self.requests, self.outcome = 0, Outcome.UNKNOWN
        self.ended = threading.Event()

    def wait(self) -> Outcome:
        """The outcome. It is UNKNOWN after twice `WAIT_S`, since a transaction that still runs may yet commit."""
        self.ended.wait(2 * WAIT_S)
        return self.outcome


class GroupCommit:
    """Writes one group at a time, while the next one fills.

    `write` must raise a storage error only if it has added nothing, and otherwise `UnknownOutcomeError`.
    """

    def __init__(self, write: Callable[[Sequence[Tally]], None]) -> None:
        self._write = write
        self._joining, self._writing = threading.Lock(), threading.Lock()
        self._open: Group | None = None
        self._crowded = False

    def add(self, tallies: Sequence[Tally]) -> Group:
        """Put the tallies in the open group, without blocking. They are stored once or not at all."""
        with self._joining:
            if (group := self._open) is None:
                group = Group()
                threading.Thread(target=self._commit, args=[group], name="committing reports", daemon=True).start()
                self._open = group
            group.tallies += tallies
            group.requests += 1
        return group

    def _commit(self, group: Group) -> None:
        if self._writing.acquire(timeout=WAIT_S):
            try:
                self._gather(group)
                self._close()
                self._crowded = group.requests > 1
                with metrics.COMMITS.time():
                    group.outcome = self._outcome(group)
            finally:
                self._writing.release()
        else:
            self._close()
            group.outcome = Outcome.NOT_STORED
        metrics.REPORTS.labels("stored" if group.outcome is Outcome.STORED else "failed").inc(len(group.tallies))
        group.ended.set()

    def _outcome(self, group: Group) -> Outcome:
        try:
            self._write(group.tallies)
        except UnknownOutcomeError as error:
            _log.error("reports may or may not have been stored: %s", error)
        except (DatabaseFailure, OSError) as error:
            _log.error("the storage failed: %s", error)
            return Outcome.NOT_STORED
        except Exception:
            _log.exception("adding reports failed")
        else:
            return Outcome.STORED
        return Outcome.UNKNOWN

    def _gather(self, group: Group) -> None:
        until = time.monotonic() + GATHER_S
        while (self._crowded or group.requests > 1) and time.monotonic() < until:
            before = group.requests
            time.sleep(PAUSE_S)
            if group.requests == before:
                return

    def _close(self) -> None:
        with self._joining:
            self._open = None
