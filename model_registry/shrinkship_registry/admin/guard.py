"""Answers about what the guard sees. They hold counts of trials by tier, and no timing."""

from typing import Literal

from msgspec import Struct

from shrinkship_bridge.protocol.basics import Count, Name, Sha256
from shrinkship_registry.admin.common import Number

GuardStatus = Literal["idle", "waiting", "clear", "worse", "paused", "withdrawn"]


class TrialCounts(Struct, frozen=True):
    """The trials of one release in one tier, including today's.

    Attributes:
        release: The release's number.
        trials: All of its trials, including those that missed a latency or memory budget.
        passed: Those that passed.
        crashed: Those that crashed the app.
        broken: Those in which the file did not load, or gave a wrong output.
    """

    release: Number
    trials: Count = 0
    passed: Count = 0
    crashed: Count = 0
    broken: Count = 0


class TierGuard(Struct, frozen=True):
    """The guard's view of one tier of one contract.

    Attributes:
        contract: The contract's hash.
        tier: The tier's name.
        guarded: Whether the guard may stop a candidate in this tier.
        status: "idle" if nothing is rolled out, "waiting" with too few trials, "clear" if no harm is shown, "worse" if
            harm is shown and the guard has not acted, or "paused" or "withdrawn" after it has.
        summary: All of this in a sentence or two.
        watched: The trials of the candidate, or else of the release that the guard stopped, or else of the stable one.
        baseline: The trials of the release that it is compared with, if there is one.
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
        """Whether the watched release was found to be worse, whether or not the guard has stopped it."""
        return self.status in ("worse", "paused", "withdrawn")
