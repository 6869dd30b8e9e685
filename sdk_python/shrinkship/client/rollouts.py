"""Staging and withdrawing releases, tier rules and denials."""

from typing import Any, TypedDict, Unpack

import msgspec

from shrinkship.client.base import ClientBase, model_path, release_number
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import cause_of
from shrinkship_registry.admin import rollouts as wire
from shrinkship_registry.admin.rollouts import Change, ChangeRequest, Preview, Rollout


class ChangeOptions(TypedDict, total=False):
    """The options that every change of a rollout takes. `Client.change` describes them."""

    reason: str
    revision: int | None
    contract: str | None


class RolloutCalls(ClientBase):
    """The methods of `Client` for rollouts. Each tier has a stable release and at most one candidate."""

    def rollouts(self, model: str) -> list[Rollout]:
        """The state of a model's rollouts.

        Args:
            model: The model's name.

        Returns:
            One for each contract that has been rolled out. Each has a `revision`, its `denials`, and `tiers` with their
            `stable` release, `candidate` and `percent`.
        """
        return self._server.call("GET", f"{model_path(model)}/rollouts", list[Rollout])

    def rollout(
        self,
        model: str,
        release: int,
        *,
        tier: str | None = None,
        percent: float = 100,
        force: bool = False,
        **options: Unpack[ChangeOptions],
    ) -> Rollout:
        """Offer a release to a share of the devices. This needs the operator role, as every change of a rollout does.

        Args:
            model: The model's name.
            release: The release's number.
            tier: The one tier to change. The default is every tier.
            percent: The share of devices, in steps of 0.001. Under 100 the release is the tier's candidate. At 100 it
                becomes the stable release, and any newer ones in the tier are withdrawn.
            force: End a pause, overrule the guard, replace another candidate or reinstate a withdrawn release.
            **options: `reason`, `revision` and `contract`, as in `change`.

        Returns:
            The rollout after the change.

        Raises:
            ConflictError: The change needs `force`, or someone else has just changed the tier.
        """
        return self.change(model, wire.RollOut(release_number(release), tier, _percent(percent), force), **options)

    def raise_rollout(
        self, model: str, percent: float, *, tier: str | None = None, **options: Unpack[ChangeOptions]
    ) -> Rollout:
        """Offer the candidate to more devices, in the tiers that have it.

        Args:
            model: The model's name.
            percent: The new share of devices. A tier that has a larger one keeps it.
            tier: The one tier to change. The default is every tier.
            **options: `reason`, `revision` and `contract`, as in `change`.

        Returns:
            The rollout after the change.

        Raises:
            ConflictError: The candidate is paused, by a person or by the guard.
        """
        return self.change(model, wire.Raise(_percent(percent), tier), **options)

    def pause(self, model: str, *, tier: str | None = None, **options: Unpack[ChangeOptions]) -> Rollout:
        """Offer the candidate to no more devices. Those that have it keep it.

        Args:
            model: The model's name.
            tier: The one tier to change. The default is every tier.
            **options: `reason`, `revision` and `contract`, as in `change`.

        Returns:
            The rollout after the change.
        """
        return self.change(model, wire.Pause(tier), **options)

    def resume(
        self, model: str, *, tier: str | None = None, force: bool = False, **options: Unpack[ChangeOptions]
    ) -> Rollout:
        """End a pause, at the same share of devices.

        Args:
            model: The model's name.
            tier: The one tier to change. The default is every tier.
            force: Also end a pause that the guard made. The guard then judges the candidate on new outcomes only.
            **options: `reason`, `revision` and `contract`, as in `change`.

        Returns:
            The rollout after the change.

        Raises:
            ConflictError: The guard made the pause, and `force` is not given.
        """
        return self.change(model, wire.Resume(tier, force), **options)

    def complete(self, model: str, *, tier: str | None = None, **options: Unpack[ChangeOptions]) -> Rollout:
        """Make the candidate the stable release, in the tiers that have it.

        Args:
            model: The model's name.
            tier: The one tier to change. The default is every tier.
            **options: `reason`, `revision` and `contract`, as in `change`.

        Returns:
            The rollout after the change.

        Raises:
            ConflictError: The candidate is paused, by a person or by the guard.
        """
        return self.change(model, wire.Complete(tier), **options)

    def rollback(
        self,
        model: str,
        release: int | None = None,
        *,
        tier: str | None = None,
        candidates: bool = False,
        **options: Unpack[ChangeOptions],
    ) -> Rollout:
        """Withdraw a release that is on offer. Devices return to the one before it after their next check-in.

        Args:
            model: The model's name.
            release: The release's number. The default is the newest candidate, or else the newest stable release.
            tier: The one tier to change. The default is every tier.
            candidates: Withdraw each tier's own candidate, and change no tier that has none.
            **options: `reason`, `revision` and `contract`, as in `change`.

        Returns:
            The rollout after the change.

        Raises:
            ConflictError: The last step was a rollback too, and `release` is not given. So two people who answer one
                alarm go back one release, not two.
        """
        return self.change(model, wire.RollBack(_optional_release(release), tier, candidates), **options)

    def withdraw(
        self, model: str, release: int, *, tier: str | None = None, **options: Unpack[ChangeOptions]
    ) -> Rollout:
        """Take any release from the devices that hold it, even one that is no longer on offer or was lost in a restore.

        Args:
            model: The model's name.
            release: The release's number.
            tier: The one tier to change. The default is every tier.
            **options: `reason`, `revision` and `contract`, as in `change`.

        Returns:
            The rollout after the change.
        """
        return self.change(model, wire.Withdraw(release_number(release), tier), **options)

    def set_guard(self, model: str, on: bool, *, tier: str | None = None, **options: Unpack[ChangeOptions]) -> Rollout:
        """Turn the guard, which stops a harmful candidate by itself, on or off. It is on by default.

        Args:
            model: The model's name.
            on: Whether the guard may stop candidates. Turning it off ends no stop that it has made.
            tier: The one tier to change. The default is every tier.
            **options: `reason`, `revision` and `contract`, as in `change`.

        Returns:
            The rollout after the change.
        """
        return self.change(model, wire.SetGuard(on, tier), **options)

    def preview_tier(self, model: str, name: str, *, contract: str | None = None, **fields: Any) -> Preview:
        """Show what `edit_tier` would do, and save nothing.

        Args:
            model: The model's name.
            name: The tier's name.
            contract: As in `change`.
            **fields: The tier's fields, as in `edit_tier`.

        Returns:
            A preview, whose `moves` list the classes of RAM and speed that would change their tier or variant.
        """
        return self.preview(model, _tier_edit(name, fields), contract=contract)

    def edit_tier(self, model: str, name: str, **fields: Any) -> Rollout:
        """Change a tier's rule, or add a tier. Later families' rules then no longer take over, until `reset_tiers`.

        Args:
            model: The model's name.
            name: The tier's name.
            **fields: Any of `min_ram_mb`, `min_speed`, `max_download_mb`, `max_memory_mb`, `max_p95_ms`, `max_macs`,
                `prefer` and `fallback`, as in `Tier`. None lifts a limit, and `add=True` makes a new tier. `reason`,
                `revision` and `contract` are as in `change`.

        Returns:
            The rollout after the change.

        Raises:
            InputError: A field is unknown, or is a floor. Floors are signed into each release, and cannot be edited.
        """
        options = {key: fields.pop(key) for key in ChangeOptions.__optional_keys__ & fields.keys()}
        return self.change(model, _tier_edit(name, fields), **options)

    def remove_tier(self, model: str, name: str, **options: Unpack[ChangeOptions]) -> Rollout:
        """Remove a tier that has no candidate. Its devices join the highest other tier whose rule they meet.

        Args:
            model: The model's name.
            name: The tier's name.
            **options: `reason`, `revision` and `contract`, as in `change`.

        Returns:
            The rollout after the change.
        """
        return self.change(model, wire.RemoveTier(name), **options)

    def reset_tiers(self, model: str, **options: Unpack[ChangeOptions]) -> Rollout:
        """Drop all edits of the tiers: take the newest stable release's rules, and let later families' take over again.

        Args:
            model: The model's name.
            **options: `reason`, `revision` and `contract`, as in `change`.

        Returns:
            The rollout after the change.
        """
        return self.change(model, wire.ResetTiers(), **options)

    def deny(
        self,
        model: str,
        variant: str,
        *,
        chip: str | None = None,
        os: str | None = None,
        release: int | None = None,
        **options: Unpack[ChangeOptions],
    ) -> Rollout:
        """Keep a variant from a chip, an OS version, or devices with both. They move to their next choice.

        Args:
            model: The model's name.
            variant: The variant's name.
            chip: A chip as devices report it, such as "sm8550".
            os: An OS and its major version, such as "android-14".
            release: Deny it in this release only. The default is every release of the contract, later ones too.
            **options: `reason`, `revision` and `contract`, as in `change`.

        Returns:
            The rollout after the change.
        """
        return self.change(model, wire.Deny(variant, chip, os, _optional_release(release)), **options)

    def allow(
        self,
        model: str,
        variant: str,
        *,
        chip: str | None = None,
        os: str | None = None,
        release: int | None = None,
        **options: Unpack[ChangeOptions],
    ) -> Rollout:
        """Lift a denial. A device that has moved to another variant stays on it until the next release.

        Args:
            model: The model's name.
            variant: The variant's name.
            chip: As it was given to `deny`.
            os: As it was given to `deny`.
            release: As it was given to `deny`.
            **options: `reason`, `revision` and `contract`, as in `change`.

        Returns:
            The rollout after the change.
        """
        return self.change(model, wire.Allow(variant, chip, os, _optional_release(release)), **options)

    def preview(
        self, model: str, change: Change, *, revision: int | None = None, contract: str | None = None
    ) -> Preview:
        """Show what a change would do, and save nothing. Any token may do this.

        Args:
            model: The model's name.
            change: One of the changes in `shrinkship_registry.admin.rollouts`, such as `RollOut(2, percent=5)`.
            revision: Fail if the tiers concerned have changed since this `Rollout.revision`.
            contract: As in `change`.

        Returns:
            The rollout `before` and `after`, the change in words as `detail`, and `warnings` of the harm that it may
            do.
        """
        request = ChangeRequest(change, revision, contract)
        return self._server.call("POST", f"{model_path(model)}/previews", Preview, request)

    def change(
        self, model: str, change: Change, *, reason: str = "", revision: int | None = None, contract: str | None = None
    ) -> Rollout:
        """Make any change of a rollout. `rollout`, `pause` and the others call this, which needs the operator role.

        Args:
            model: The model's name.
            change: One of the changes in `shrinkship_registry.admin.rollouts`, such as `RollOut(2, percent=5)`.
            reason: Why, for the audit log.
            revision: The `Rollout.revision` that the decision was based on. The default is the one at the start of this
                call. A pause has no such default: it undoes nothing, and must not lose a race.
            contract: The start of a contract's hash. It is needed if the model has several, and the change names no
                release.

        Returns:
            The rollout after the change.

        Raises:
            ConflictError: The tiers concerned have changed since `revision`, or the change would undo a decision of
                someone else's. No tier is changed.
        """
        if revision is None and not isinstance(change, wire.Pause):
            current = self.preview(model, change, contract=contract).before
            revision, contract = current.revision, current.contract
        request = ChangeRequest(change, revision, contract, reason)
        return self._server.call("POST", f"{model_path(model)}/changes", Rollout, request)


def _optional_release(release: int | None) -> int | None:
    return None if release is None else release_number(release)


def _percent(percent: float) -> float:
    try:  # converted from text, so that NumPy's float32 0.1 stays 0.1
        return msgspec.convert(str(percent), wire.Percent, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"percent must be a number from 0 to 100, not {percent!r}") from error


def _tier_edit(name: str, fields: dict[str, Any]) -> wire.EditTier:
    try:
        return msgspec.convert({"name": name, **fields}, wire.EditTier)
    except msgspec.ValidationError as error:
        raise InputError(f"the edit of tier {name!r} is not valid: {cause_of(error)}") from error
