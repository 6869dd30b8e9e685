"""Requests and answers about rollouts: their state, the changes that an operator can ask for, and previews."""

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
    """What one tier is offered. Releases are given by number.

    Attributes:
        rule: The tier's name, device rule and budgets.
        stable: The release that the whole tier gets.
        candidate: The release that a share of the tier is trying.
        cohorts: The size of that share, in cohorts of devices. `percent` gives it as a percentage.
        paused: Whether the candidate spreads no further. Devices that have it keep it.
        guarded: Whether the guard may stop the candidate.
        stopped: The guard's reason, if it paused or withdrew the last candidate.
        stopped_release: The release that the guard stopped.
        earlier: The former stable releases, oldest first, which a rollback returns to.
        withdrawn: The releases that devices must drop.
        rolled_back: The release that was last taken off offer, until another is rolled out.
        revision: The revision of the `Rollout` in which this tier last changed.
        reverted: Whether the guard itself withdrew `stopped_release`.
        replaced: Candidates that a newer one was forced over. Devices that have them keep them.
        restored: Whether a restore took everything off offer, and nothing has been rolled out since.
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
        """The share of the tier that is offered the candidate, from 0 to 100."""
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
        """What a restore took off offer and is still off, in words. It is empty if there is nothing."""
        # Only a restore leaves a tier with earlier releases and no stable one.
        if self.earlier and not self.stable and self.earlier[-1] != self.candidate:
            return f"release {self.earlier[-1]} off offer since a restore, until it is rolled out again"
        return "nothing on offer since a restore" if self.restored and not self.stable else ""

    @property
    def summary(self) -> str:
        """The tier's state in a line, such as "stable 3, candidate 4 at 10%"."""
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
    """A variant that some devices must not run.

    Attributes:
        variant: The variant's name.
        chip: The chip that it is denied to, or None for any.
        os: The OS and major version that it is denied to, or None for any.
        release: The release that this applies to, or None for all.
    """

    variant: Name
    chip: str | None = None
    os: str | None = None
    release: Number | None = None

    def covers(self, profile: Profile) -> bool:
        """Whether a device has this denial's chip and OS. Case and punctuation are ignored."""
        pairs = ((self.chip, profile.chip), (self.os, profile.os))
        return all(denied is None or normalized(denied) == normalized(own) for denied, own in pairs)

    def matches(self, release: int, variant_name: str, profile: Profile) -> bool:
        """Whether this denial keeps that variant of that release from a device."""
        return self.variant == variant_name and self.release in (None, release) and self.covers(profile)

    @property
    def devices(self) -> str:
        """The devices in words, such as "chip mt6765 with OS android-12"."""
        return " with ".join(filter(None, (self.chip and f"chip {self.chip}", self.os and f"OS {self.os}")))

    @property
    def summary(self) -> str:
        """The variant, release and devices in a line."""
        return f"{self.variant} of {f'release {self.release}' if self.release else 'every release'} on {self.devices}"


@functools.lru_cache(4096)
def normalized(name: str) -> str:
    """A chip's or OS's name in lower case with no punctuation, since makers write both "SM8550" and "SM-8550"."""
    return re.sub("[^a-z0-9]", "", name.lower())


class Rollout(Struct, frozen=True):
    """What is offered for one contract of a model.

    Attributes:
        model: The model's name.
        contract: The contract's hash.
        revision: A count of its changes. A request that names it fails if someone else has made a change since.
        tiers: Each tier's state, from the lowest tier to the highest.
        denials: The variants that are kept from some devices.
        edited: Whether an operator has edited the tier rules, in which case no family's rules replace them.
        left_withdrawn: The withdrawals that still apply to devices which a change of the rules has left in no tier.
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
        """The tiers' rules, from lowest to highest."""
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
    """Offer a release.

    Attributes:
        release: Its number.
        tier: One tier, or None for all.
        percent: The share of devices. Under 100 makes it the candidate, and 100 the stable release.
        force: Whether to end a pause, overrule the guard, replace another candidate or undo a withdrawal.
    """

    release: Number
    tier: Name | None = None
    percent: Percent = 100
    force: bool = False


class Raise(_Change, frozen=True, tag="raise"):
    """Offer the candidate to `percent` of the devices, in one `tier` or in all. No tier's share falls."""

    percent: Percent
    tier: Name | None = None


class Pause(_Change, frozen=True, tag="pause"):
    """Offer the candidate to no more devices, in one `tier` or in all. Those that have it keep it."""

    tier: Name | None = None


