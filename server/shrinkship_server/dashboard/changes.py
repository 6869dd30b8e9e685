"""Every control: the URL describes a change, the page shows what it would do, and a POST makes it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, get_args

from flask import flash, g, render_template, request
from msgspec import Struct
from msgspec.structs import replace
from werkzeug.exceptions import NotFound

from shrinkship_bridge.errors import InputError, ShrinkshipError
from shrinkship_bridge.protocol.basics import Count, Name
from shrinkship_registry import rollouts
from shrinkship_registry.admin.common import ContractPrefix, Reason
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.admin.rollouts import Change, ChangeRequest, Preview, Rollout
from shrinkship_registry.errors import StaleError, status_of
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import list_releases, read_numbered
from shrinkship_registry.rollouts.history import Entry
from shrinkship_server.dashboard.controls import CONTROLS, Control, to_confirm
from shrinkship_server.dashboard.forms import FormError, convert_fields, known_fields
from shrinkship_server.dashboard.routing import Answer, Site, carried_reason, go_to, user
from shrinkship_server.selection import previews

RECENT_RELEASES = 20  # whose variants and tiers a form lists, beside those on offer
_KINDS = {kind.__struct_config__.tag: kind for kind in get_args(Change)}


class Seen(Struct):
    """The state that the operator last saw: the `revision` of one contract's rollout, or `revisions_of` them all."""

    contract: ContractPrefix | None = None
    revision: Count | None = None
    revisions: str | None = None


class Approval(Struct):
    """`revision` is the one that the review showed."""

    revision: Count
    reason: Reason | None = None
    confirmed: bool = False


def add_pages(site: Site) -> None:
    registry = site.registry

    @site.page("/models/<model>/changes/<action>", "operator", "GET POST")
    def change(model: Name, action: str) -> Answer:
        if not (control := CONTROLS.get(action)):
            raise NotFound("there is no such control")
        if action == "withdraw" and "ask" in request.args:
            control = control._replace(asks=True)
        if control.asks and "review" not in request.args:
            return _page(registry, model, action, control)
        wanted: ChangeRequest | None = None
        plan: Preview | None = None
        problem: ShrinkshipError | None = None
        try:
            wanted = _read_change(registry, model, action)
            if approval := _read_approval():
                wanted = replace(wanted, revision=approval.revision, reason=approval.reason or "")
            plan = previews.preview(registry, model, wanted, user())
            control = control._replace(warning=to_confirm(control, wanted.change, plan))
            if approval and plan.detail:
                _check_approval(approval, control)
                rollouts.apply(registry, model, wanted, user().name)
                site.catalogue.refresh()
                return _done(model, control, plan.detail)
        except ShrinkshipError as error:
            problem, plan = error, plan if isinstance(error, InputError) else None
        # A double click sends the change twice, and Back asks for its review again.
        if wanted and not (plan and plan.detail) and (made := _made_already(registry, model, wanted)):
            if request.method == "POST":
                return _done(model, control, made.detail)
            return _page(registry, model, action, control, made=made)
        return _page(registry, model, action, control, problem, plan=plan)


def revisions_of(shown: Sequence[Rollout]) -> str:
    """The revisions of all of a model's rollouts as one field, for a form in which the release decides the contract."""
    return ".".join(f"{each.contract[:8]}-{each.revision}" for each in shown) or "none"


def _read_change(registry: Registry, model: str, action: str) -> ChangeRequest:
    """The change that the URL describes. An empty field is None, which means every tier, or no limit."""
    kind = _KINDS[action]
    typed = known_fields(_edited_fields(), [*kind.__struct_fields__, *Seen.__struct_fields__])
    change, seen = convert_fields(typed, kind), convert_fields(typed, Seen)
    if seen.revision is not None or not seen.revisions:
        return ChangeRequest(change, seen.revision, seen.contract)
    wanted = ChangeRequest(change, None, seen.contract)
    found = re.search(f"{rollouts.target(registry, model, wanted).contract[:8]}-([0-9]{{1,9}})", seen.revisions)
    return replace(wanted, revision=int(found[1]) if found else 0)


def _edited_fields() -> dict[str, list[str]]:
    """The URL's fields, less those that the operator left as the form showed them. Those would undo others' edits."""
    args = request.args
    return {name: args.getlist(name) for name in args if name[:4] != "was_" and args[name] != args.get(f"was_{name}")}


def _read_approval() -> Approval | None:
    if request.method != "POST":
        return None
    return convert_fields(known_fields(dict(request.form.lists()), Approval.__struct_fields__), Approval)


def _check_approval(approval: Approval, control: Control) -> None:
    if not approval.reason:
        raise InputError("give a reason, for the audit log")
    if control.warning and not approval.confirmed:
        raise InputError("tick the box to confirm")


def _made_already(registry: Registry, model: str, wanted: ChangeRequest) -> Entry | None:
    with suppress(ShrinkshipError):  # the request is about no rollout, which its page says
        return rollouts.made_already(registry, model, wanted, user().name)
    return None


def _done(model: str, control: Control, detail: str) -> Answer:
    flash(f"{control.title}: {detail}"[:500])  # it travels in a cookie
    return go_to(control.page, model=model)


def _page(
    registry: Registry, model: str, action: str, control: Control, problem: ShrinkshipError | None = None, **shown: Any
) -> Answer:
    contract = request.args.get("contract", "").strip()
    numbers = [each.number for each in list_releases(registry, model) if each.contract.startswith(contract)]
    everything = rollouts.read_rollouts(registry, model)
    rolled_out = [each for each in everything if each.contract.startswith(contract)]
    recent = set(numbers[:RECENT_RELEASES]).union(*(each.offered for each in rolled_out))
    releases = read_numbered(registry, model, recent)[::-1]
    args, stale = {name: values[0] for name, values in _edited_fields().items()}, isinstance(problem, StaleError)
    if stale:  # the page says what has changed, so from here on that counts as seen
        args.pop("revision", None)
    if stale or not (args.get("revision") or args.get("revisions")):
        args["revisions"] = revisions_of(everything)
    if reason := carried_reason():
        args["reason"] = reason
    if isinstance(problem, FormError):
        g.refused = problem
    page = render_template(
        "change.html",
        action=action,
        control=control,
        args=args,
        problem=problem,
        stale=stale,
        numbers=numbers,
        releases=releases,
        contracts=[each.contract[:12] for each in everything],
        rules=[rule for each in rolled_out for rule in each.rules],
        tier_names=_tier_names(rolled_out, releases if action == "rollout" else ()),
        **shown,
    )
    return page, status_of(problem) if problem else 200


def _tier_names(rolled_out: Sequence[Rollout], releases: Sequence[ReleaseInfo]) -> list[str]:
    """The tiers that a form can name: those rolled out, and those of releases whose contract has no rollout yet."""
    started = {each.contract for each in rolled_out}
    rules = [each.rules for each in rolled_out] + [
        [*each.family.tiers] for each in releases if each.contract not in started
    ]
    return list(dict.fromkeys(rule.name for own in rules for rule in own))
