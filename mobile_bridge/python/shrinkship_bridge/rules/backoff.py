"""When to check in again. No I/O."""

import hashlib
import heapq
from collections.abc import Collection, Sequence
from shrinkship_bridge.errors import TrustError
from shrinkship_bridge.protocol.basics import EMPTY, File
from shrinkship_bridge.protocol.fit import over_latency
from shrinkship_bridge.protocol.manifest import Manifest
from shrinkship_bridge.protocol.offer import COHORTS, Offer, OfferedRelease, Patch
from shrinkship_bridge.protocol.profile import Profile
from shrinkship_bridge.rules.state import MAX_SLOW_DAYS, ModelSet, State, is_allowed, with_budgets
from shrinkship_bridge.protocol.basics import DAY_S


MIN_WAIT_S = 60

def next_check_s(asked_s: float, failed_updates: int, chance: float) -> float:
    """At least what the server asked, or a back-off if that is longer, and up to half as much again by `chance`."""
    back_off = MIN_WAIT_S * 2.0 ** min(max(failed_updates - 1, 0), 30)
    return min(max(asked_s, back_off), DAY_S) * (1 + chance / 2)
