"""Every control: the URL describes a change, the page shows what it would do, and a POST makes it."""

from typing import NamedTuple

from flask import flash, render_template, request
from msgspec import Struct
from msgspec.structs import replace
from werkzeug.exceptions import NotFound

from shrinkship_bridge.errors import InputError, ShrinkshipError
from shrinkship_bridge.wire import Count, Name
from shrinkship_registry import rollouts
from shrinkship_registry.admin.common import Reason
from shrinkship_registry.admin.rollouts import ChangeRequest, Preview
from shrinkship_registry.errors import status_of
from shrinkship_registry.releases import list_releases, read_numbered
from shrinkship_server.bodies import convert_text
from shrinkship_server.dashboard.routing import Answer, Site, go_to, user
from shrinkship_server.selection import previews


class Control(NamedTuple):
    """`asks` says that a form comes before the review. `warning` is what the operator must confirm."""

    title: str
    lead: str
    page: str = "rollouts"
    asks: bool = False
    warning: str = ""


class Approval(Struct):
    """`revision` is the one that the review showed."""

    revision: Count
    reason: Reason
    confirmed: bool = False


RECENT_RELEASES = 20  # whose variants a form lists, beside those on offer
_TAKES_AWAY = "Devices that hold this release drop it at their next check-in."
_GOES_BACK = "This withdraws a newer release, and devices that hold it drop it at their next check-in."
_FORCES = "This overrules a pause, a withdrawal, another candidate or the guard."
CONTROLS = {
    "rollout": Control("Roll out", "Offer a release to a share of the devices.", asks=True),
    "raise": Control("Raise", "Offer the candidate to more devices.", asks=True),
    "pause": Control("Pause", "No more devices get the candidate. Those that have it keep it."),
    "resume": Control("Resume", "The candidate spreads again, at the share that it had."),
    "complete": Control("Complete", "The candidate becomes the stable release, for every device."),
    "rollback": Control("Roll back", "Devices return to the release that they had before.", warning=_TAKES_AWAY),
    "withdraw": Control("Withdraw", "Take a release away, whether or not it is on offer.", warning=_TAKES_AWAY),
    "set-guard": Control("Switch the guard", "While it is off, nothing stops a harmful candidate.", "rules"),
    "edit-tier": Control("Save tier", "Floors are signed into releases, and cannot change here.", "rules", asks=True),
    "remove-tier": Control("Remove tier", "Its devices join the highest other tier whose rule they meet.", "rules"),
    "reset-tiers": Control("Reset tiers", "Drop the edits, and follow the families' rules again.", "rules"),
    "deny": Control("Deny variant", "Keep a variant from a chip, an OS version, or both.", "rules", asks=True),
    "allow": Control("Lift denial", "These devices may run the variant again.", "rules"),
}


def add_pages(site: Site) -> None:
    registry = site.registry

    @site.page("/models/<model>/changes/<action>", "operator", "GET POST")
    def change(model: Name, action: str) -> Answer:
        if not (control := CONTROLS.get(action)):
            raise NotFound("there is no such control")
        plan: Preview | None = None
        problem: ShrinkshipError | None = None
        try:
            if not control.asks or "review" in request.args:
                wanted = _read_change(action)
                if getattr(wanted.change, "force", False):
                    control = control._replace(warning=_FORCES)
                plan = previews.preview(registry, model, wanted)
                if plan.withdraws and not control.warning:
                    control = control._replace(warning=_GOES_BACK)
                if request.method == "POST":
                    rollouts.apply(registry, model, _approved(wanted, control), user().name)
                    site.catalogue.refresh()
                    flash(f"{control.title}: {plan.detail or 'nothing had to change'}"[:500])  # it travels in a cookie
                    return go_to(control.page, model=model)
        except ShrinkshipError as error:
            problem, plan = error, plan if isinstance(error, InputError) else None
        contract = request.args.get("contract", "")
        numbers = [each.number for each in list_releases(registry, model) if each.contract.startswith(contract)]
        rolled_out = [each for each in rollouts.read_rollouts(registry, model) if each.contract.startswith(contract)]
        recent = set(numbers[:RECENT_RELEASES]).union(*(each.offered for each in rolled_out))
        page = render_template(
            "change.html",
            action=action,
            control=control,
            plan=plan,
            problem=problem and str(problem),
            conflict=problem and status_of(problem) == 409,
            numbers=numbers,
            releases=read_numbered(registry, model, recent)[::-1],
            rollouts=rolled_out,
        )
        return page, status_of(problem) if problem else 200


def _read_change(action: str) -> ChangeRequest:
    """An empty field is null: every tier, or no limit."""
    fields = {name: value.strip() or None for name, value in request.args.items() if name != "review"}
    outer = {name: fields.pop(name, None) for name in ("revision", "contract")}
    return convert_text({"change": fields | {"action": action}, **outer}, ChangeRequest, "the change")


def _approved(wanted: ChangeRequest, control: Control) -> ChangeRequest:
    approval = convert_text(request.form.to_dict(), Approval, "the form")
    if not approval.reason.strip():
        raise InputError("give a reason, for the audit log")
    if control.warning and not approval.confirmed:
        raise InputError("tick the box to confirm")
    return replace(wanted, revision=approval.revision, reason=approval.reason.strip())
