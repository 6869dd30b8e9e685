"""Offers as they are sent, kept until something that they were made from changes."""

import functools
import gzip
import itertools
import threading
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from shrinkship_bridge.protocol.profile import Profile
from shrinkship_server.monitoring import metrics
from shrinkship_server.selection.class_estimates import ClassEstimate, estimate_for
from shrinkship_server.selection.offers import LiveContract, make_offer

MAX_BYTES = 64 * 2**20
_ENTRY_BYTES = 1000  # what an entry costs beside its body

_versions = itertools.count()
parse_profile = functools.lru_cache(16384)(Profile.from_segment)


class VersionedContract(NamedTuple):
    """A live contract with two version numbers, which tell whether a cached offer is out of date.

    `version` changes whenever `live` does. `rollout_version` stays the same when only the class estimates change, so
    that new trials of one class do not invalidate the offers of all the others.
    """

    live: LiveContract
    version: int
    rollout_version: int


def next_version(old: VersionedContract | None, live: LiveContract) -> VersionedContract:
    if old and old.live == live:
        return old
    version = next(_versions)
    if old and _without_estimates(old.live) == _without_estimates(live):
        return VersionedContract(live, version, old.rollout_version)
    return VersionedContract(live, version, version)


def _without_estimates(live: LiveContract) -> object:
    return live.rollout, {number: (each.info, each.routes) for number, each in live.releases.items()}


@dataclass(slots=True)
class _Entry:
    version: int
    made_from: tuple[int, list[ClassEstimate]]
    zipped: bytes


class OfferCache:
    """Nearly every device accepts gzip, so that is the form that is kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries = LRUCache[tuple[str, str, str], _Entry](MAX_BYTES, lambda each: len(each.zipped) + _ENTRY_BYTES)

    def zipped(self, versioned: VersionedContract | None, segment: str) -> bytes:
        if versioned is None:  # not kept, so that invented models push nothing out
            return _zip(msgspec.json.encode(make_offer(None, parse_profile(segment))))
        live = versioned.live
        key = live.rollout.model, live.rollout.contract, segment
        with self._lock:
            entry = self._entries.get(key)
        if entry and entry.version == versioned.version:
            return entry.zipped
        profile = parse_profile(segment)
        estimates = [estimate_for(each.estimates, profile) for each in live.releases.values()]
        made_from = versioned.rollout_version, estimates
        if entry and entry.made_from == made_from:  # only the estimates of other classes have changed
            entry.version = versioned.version
            return entry.zipped
        metrics.OFFERS_MADE.inc()
        entry = _Entry(versioned.version, made_from, _zip(msgspec.json.encode(make_offer(live, profile))))
        with self._lock:
            self._entries[key] = entry
        return entry.zipped


@functools.lru_cache(512)  # many profiles get the same offer
def _zip(body: bytes) -> bytes:
    return gzip.compress(body, 6, mtime=0)
