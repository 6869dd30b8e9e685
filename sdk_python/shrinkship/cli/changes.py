"""How every command that changes a rollout runs: preview, confirm, and send the revision that was shown."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from shrinkship.cli.options import confirm, json_option, reason_option, with_client, yes_option
from shrinkship.cli.output import plain, show, table
from shrinkship_registry.admin.rollouts import Allow, Change, Complete, Pause, Preview, Raise, Resume, RollOut, Rollout

if TYPE_CHECKING:
    from shrinkship.client import Client


def changes_rollout(build: Callable[..., Change]) -> Callable[..., None]:
    """Turn `build`, which makes a `Change` from its own arguments, into a command with the shared options."""

    @click.option("--contract", help="The start of a contract's hash, if the model has several.")
    @click.option("--revision", type=click.IntRange(0), help="Fail if the tiers have changed since this revision.")
    @click.option("--dry-run", is_flag=True, help="Only show what would change.")
    @reason_option
    @yes_option
    @json_option
    @with_client
    @functools.wraps(build)
    def run(
        client: "Client",
        *,
        model: str,
        contract: str | None,
        revision: int | None,
        dry_run: bool,
        reason: str,
        yes: bool,
        as_json: bool,
        **arguments: Any,
    ) -> None:
        change = build(**arguments)
        plan = client.preview(model, change, revision=revision, contract=contract and contract.strip().lower())
        if dry_run:
            show(plan, as_json, _preview_text(plan))
            return
        click.echo(_preview_text(plan), err=True)
        state = plan.before
        if plan.detail:
            if _must_ask(change, plan):
                confirm("Make this change?", yes)
            seen = revision if isinstance(change, Pause) else state.revision
            state = client.change(model, change, reason=reason, revision=seen, contract=state.contract)
        show(state, as_json, status_text(state))

    return click.argument("model")(run)


def status_text(rollout: Rollout) -> str:
    lines = [f"{rollout.model}, contract {rollout.contract[:12]}, revision {rollout.revision}"]
    for tier in rollout.tiers:
        lines.append(f"{tier.rule.name}: {tier.summary}")
        if tier.stopped:
            lines.append(f"  the guard stopped release {tier.stopped_release}: {plain(tier.stopped)}")
    lines += [f"denied: {each.summary}" for each in rollout.denials]
    if rollout.edited:
        lines.append("The tier rules are edited, so no family's rules take over.")
    return "\n".join(lines)


def _must_ask(change: Change, plan: Preview) -> bool:
    """Whether the change needs a confirmation, or `--yes`.

    A pause never does, as it may be urgent. At a terminal all others do. A script needs none for a step forward that
    withdraws nothing, forces nothing and has no warning of harm.
    """
    if isinstance(change, Pause):
        return False
    if sys.stdin.isatty() or not isinstance(change, RollOut | Raise | Resume | Complete | Allow):
        return True
    return plan.withdraws or plan.is_risky or getattr(change, "force", False)


def _preview_text(plan: Preview) -> str:
    lines = plan.detail.split("; ") if plan.detail else ["Nothing to change."]
    if plan.moves:
        rows = ((_span(m.ram_mb), _span(m.speed), m.before.summary, m.after.summary) for m in plan.moves)
        lines += ["", table(("RAM (MB)", "speed", "before", "after"), rows), ""]
    elif plan.before.tiers and plan.before.rules != plan.after.rules:
        lines.append("No class of device changes its tier or its first variant.")
    lines += [f"Warning: {plain(each.text)}" for each in plan.warnings]
    return "\n".join(lines)


def _span(ends: tuple[int, int]) -> str:
    return "-".join(map(str, dict.fromkeys(ends)))
