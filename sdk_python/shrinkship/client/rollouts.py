"""Staging and withdrawing releases, tier rules and denials."""

from typing import Any, TypedDict, Unpack

import msgspec

from shrinkship.client.base import Calls, model_path, release_number
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import cause_of
from shrinkship_registry.admin import rollouts as wire
from shrinkship_registry.admin.rollouts import Change, ChangeRequest, Preview, Rollout


class Options(TypedDict, total=False):
    """What every change takes. See `RolloutCalls.change`."""

    reason: str
    revision: int | None
    contract: str | None


class RolloutCalls(Calls):
    def rollouts(self, model: str) -> list[Rollout]:
        """One for each contract that has been rolled out."""
        return self._server.call("GET", f"{model_path(model)}/rollouts", list[Rollout])

    def rollout(
        self,
        model: str,
        release: int,
        *,
        tier: str | None = None,
        percent: float = 100,
        force: bool = False,
        **options: Unpack[Options],
    ) -> Rollout:
        """Offer a release to a share of one tier, or of every tier. At 100 percent it becomes the stable release.

        Only `force` ends a pause, overrules the guard, replaces another candidate or reinstates a withdrawn release.
        """
        return self.change(model, wire.RollOut(release_number(release), tier, _percent(percent), force), **options)

    def raise_rollout(
        self, model: str, percent: float, *, tier: str | None = None, **options: Unpack[Options]
    ) -> Rollout:
        """Offer the candidate to more devices, in the tiers that have it. No tier's share falls."""
        return self.change(model, wire.Raise(_percent(percent), tier), **options)

    def pause(self, model: str, *, tier: str | None = None, **options: Unpack[Options]) -> Rollout:
        """Offer the candidate to no more devices. Those that have it keep it."""
        return self.change(model, wire.Pause(tier), **options)

    def resume(
        self, model: str, *, tier: str | None = None, force: bool = False, **options: Unpack[Options]
    ) -> Rollout:
        """End a pause. One made by the guard needs `force`."""
        return self.change(model, wire.Resume(tier, force), **options)

    def complete(self, model: str, *, tier: str | None = None, **options: Unpack[Options]) -> Rollout:
        """Make the candidate the stable release, in the tiers that have it."""
        return self.change(model, wire.Complete(tier), **options)

    def rollback(
        self,
        model: str,
        release: int | None = None,
        *,
        tier: str | None = None,
        candidates: bool = False,
        **options: Unpack[Options],
    ) -> Rollout:
        """Withdraw a release that is on offer: by default the newest candidate, or else the newest stable release.

        A second step back must name its release. With `candidates`, each tier that has a candidate loses its own, and
        no other tier changes.
        """
        return self.change(model, wire.RollBack(_optional(release), tier, candidates), **options)

    def withdraw(self, model: str, release: int, *, tier: str | None = None, **options: Unpack[Options]) -> Rollout:
        """Take any release from the devices that hold it, whether or not it is on offer, or was lost in a restore."""
        return self.change(model, wire.Withdraw(release_number(release), tier), **options)

    def set_guard(self, model: str, on: bool, *, tier: str | None = None, **options: Unpack[Options]) -> Rollout:
        return self.change(model, wire.SetGuard(on, tier), **options)

    def preview_tier(self, model: str, name: str, *, contract: str | None = None, **fields: Any) -> Preview:
        """What `edit_tier` would do."""
        return self.preview(model, _edit(name, fields), contract=contract)

    def edit_tier(self, model: str, name: str, **fields: Any) -> Rollout:
        """Change fields of a `Tier`, other than its floor. None lifts a limit, and `add=True` makes a new tier."""
        options = {key: fields.pop(key) for key in Options.__optional_keys__ & fields.keys()}
        return self.change(model, _edit(name, fields), **options)

    def remove_tier(self, model: str, name: str, **options: Unpack[Options]) -> Rollout:
        return self.change(model, wire.RemoveTier(name), **options)

    def reset_tiers(self, model: str, **options: Unpack[Options]) -> Rollout:
        """Take the rules of the newest stable release, and let later families' rules take over again."""
        return self.change(model, wire.ResetTiers(), **options)

    def deny(
        self,
        model: str,
        variant: str,
        *,
        chip: str | None = None,
        os: str | None = None,
        release: int | None = None,
        **options: Unpack[Options],
    ) -> Rollout:
        """Keep a variant from a chip, an OS version, or the two together. Without `release`, in every release."""
        return self.change(model, wire.Deny(variant, chip, os, _optional(release)), **options)

    def allow(
        self,
        model: str,
        variant: str,
        *,
        chip: str | None = None,
        os: str | None = None,
        release: int | None = None,
        **options: Unpack[Options],
    ) -> Rollout:
        """Lift the denial that was made with these arguments."""
        return self.change(model, wire.Allow(variant, chip, os, _optional(release)), **options)

    def preview(
        self, model: str, change: Change, *, revision: int | None = None, contract: str | None = None
    ) -> Preview:
        """What a change would do, with nothing saved. Its `warnings` say what harm it may do."""
        request = ChangeRequest(change, revision, contract)
        return self._server.call("POST", f"{model_path(model)}/previews", Preview, request)

    def change(
        self, model: str, change: Change, *, reason: str = "", revision: int | None = None, contract: str | None = None
    ) -> Rollout:
        """Make a change. `reason` is for the audit log, and `contract` picks one of several by its hash's start.

        This fails with `ConflictError` if the tiers concerned have changed since `revision`, which is by default
        the one at the start of this call. A pause has no such default: it undoes nothing, and must not lose a race.
        """
        if revision is None and not isinstance(change, wire.Pause):
            seen = self.preview(model, change, contract=contract).before
            revision, contract = seen.revision, seen.contract
        request = ChangeRequest(change, revision, contract, reason)
        return self._server.call("POST", f"{model_path(model)}/changes", Rollout, request)


def _optional(release: int | None) -> int | None:
    return None if release is None else release_number(release)


def _percent(percent: float) -> float:
    try:  # through its text, so that NumPy's float32 0.1 stays 0.1
        return msgspec.convert(str(percent), wire.Percent, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"percent must be a number from 0 to 100, not {percent!r}") from error


def _edit(name: str, fields: dict[str, Any]) -> wire.EditTier:
    try:
        return msgspec.convert({"name": name, **fields}, wire.EditTier)
    except msgspec.ValidationError as error:
        raise InputError(f"the edit of tier {name!r} is not valid: {cause_of(error)}") from error
