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
from shrinkship_server.selection.class_estimates import Lesson, lesson_for
from shrinkship_server.selection.offers import LiveContract, make_offer

MAX_BYTES = 64 * 2**20
_ENTRY_BYTES = 1000  # what an entry costs beside its body

_stamps = itertools.count()
parse_profile = functools.lru_cache(16384)(Profile.from_segment)


class Edition(NamedTuple):
    """`stamp` changes whenever `live` does, and `plan` whenever more than its lessons do."""

    live: LiveContract
    stamp: int
    plan: int


def next_edition(old: Edition | None, live: LiveContract) -> Edition:
    if old and old.live == live:
        return old
    stamp = next(_stamps)
    return Edition(live, stamp, old.plan if old and _plan(old.live) == _plan(live) else stamp)


def _plan(live: LiveContract) -> object:
    return live.rollout, {number: (each.info, each.routes) for number, each in live.releases.items()}


@dataclass(slots=True)
class _Entry:
    stamp: int
    made_from: tuple[int, list[Lesson]]
    zipped: bytes


class OfferCache:
    """Nearly every device accepts gzip, so that is the form that is kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries = LRUCache[tuple[str, str, str], _Entry](MAX_BYTES, lambda each: len(each.zipped) + _ENTRY_BYTES)

    def zipped(self, edition: Edition | None, segment: str) -> bytes:
        if edition is None:  # not kept, so that invented models push nothing out
            return _zip(msgspec.json.encode(make_offer(None, parse_profile(segment))))
        live = edition.live
        key = live.rollout.model, live.rollout.contract, segment
        with self._lock:
            entry = self._entries.get(key)
        if entry and entry.stamp == edition.stamp:
            return entry.zipped
        profile = parse_profile(segment)
        made_from = edition.plan, [lesson_for(each.lessons, profile) for each in live.releases.values()]
        if entry and entry.made_from == made_from:  # only other classes of device have learnt something
            entry.stamp = edition.stamp
            return entry.zipped
        metrics.OFFERS_MADE.inc()
        entry = _Entry(edition.stamp, made_from, _zip(msgspec.json.encode(make_offer(live, profile))))
        with self._lock:
            self._entries[key] = entry
        return entry.zipped


@functools.lru_cache(512)  # many profiles get the same offer
def _zip(body: bytes) -> bytes:
    return gzip.compress(body, 6, mtime=0)
