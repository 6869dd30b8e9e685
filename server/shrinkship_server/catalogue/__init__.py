"""A worker's copy of what is rolled out, so that a check-in never waits for the database."""

import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.protocol.offer import Patch
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.admin.rollouts import Rollout
from shrinkship_registry.change_counters import Marks, read_marks
from shrinkship_registry.errors import BusyError
from shrinkship_registry.field.sums import class_trials
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import read_release
from shrinkship_registry.releases.patch_routes import cheapest_routes
from shrinkship_registry.releases.patches import read_patches
from shrinkship_registry.rollouts import read_rollouts
from shrinkship_registry.storage.database import DatabaseFailure
from shrinkship_server.catalogue.offer_cache import Edition, next_edition
from shrinkship_server.monitoring import metrics
from shrinkship_server.selection.class_estimates import Lessons, learn, with_earlier
from shrinkship_server.selection.offers import LiveContract, LiveRelease

REFRESH_S = 4.0
WAIT_S = 10.0
# Trials never stop coming, and reading them takes longer the more classes of device have sent some.
FEW_CLASSES, REST_S_A_CLASS = 100, 0.05
LEARNING_S = 0.5  # of one refresh, after which other releases wait their turn, so that a rollback is not held up

_log = logging.getLogger(__name__)
_Key = tuple[str, int]  # a model and a release


class Snapshot:
    """What was live at one moment, by (model, contract)."""

    def __init__(self, editions: Mapping[tuple[str, str], Edition]) -> None:
        self.editions = editions
        self.live = {key: edition.live for key, edition in editions.items()}


class _Stored(NamedTuple):
    mark: int
    info: ReleaseInfo
    routes: Mapping[File, tuple[Patch, ...]]


class _Learnt(NamedTuple):
    mark: int
    lessons: Lessons
    rests_until: float


@dataclass
class _Reading:
    """What one refresh has used. The next one starts from it."""

    marks: Marks
    stored: dict[_Key, _Stored] = field(default_factory=dict)
    learnt: dict[_Key, _Learnt] = field(default_factory=dict)
    learning_s: float = 0


class Catalogue:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        self._last = _Reading(Marks({}, {}))
        self._try_read()

    def current(self) -> Snapshot:
        if self._snapshot is None:  # an empty offer would be wrong, and caches would keep it
            raise BusyError("the server has not read its rollouts yet")
        return self._snapshot

    def refresh(self) -> None:
        """For a caller that wants to see its own change. It waits for at most `WAIT_S`, and never fails."""
        reader = threading.Thread(target=self._try_read, name="refreshing the catalogue", daemon=True)
        reader.start()
        reader.join(WAIT_S)

    def fresh(self) -> Snapshot:
        """For a caller that must also see what another worker has just changed."""
        self.refresh()
        return self.current()

    def read(self) -> None:
        """Three queries, and more only for what has changed. If it fails, the last snapshot stays."""
        if not self._lock.acquire(timeout=WAIT_S):
            raise BusyError("an earlier reading of the rollouts has not ended")
        try:
            reading, editions = _Reading(read_marks(self._registry)), {}
            old = self._snapshot.editions if self._snapshot else {}
            for rollout in read_rollouts(self._registry):
                key = rollout.model, rollout.contract
                editions[key] = next_edition(old.get(key), self._load(reading, rollout))
            self._snapshot, self._last = Snapshot(editions), reading
            metrics.CATALOGUE_READ.set_to_current_time()
        finally:
            self._lock.release()

    def _try_read(self) -> None:
        try:
            self.read()
        except (DatabaseFailure, BusyError) as error:
            _log.warning("the rollouts could not be read: %s", error)

    def _load(self, reading: _Reading, rollout: Rollout) -> LiveContract:
        releases = {}
        for number in rollout.offered:
            _, info, routes = self._stored(reading, (rollout.model, number))
            lessons = self._lessons(reading, (rollout.model, number))
            stable = (each for tier in rollout.tiers for each in (*tier.earlier, tier.stable))
            if before := max((each for each in stable if each and each < number), default=None):
                lessons = with_earlier(lessons, self._lessons(reading, (rollout.model, before)))
            releases[number] = LiveRelease(info, routes, lessons)
        return LiveContract(rollout, releases, self._registry.files_url)

    def _stored(self, reading: _Reading, key: _Key) -> _Stored:
        mark, stored = reading.marks.models.get(key[0], 0), reading.stored.get(key) or self._last.stored.get(key)
        if stored is None or stored.mark != mark:
            info, patches = read_release(self._registry, *key), read_patches(self._registry, key[0])
            routes = {file: cheapest_routes(file.sha256, patches) for file in info.family.public_files}
            stored = _Stored(mark, info, routes)
        reading.stored[key] = stored
        return stored

    def _lessons(self, reading: _Reading, key: _Key) -> Lessons:
        mark, learnt = reading.marks.trials.get(key, 0), reading.learnt.get(key) or self._last.learnt.get(key)
        family, started = self._stored(reading, key).info.family, time.monotonic()
        if learnt is None or (
            learnt.mark != mark and started >= learnt.rests_until and reading.learning_s < LEARNING_S
        ):
            trials = class_trials(self._registry, *key)
            rest_s = max(len(trials) - FEW_CLASSES, 0) * REST_S_A_CLASS
            learnt = _Learnt(mark, learn(family, trials), started + rest_s)
            reading.learning_s += time.monotonic() - started if rest_s else 0
        reading.learnt[key] = learnt
        return learnt.lessons
