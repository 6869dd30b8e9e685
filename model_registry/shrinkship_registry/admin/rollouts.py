"""Rollouts, on the wire."""

from typing import Annotated

from msgspec import Meta, Struct

from shrinkship_bridge.wire import FORMAT, Count, Name, Sha256
from shrinkship_registry.admin.common import Number
from shrinkship_registry.tiers import Tier


class TierRollout(Struct, frozen=True):
    """What one tier is offered. `earlier` are its former stable releases, oldest first, for rolling back.

    A `paused` candidate spreads no further, and devices that have it keep it. `stopped` is the guard's reason, if the
    guard paused or withdrew the last candidate. `revision` is that of the `Rollout` in which this tier last changed.
    """

    rule: Tier
    stable: Number | None = None
    candidate: Number | None = None
    cohorts: Count = 0
    paused: bool = False
    guarded: bool = True
    stopped: str | None = None
    earlier: tuple[Number, ...] = ()
    withdrawn: tuple[Number, ...] = ()
    revision: Count = 0


class Rollout(Struct, frozen=True):
    """The tiers of one contract of a model, from lowest to highest."""

    model: Name
    contract: Sha256
    revision: Count
    tiers: tuple[TierRollout, ...]


# These two refuse unknown fields: a misspelt "tier" or "percent" would otherwise mean every device.
class RolloutRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """With `revision`, the request fails if a tier that it would change has changed since that revision."""

    release: Number
    tier: Name | None = None
    percent: Annotated[float, Meta(ge=0, le=100)] = 100
    revision: Count | None = None
    format: int = FORMAT


class RollbackRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """Without `release`, the one to withdraw is the newest candidate, or else the newest stable release."""

    release: Number | None = None
    tier: Name | None = None
    revision: Count | None = None
    format: int = FORMAT
