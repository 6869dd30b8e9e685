"""What the guard sees, on the wire. It holds counts of trials by tier, and no timing."""

from typing import Literal

from msgspec import Struct

from shrinkship_bridge.protocol.basics import Count, Name, Sha256
from shrinkship_registry.admin.common import Number

# "waiting": too few trials to judge. "clear": no harm shown so far. "worse": harm shown, but the guard has not acted,
# because it is off or the release is stable already. "paused": the guard has paused it. "withdrawn": the guard has
# stopped it, and then the guard or a person has withdrawn it.
GuardStatus = Literal["idle", "waiting", "clear", "worse", "paused", "withdrawn"]


class TrialCounts(Struct, frozen=True):
    """The trials of one release in one tier. `broken` ones did not load, or gave a wrong output."""

    release: Number
    trials: Count = 0
    passed: Count = 0
    crashed: Count = 0
    broken: Count = 0


class TierGuard(Struct, frozen=True):
    """`watched` is the candidate, or else the one that the guard withdrew, or else the stable release.

    `baseline` is the release that it is compared with. `summary` says all of it in a sentence.
    """

    contract: Sha256
    tier: Name
    guarded: bool
    status: GuardStatus
    summary: str
    watched: TrialCounts | None = None
    baseline: TrialCounts | None = None

    @property
    def found_harm(self) -> bool:
        return self.status in ("worse", "paused", "withdrawn")