class Resume(_Change, frozen=True, tag="resume"):
    """End a pause, in one `tier` or in all. A pause that the guard made needs `force`."""

    tier: Name | None = None
    force: bool = False


class Complete(_Change, frozen=True, tag="complete"):
    """Make the candidate the stable release, in one `tier` or in all."""

    tier: Name | None = None


class RollBack(_Change, frozen=True, tag="rollback"):
    """Withdraw a release that is on offer.

    Attributes:
        release: Its number. By default it is the newest candidate, or else the newest stable release.
        tier: One tier, or None for all.
        candidates: In place of `release`: each tier that has a candidate loses its own, and no other tier changes.
    """

    release: Number | None = None
    tier: Name | None = None
    candidates: bool = False


class Withdraw(_Change, frozen=True, tag="withdraw"):
    """Take a `release` from the devices that hold it, in one `tier` or in all.

    The release need not be on offer, and may be one that was lost in a restore.
    """

    release: Number
    tier: Name | None = None


class SetGuard(_Change, frozen=True, tag="set-guard"):
    """Turn the guard `on` or off, in one `tier` or in all. Turning it off ends no stop that it has made."""

    on: bool
    tier: Name | None = None


class EditTier(_Change, frozen=True, tag="edit-tier"):
    """Change the given fields of the tier called `name`, or with `add` make a new tier.

    The other fields are those of `Tier`, and None lifts a limit. `max_drop` and `min_metric` are always refused, since
    floors are signed into each release.
    """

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
    """Remove the tier called `name`. Its devices join the highest other tier whose rule they meet."""

    name: Name


class ResetTiers(_Change, frozen=True, tag="reset-tiers"):
    """Drop the edits: take the rules of the newest stable release, and let later families' rules take over again."""


class Deny(_Change, frozen=True, tag="deny"):
    """Keep a `variant` from a `chip`, an `os` version, or the two together. Without `release`, in every release."""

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
    """A request to make or preview a change.

    Attributes:
        change: What to do.
        revision: If given, the request fails if a tier that it is about has changed since this revision.
        contract: The start of a contract's hash. It is needed if the model has several and the change names no release.
        reason: Why, for the audit log.
        format: The version of the request's format.
    """

    change: Change
    revision: Count | None = None
    contract: ContractPrefix | None = None
    reason: Reason = ""
    format: int = FORMAT


class Pick(Struct, frozen=True):
    """A device's first choice in one release.

    Attributes:
        release: The release's number.
        variant: The variant's name, or None if none fits.
    """

    release: Number
    variant: Name | None


class Placement(Struct, frozen=True):
    """A device's tier and its first choices.

    Attributes:
        tier: The tier's name, or None if the device is below the lowest.
        stable: Its first choice in the stable release, if there is one.
        candidate: Its first choice in the candidate, if there is one.
    """

    tier: Name | None
    stable: Pick | None = None
    candidate: Pick | None = None

    @property
    def summary(self) -> str:
        """The tier and the choices in a line."""
        if self.tier is None:
            return "no tier"
        picks = (("release", self.stable), ("candidate", self.candidate))
        parts = [f"{pick.variant or 'nothing'} of {kind} {pick.release}" for kind, pick in picks if pick]
        return f"{self.tier}: {', '.join(parts) or 'no release'}"


class Move(Struct, frozen=True):
    """Devices whose tier or variant a change of the tier rules would alter.

    Attributes:
        ram_mb: Their lowest and highest RAM class.
        speed: Their lowest and highest speed class.
        before: What they get now.
        after: What they would get.
    """

    ram_mb: tuple[int, int]
    speed: tuple[int, int]
    before: Placement
    after: Placement


class Risk(Struct, frozen=True):
    """A harm that a change may do.

    Attributes:
        kind: "no-model" if new devices would get none, "worse" if a release would spread in which the guard has found
            harm, "lowers" if a candidate's share would fall, "unknown" if a restore skipped the release's number, or
            "restored" if devices would forget the withdrawals and denials that a restore lost.
        text: The warning, in sentences.
    """

    kind: Literal["no-model", "worse", "lowers", "unknown", "restored"]
    text: str


class Preview(Struct, frozen=True):
    """What a change would do.

    Attributes:
        before: The rollout as it is.
        after: The rollout as it would be.
        detail: The text for the audit log. It is empty if nothing would change.
        moves: The effect of a change to the tier rules, worked out from lab figures alone.
        warnings: The harms that the change may do.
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
