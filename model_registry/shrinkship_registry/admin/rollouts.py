"""Rollouts, on the wire: their state, the changes that an operator can ask for, and previews."""

import functools
import re
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from shrinkship_bridge.protocol.basics import FORMAT, Count, Name, Sha256
from shrinkship_bridge.protocol.offer import COHORTS
from shrinkship_bridge.protocol.profile import MAX_SPEED, RAM_CLASSES_MB, Profile
from shrinkship_registry.admin.common import ContractPrefix, Number, Reason
from shrinkship_registry.tiers import Tier

Percent = Annotated[float, Meta(ge=0, le=100)]
Limit = Annotated[float, Meta(gt=0, le=1e15)]
Label = Annotated[str, Meta(max_length=200)]


class TierRollout(Struct, frozen=True):
    """What one tier is offered. `earlier` are its former stable releases, oldest first, for rolling back.

    A `paused` candidate spreads no further, and devices that have it keep it. `stopped` is the guard's reason, if the
    guard paused or withdrew the last candidate, `stopped_release`; `reverted` says that the guard itself withdrew it.
    `replaced` are candidates that a newer one was forced over, which devices keep too. `rolled_back` is the release
    that was last taken off offer, until another is rolled out. `restored` says that a restore took all off offer,
    and nothing has been rolled out since. `revision` is that of the `Rollout` in which this tier last changed.
    """

    rule: Tier
    stable: Number | None = None
    candidate: Number | None = None
    cohorts: Count = 0
    paused: bool = False
    guarded: bool = True
    stopped: str | None = None
    stopped_release: Number | None = None
    earlier: tuple[Number, ...] = ()
    withdrawn: tuple[Number, ...] = ()
    rolled_back: Number | None = None
    revision: Count = 0
    reverted: bool = False
    replaced: tuple[Number, ...] = ()
    restored: bool = False

    @property
    def percent(self) -> float:
        return 100 * self.cohorts / COHORTS

    @property
    def held(self) -> set[int]:
        """The releases that this tier has offered and not withdrawn."""
        return {each for each in (*self.earlier, *self.replaced, self.stable, self.candidate) if each}

    @property
    def kept(self) -> list[int]:
        """The replaced candidates that devices still prefer to the stable release."""
        return [each for each in self.replaced if each > (self.stable or 0)]

    @property
    def off_offer(self) -> str:
        """What a restore took off offer and is still so, in words. Only a restore leaves `earlier` with no stable."""
        if self.earlier and not self.stable and self.earlier[-1] != self.candidate:
            return f"release {self.earlier[-1]} off offer since a restore, until it is rolled out again"
        return "nothing on offer since a restore" if self.restored and not self.stable else ""

    @property
    def summary(self) -> str:
        parts = [self.off_offer or f"stable {self.stable or 'none'}"]
        if self.candidate:
            parts.append(f"candidate {self.candidate} {'paused ' if self.paused else ''}at {self.percent:g}%")
        if self.kept:
            parts.append(f"replaced {' '.join(map(str, self.kept))}")
        if self.withdrawn:
            parts.append(f"withdrawn {' '.join(map(str, self.withdrawn))}")
        if not self.guarded:
            parts.append("guard off")
        return ", ".join(parts)


class Denial(Struct, frozen=True):
    """A variant that devices with this `chip` and `os` must not run. What is None matches anything."""

    variant: Name
    chip: str | None = None
    os: str | None = None
    release: Number | None = None

    def covers(self, profile: Profile) -> bool:
        pairs = ((self.chip, profile.chip), (self.os, profile.os))
        return all(denied is None or bare(denied) == bare(own) for denied, own in pairs)

    def matches(self, release: int, variant_name: str, profile: Profile) -> bool:
        return self.variant == variant_name and self.release in (None, release) and self.covers(profile)

    @property
    def devices(self) -> str:
        return " with ".join(filter(None, (self.chip and f"chip {self.chip}", self.os and f"OS {self.os}")))

    @property
    def summary(self) -> str:
        return f"{self.variant} of {f'release {self.release}' if self.release else 'every release'} on {self.devices}"


@functools.lru_cache(4096)
def bare(name: str) -> str:
    """Makers write both "SM8550" and "SM-8550"."""
    return re.sub("[^a-z0-9]", "", name.lower())


class Rollout(Struct, frozen=True):
    """The tiers of one contract of a model, from lowest to highest. `edited` rules give way to no family's.

    `left_withdrawn` were withdrawn in the tiers of devices that a change of the rules has left in no tier.
    """

    model: Name
    contract: Sha256
    revision: Count
    tiers: tuple[TierRollout, ...]
    denials: tuple[Denial, ...] = ()
    edited: bool = False
    left_withdrawn: tuple[Number, ...] = ()

    @property
    def rules(self) -> list[Tier]:
        return [each.rule for each in self.tiers]

    @property
    def offered(self) -> set[int]:
        """The releases that are stable or a candidate in some tier."""
        return {number for tier in self.tiers for number in (tier.stable, tier.candidate) if number}

    @property
    def withdrawn_below(self) -> tuple[int, ...]:
        """The withdrawals for a device that is in no tier."""
        return tuple(sorted({*self.left_withdrawn, *(each for tier in self.tiers[:1] for each in tier.withdrawn)}))


# Unknown fields are refused: a misspelt "tier" or "percent" would otherwise mean every device.
class _Change(Struct, frozen=True, forbid_unknown_fields=True, tag_field="action"):
    pass


class RollOut(_Change, frozen=True, tag="rollout"):
    """Offer a release. Only `force` ends a pause, overrules the guard, replaces a candidate or undoes a withdrawal."""

    release: Number
    tier: Name | None = None
    percent: Percent = 100
    force: bool = False


