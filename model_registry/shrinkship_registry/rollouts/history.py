"""A rollout's latest changes, kept with it so that a stale request learns who changed what. No I/O."""

import textwrap
from datetime import datetime

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shrinkship_bridge.protocol.basics import Count, File
from shrinkship_registry.admin.rollouts import Change, Rollout
from shrinkship_registry.errors import StaleError
from shrinkship_registry.rollouts import changes

_KEPT = 16
_NAMED = 3
_MAX_DETAIL = 300


class Entry(Struct, frozen=True):
    """The change that made `revision`. `request` is its `fingerprint`, and is empty for the guard's."""

    revision: Count
    at: datetime
    actor: str
    detail: str
    request: str = ""


History = tuple[Entry, ...]


def fingerprint(change: Change) -> str:
    return File.of_bytes(msgspec.json.encode(change)).sha256[:16]


def extended(history: History, entry: Entry) -> History:
    """The latest entries, with `entry` added and shortened. The audit log has every change in full."""
    detail = textwrap.shorten(entry.detail, _MAX_DETAIL, placeholder=" ...")
    return (*history, replace(entry, detail=detail))[-_KEPT:]


def find_repeat(rollout: Rollout, history: History, change: Change, seen: int, actor: str) -> Entry | None:
    """The same actor's same change, made after the revision `seen`, unless something has changed over it since."""
    wanted = actor, fingerprint(change)
    same = (each for each in reversed(history) if each.revision > seen and (each.actor, each.request) == wanted)
    return next((each for each in same if not changes.changed_since(rollout, change, each.revision)), None)


def stale_error(rollout: Rollout, history: History, change: Change, seen: int, actor: str) -> StaleError:
    if made := find_repeat(rollout, history, change, seen, actor):
        return StaleError(f"this change is saved already, by {_words(made)}")
    since = [each for each in history if each.revision > seen]
    named = [f"By {_words(each)}" for each in since[-_NAMED:]]
    if named and rollout.revision - seen > len(named):
        named.append("The audit log has the other changes")
    own = ", or you have in another window" if since and all(each.actor == actor for each in since) else ""
    what = f". {'. '.join(named)}. Look" if named else "; look"
    return StaleError(f"someone else has just changed the rollout of {rollout.model!r}{own}{what} at it again")


def _words(entry: Entry) -> str:
    return f"{entry.actor} at {entry.at:%Y-%m-%d %H:%M} UTC: {entry.detail}"
