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
from shrinkship_registry.change_counters import ChangeCounters, read_counters
from shrinkship_registry.errors import BusyError
from shrinkship_registry.field.sums import class_trials
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import read_release
from shrinkship_registry.releases.patch_routes import cheapest_routes
from shrinkship_registry.releases.patches import read_patches
from shrinkship_registry.rollouts import read_rollouts
from shrinkship_registry.storage.database import DatabaseFailure
from shrinkship_server.catalogue.offer_cache import VersionedContract, next_version
from shrinkship_server.monitoring import metrics
from shrinkship_server.selection.class_estimates import ClassEstimates, estimate_classes, with_earlier
from shrinkship_server.selection.offers import LiveContract, LiveRelease

REFRESH_S = 4.0
WAIT_S = 10.0
# Reading a release's trials takes longer the more classes of device sent some, so many classes are read less often.
FEW_CLASSES, DELAY_S_PER_CLASS = 100, 0.05
ESTIMATING_S = 0.5  # the most of one refresh that goes on trials, so that reading them does not delay a rollback

_log = logging.getLogger(__name__)
_Key = tuple[str, int]  # a model and a release


class Snapshot:
    """What was live at one moment, by (model, contract)."""

    def __init__(self, contracts: Mapping[tuple[str, str], VersionedContract]) -> None:
        self.contracts = contracts
        self.live = {key: versioned.live for key, versioned in contracts.items()}


class _Stored(NamedTuple):
    """A release and its patch routes, as read when the model's change counter was `counter`."""

    counter: int
    info: ReleaseInfo
    routes: Mapping[File, tuple[Patch, ...]]


class _Estimated(NamedTuple):
    """A release's estimates, made when its trial counter was `counter`, and kept at least until `refresh_after`."""

    counter: int
    estimates: ClassEstimates
    refresh_after: float


@dataclass
class _Reading:
    """What one refresh has read. The next one reuses each part whose change counter is still the same."""

    counters: ChangeCounters
    stored: dict[_Key, _Stored] = field(default_factory=dict)
    estimated: dict[_Key, _Estimated] = field(default_factory=dict)
    estimating_s: float = 0


class Catalogue:
    """Holds the latest `Snapshot`. A background task calls `read`, and requests call `current`."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        self._last = _Reading(ChangeCounters({}, {}))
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
            reading, contracts = _Reading(read_counters(self._registry)), {}
            old = self._snapshot.contracts if self._snapshot else {}
            for rollout in read_rollouts(self._registry):
                key = rollout.model, rollout.contract
                contracts[key] = next_version(old.get(key), self._load(reading, rollout))
            self._snapshot, self._last = Snapshot(contracts), reading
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
            estimates = self._estimates(reading, (rollout.model, number))
            stable = (each for tier in rollout.tiers for each in (*tier.earlier, tier.stable))
            if before := max((each for each in stable if each and each < number), default=None):
                estimates = with_earlier(estimates, self._estimates(reading, (rollout.model, before)))
            releases[number] = LiveRelease(info, routes, estimates)
        return LiveContract(rollout, releases, self._registry.files_url)

    def _stored(self, reading: _Reading, key: _Key) -> _Stored:
        counter, stored = reading.counters.models.get(key[0], 0), reading.stored.get(key) or self._last.stored.get(key)
        if stored is None or stored.counter != counter:
            info, patches = read_release(self._registry, *key), read_patches(self._registry, key[0])
            routes = {file: cheapest_routes(file.sha256, patches) for file in info.family.public_files}
            stored = _Stored(counter, info, routes)
        reading.stored[key] = stored
        return stored

    def _estimates(self, reading: _Reading, key: _Key) -> ClassEstimates:
        counter = reading.counters.trials.get(key, 0)
        estimated = reading.estimated.get(key) or self._last.estimated.get(key)
        family, started = self._stored(reading, key).info.family, time.monotonic()
        if estimated is None or (
            estimated.counter != counter and started >= estimated.refresh_after and reading.estimating_s < ESTIMATING_S
        ):
            trials = class_trials(self._registry, *key)
            delay_s = max(len(trials) - FEW_CLASSES, 0) * DELAY_S_PER_CLASS
            estimated = _Estimated(counter, estimate_classes(family, trials), started + delay_s)
            reading.estimating_s += time.monotonic() - started if delay_s else 0
        reading.estimated[key] = estimated
        return estimated.estimates