class Raise(_Change, frozen=True, tag="raise"):
    """Offer the candidate to more devices. No tier's share falls."""

    percent: Percent
    tier: Name | None = None


class Pause(_Change, frozen=True, tag="pause"):
    """Offer the candidate to no more devices. Those that have it keep it."""

    tier: Name | None = None


class Resume(_Change, frozen=True, tag="resume"):
    """End a pause. One made by the guard needs `force`."""

    tier: Name | None = None
    force: bool = False


class Complete(_Change, frozen=True, tag="complete"):
    """Make the candidate the stable release."""

    tier: Name | None = None


class RollBack(_Change, frozen=True, tag="rollback"):
    """Withdraw a release that is on offer: by default the newest candidate, or else the newest stable release.

    With `candidates`, each tier that has a candidate loses its own, and no other tier changes.
    """

    release: Number | None = None
    tier: Name | None = None
    candidates: bool = False


class Withdraw(_Change, frozen=True, tag="withdraw"):
    """Take any release from the devices that hold it, whether or not it is on offer, or was lost in a restore."""

    release: Number
    tier: Name | None = None


class SetGuard(_Change, frozen=True, tag="set-guard"):
    """Let the guard stop candidates, or not."""

    on: bool
    tier: Name | None = None


class EditTier(_Change, frozen=True, tag="edit-tier"):
    """Change the fields given; null lifts a limit. `add` makes a new tier. The two floors are always refused."""

    name: Name
    add: bool = False
    min_ram_mb: Annotated[int, Meta(ge=0, le=RAM_CLASSES_MB[-1])] | UnsetType = UNSET
    min_speed: Annotated[int, Meta(ge=0, le=MAX_SPEED)] | UnsetType = UNSET
    max_download_mb: Limit | UnsetType | None = UNSET
    max_memory_mb: Limit | UnsetType | None = UNSET
    max_p95_ms: Limit | UnsetType | None = UNSET
    max_macs: Limit | UnsetType | None = UNSET
    prefer: Literal["smallest", "best"] | UnsetType = UNSET
    fallback: bool | UnsetType = UNSET
    max_drop: float | UnsetType | None = UNSET
    min_metric: float | UnsetType | None = UNSET


class RemoveTier(_Change, frozen=True, tag="remove-tier"):
    """Its devices join the highest other tier whose rule they meet."""

    name: Name


class ResetTiers(_Change, frozen=True, tag="reset-tiers"):
    """Drop the edits: take the rules of the newest stable release, and let later families' rules take over again."""


class Deny(_Change, frozen=True, tag="deny"):
    """Keep a variant from a chip, an OS version, or the two together. Without `release`, in every release."""

    variant: Name
    chip: Label | None = None
    os: Label | None = None
    release: Number | None = None


class Allow(Deny, frozen=True, tag="allow"):
    """Lift the denial that has these fields."""


Change = (
    RollOut
    | Raise
    | Pause
    | Resume
    | Complete
    | RollBack
    | Withdraw
    | SetGuard
    | EditTier
    | RemoveTier
    | ResetTiers
    | Deny
    | Allow
)


class ChangeRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """With `revision`, the request fails if a tier that it is about has changed since that revision.

    `contract` is the start of a contract's hash, for a change that names no release of a model that has several.
    """

    change: Change
    revision: Count | None = None
    contract: ContractPrefix | None = None
    reason: Reason = ""
    format: int = FORMAT


class Pick(Struct, frozen=True):
    """The first variant that a release offers a device, or None if none fits."""

    release: Number
    variant: Name | None


class Placement(Struct, frozen=True):
    tier: Name | None
    stable: Pick | None = None
    candidate: Pick | None = None

    @property
    def summary(self) -> str:
        if self.tier is None:
            return "no tier"
        picks = (("release", self.stable), ("candidate", self.candidate))
        parts = [f"{pick.variant or 'nothing'} of {kind} {pick.release}" for kind, pick in picks if pick]
        return f"{self.tier}: {', '.join(parts) or 'no release'}"


class Move(Struct, frozen=True):
    """Devices whose RAM and speed classes are in these inclusive ranges, and what changes for them."""

    ram_mb: tuple[int, int]
    speed: tuple[int, int]
    before: Placement
    after: Placement


class Risk(Struct, frozen=True):
    """A harm that a change may do, in a sentence.

    "no-model": new devices would get none. "worse": the guard has found harm in a release that would spread.
    "lowers": a candidate's share would fall. "unknown": a restore skipped the release's number.
    "restored": devices would forget the withdrawals and denials that a restore lost.
    """

    kind: Literal["no-model", "worse", "lowers", "unknown", "restored"]
    text: str


class Preview(Struct, frozen=True):
    """What a change would do. `detail` is the audit log's text, and is empty if nothing would change.

    `moves` are the effect of any change to the tier rules, worked out from lab figures alone.
    """

    before: Rollout
    after: Rollout
    detail: str
    moves: tuple[Move, ...] = ()
    warnings: tuple[Risk, ...] = ()

    @property
    def is_risky(self) -> bool:
        """Whether a warning must be confirmed. A lower share takes nothing from any device, so that one need not be."""
        return any(each.kind != "lowers" for each in self.warnings)

    @property
    def withdraws(self) -> bool:
        """Whether a tier loses a release, as it also does when an older one is rolled out over it."""
        held = {each.rule.name: each.held for each in self.before.tiers}
        return any(held.get(each.rule.name, set()).intersection(each.withdrawn) for each in self.after.tiers)
