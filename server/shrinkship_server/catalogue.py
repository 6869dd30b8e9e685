"""A worker's copy of what is rolled out, so that a check-in never waits for the database."""

import functools
import gzip
import logging
import threading
import time

import msgspec

from shrinkship_bridge.profile import Profile
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.admin.rollouts import Rollout
from shrinkship_registry.database import DatabaseFailure
from shrinkship_registry.patches import read_patches
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import read_release
from shrinkship_registry.rollouts import read_rollouts
from shrinkship_registry.routes import cheapest_routes
from shrinkship_registry.sums import class_trials
from shrinkship_server.learning import Lessons, learn, with_earlier
from shrinkship_server.offers import LiveContract, LiveRelease, make_offer, offered_releases

REFRESH_S = 5.0
CACHED_OFFERS = 8192

_log = logging.getLogger(__name__)


class Snapshot:
    """What was live at one moment, by (model, contract), and the offers that have been made from it."""

    def __init__(self, live: dict[tuple[str, str], LiveContract]) -> None:
        self.live = live
        self.offer = functools.lru_cache(CACHED_OFFERS)(self._render)

    def _render(self, model: str, contract: str, segment: str, zipped: bool) -> bytes:
        body = msgspec.json.encode(make_offer(self.live.get((model, contract)), Profile.from_segment(segment)))
        return gzip.compress(body, 6, mtime=0) if zipped else body


class Catalogue:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._lock = threading.RLock()
        self._snapshot = Snapshot({})
        self._read()

    def current(self) -> Snapshot:
        # One thread refreshes while the others go on with the old snapshot.
        if time.monotonic() >= self._due and self._lock.acquire(blocking=False):
            try:
                self.refresh()
            finally:
                self._lock.release()
        return self._snapshot

    def refresh(self) -> None:
        """If the database fails, the last snapshot goes on being served until the next refresh is due."""
        try:
            self._read()
        except DatabaseFailure as error:
            self._due = time.monotonic() + REFRESH_S  # the failure may itself have taken that long
            _log.warning("serving the last known rollouts, as the database failed: %s", error)

    def _read(self) -> None:
        with self._lock:
            self._due = time.monotonic() + REFRESH_S
            live = {(each.model, each.contract): self._load(each) for each in read_rollouts(self._registry)}
            if live != self._snapshot.live:  # otherwise keep the offers already made
                self._snapshot = Snapshot(live)

    def _load(self, rollout: Rollout) -> LiveContract:
        patches = read_patches(self._registry, rollout.model)
        releases = {}
        for number in offered_releases(rollout):
            info = read_release(self._registry, rollout.model, number)
            routes = {file: cheapest_routes(file.sha256, patches) for file in info.family.public_files}
            releases[number] = LiveRelease(info, routes, with_earlier(self._learn(info), self._before(rollout, number)))
        return LiveContract(rollout, releases)

    def _before(self, rollout: Rollout, number: int) -> Lessons:
        """The lessons of the last stable release before this one."""
        stable = (each for tier in rollout.tiers for each in (*tier.earlier, tier.stable))
        last = max((each for each in stable if each and each < number), default=None)
        return self._learn(read_release(self._registry, rollout.model, last)) if last else {}

    def _learn(self, info: ReleaseInfo) -> Lessons:
        return learn(info.family, class_trials(self._registry, info.model, info.number))
