"""When to check in again. No I/O."""

from shrinkship_bridge.protocol.basics import DAY_S

MIN_WAIT_S = 60


def next_check_s(asked_s: float, failed_updates: int, chance: float) -> float:
    """At least what the server asked, or a back-off if that is longer, and up to half as much again by `chance`."""
    back_off = MIN_WAIT_S * 2.0 ** min(max(failed_updates - 1, 0), 30)
    return min(max(asked_s, back_off), DAY_S) * (1 + chance / 2)
