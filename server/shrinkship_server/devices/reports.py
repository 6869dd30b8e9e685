"""From a request's reports to the group that commits them."""

import hmac
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from cachetools import LRUCache

from shrinkship_bridge.protocol.report import Reports
from shrinkship_registry.admin.common import MAX_RELEASE
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.errors import AccessError, BusyError, NotFoundError
from shrinkship_registry.field.cells import Tally
from shrinkship_registry.field.sums import add_tallies, today
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import read_release
from shrinkship_registry.storage.outcomes import detecting_commit
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.devices.commits import Group, GroupCommit
from shrinkship_server.devices.tallies import tally
from shrinkship_server.monitoring import metrics

LOOK_UPS, LOOK_UP_WAIT_S = 2, 10.0


class Intake:
    """Checks reports and hands them to the group commit.

    If a method raises, nothing was added. A report about an unknown release or variant is dropped, and the rest count.
    """

    def __init__(self, registry: Registry, catalogue: Catalogue) -> None:
        self._registry, self._catalogue = registry, catalogue
        self._releases, self._lock = LRUCache[tuple[str, int], ReleaseInfo](256), threading.Lock()
        self._turns = threading.Semaphore(LOOK_UPS)
        self._commits = GroupCommit(self._write)

    def accept(self, body: Reports) -> Group | None:
        """The group that the reports have joined, or None if none of them counts. It may wait for the database."""
        return self._accept(body, self._look_up)

    def accept_known(self, body: Reports) -> Group | None:
        """Like `accept`, but it never waits. It raises KeyError for a release that `accept` has not yet read."""
        return self._accept(body, self._known)

    def _accept(self, body: Reports, release_of: Callable[[str, int], ReleaseInfo | None]) -> Group | None:
        if not hmac.compare_digest(body.app_key.encode(), self._registry.app_key.encode()):
            raise AccessError("the app key is not this server's")
        day, live = today(), self._catalogue.current().live
        tallies = []
        for report in body.reports:
            release = release_of(report.model, report.release) if report.release <= MAX_RELEASE else None
            rolled_out = live.get((report.model, report.contract))
            if release and (found := tally(report, release, rolled_out, day, body.all_bytes)):
                tallies.append(found)
        if dropped := len(body.reports) - len(tallies):
            metrics.REPORTS.labels("dropped").inc(dropped)
        return self._commits.add(tallies) if tallies else None

    def _known(self, model: str, number: int) -> ReleaseInfo:
        with self._lock:
            return self._releases[model, number]

    def _look_up(self, model: str, number: int) -> ReleaseInfo | None:
        """Read a few releases at a time, so that reports on invented ones cannot use up the database's connections."""
        with suppress(KeyError):
            return self._known(model, number)
        if not self._turns.acquire(timeout=LOOK_UP_WAIT_S):
            raise BusyError("the server has too many reports about releases that it has not read")
        try:
            release = read_release(self._registry, model, number)
        except NotFoundError:
            return None
        finally:
            self._turns.release()
        with self._lock:
            self._releases[model, number] = release
        return release

    def _write(self, tallies: Sequence[Tally]) -> None:
        with detecting_commit():
            add_tallies(self._registry, tallies)
