"""The commands that stage and withdraw releases, edit tier rules and deny variants."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from shrinkship.cli.changes import changes_rollout, status_text
from shrinkship.cli.options import json_option, with_client
from shrinkship.cli.output import show, table
from shrinkship_registry.admin import rollouts as wire

if TYPE_CHECKING:
    from shrinkship.client import Client


def _percent(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(str(text).strip().removesuffix("%"))) <= 100:
            return value
    raise ValueError(f"give a number from 0 to 100, such as 0.5 or 25, not {text!r}")


def _limit(text: str) -> float | str:
    if text.strip().lower() == "none":
        return "none"
    with suppress(ValueError):
        if 0 < float(text) < float("inf"):
            return float(text)
    raise ValueError(f"give a number above zero, such as 2.5, or none, not {text!r}")


_tier = click.option("--tier", help="One tier; the default is all of them.")
_RELEASE = click.IntRange(1)


@click.command()
@click.argument("model")
@json_option
@with_client
def status(client: "Client", model: str, as_json: bool) -> None:
    """Show what each tier is offered."""
    found = client.rollouts(model)
    show(found, as_json, "\n\n".join(map(status_text, found)) or _nothing_yet(model))


@click.command()
@changes_rollout
@click.argument("release", type=_RELEASE)
@_tier
@click.option("--percent", type=_percent, metavar="PERCENT", default="100", show_default=True, help="Share of devices.")
@click.option("--force", is_flag=True, help="Override a pause, the guard's stop, a withdrawal or another candidate.")
def rollout(release: int, tier: str | None, percent: float, force: bool) -> wire.Change:
    """Offer a release to devices.

    Under 100 percent, RELEASE is the tier's candidate. At 100 it becomes the stable release.
    """
    return wire.RollOut(release, tier, percent, force)


@click.command("raise")
@changes_rollout
@click.argument("percent", type=_percent)
@_tier
def raise_share(percent: float, tier: str | None) -> wire.Change:
    """Offer the candidate to more devices.

    PERCENT is the new share. A tier that has a larger one keeps it.
    """
    return wire.Raise(percent, tier)


@click.command()
@changes_rollout
@_tier
def pause(tier: str | None) -> wire.Change:
    """Stop the candidate from spreading. Devices that have it keep it."""
    return wire.Pause(tier)


@click.command()
@changes_rollout
@_tier
@click.option("--force", is_flag=True, help="Overrule the guard.")
def resume(tier: str | None, force: bool) -> wire.Change:
    """End a pause."""
    return wire.Resume(tier, force)


@click.command()
@changes_rollout
@_tier
def complete(tier: str | None) -> wire.Change:
    """Make the candidate the stable release."""
    return wire.Complete(tier)


@click.command()
@changes_rollout
@click.argument("release", type=_RELEASE, required=False)
@_tier
@click.option("--candidates", is_flag=True, help="Withdraw each tier's own candidate, and change no other tier.")
def rollback(release: int | None, tier: str | None, candidates: bool) -> wire.Change:
    """Go one step back: withdraw the candidate, or else the stable release.

    A second step back must name its RELEASE, so that two people who answer one alarm go back only once.
    """
    return wire.RollBack(release, tier, candidates)


@click.command()
@changes_rollout
@click.argument("release", type=_RELEASE)
@_tier
def withdraw(release: int, tier: str | None) -> wire.Change:
    """Take any release from devices, even one no longer on offer or lost in a restore."""
    return wire.Withdraw(release, tier)


@click.command("set-guard")
@changes_rollout
@click.argument("state", type=click.Choice(["on", "off"], case_sensitive=False))
@_tier
def set_guard(state: str, tier: str | None) -> wire.Change:
    """Turn the guard, which stops a harmful candidate by itself, on or off."""
    return wire.SetGuard(state == "on", tier)


def _denial_options(command: Any) -> Any:
    command = click.option("--release", type=_RELEASE, help="One release; the default is all, later ones too.")(command)
    command = click.option("--os", help="An OS and its major version, such as android-14.")(command)
    command = click.option("--chip", help="A chip, such as sm8550.")(command)
    return click.argument("variant")(command)


@click.command()
@changes_rollout
@_denial_options
def deny(**fields: Any) -> wire.Change:
    """Keep a variant from a chip, an OS version, or the two together."""
    return wire.Deny(**fields)


@click.command()
@changes_rollout
@_denial_options
def allow(**fields: Any) -> wire.Change:
    """Lift the denial that was made with the same arguments."""
    return wire.Allow(**fields)


@click.group()
def tiers() -> None:
    """Show and edit the tier rules."""


@tiers.command("list")
@click.argument("model")
@json_option
@with_client
def list_tiers(client: "Client", model: str, as_json: bool) -> None:
    """Show the rules in force."""
    columns = ["name", "min_ram_mb", "min_speed", "max_download_mb", "max_memory_mb", "max_p95_ms", "max_macs"]
    columns += ["prefer", "fallback"]
    found = client.rollouts(model)
    text = "\n\n".join(
        f"contract {each.contract[:12]}, {'edited' if each.edited else 'as published'}\n"
        + table(columns, ([getattr(tier.rule, name) for name in columns] for tier in each.tiers))
        for each in found
    )
    show(found, as_json, text or _nothing_yet(model))


@tiers.command()
@changes_rollout
@click.argument("name")
@click.option("--add", is_flag=True, help="Make a new tier.")
@click.option("--min-ram-mb", type=click.IntRange(0), help="The least RAM class.")
@click.option("--min-speed", type=click.IntRange(0), help="The least speed class.")
@click.option("--max-download-mb", type=_limit, metavar="N|none", help="The largest full download.")
@click.option("--max-memory-mb", type=_limit, metavar="N|none", help="The memory budget, unless the app has one.")
@click.option("--max-p95-ms", type=_limit, metavar="N|none", help="The latency budget, unless the app has one.")
@click.option("--max-macs", type=_limit, metavar="N|none", help="The most multiply-adds in a call.")
@click.option(
    "--prefer", type=click.Choice(["smallest", "best"], case_sensitive=False), help="Which fitting variant to offer."
)
@click.option("--fallback/--no-fallback", default=None, help="Whether devices may step down to a lower tier's floor.")
@click.option("--max-drop", type=float, hidden=True)
@click.option("--min-metric", type=float, hidden=True)
def edit(**flags: Any) -> wire.Change:
    """Change a tier's rule, after a preview of the effect. Floors are signed, and cannot be edited."""
    given = {name: value for name, value in flags.items() if value is not None}
    fields: dict[str, Any] = {
        name: None if name != "name" and value == "none" else value for name, value in given.items()
    }
    return wire.EditTier(**fields)


@tiers.command()
@changes_rollout
@click.argument("name")
def remove(name: str) -> wire.Change:
    """Remove a tier, after a preview of the effect."""
    return wire.RemoveTier(name)


@tiers.command()
@changes_rollout
def reset() -> wire.Change:
    """Drop the edits, and follow the families' rules again."""
    return wire.ResetTiers()


def _nothing_yet(model: str) -> str:
    return f"Nothing is rolled out. To start: shrinkship rollout {model} RELEASE --percent 1"


COMMANDS = [status, rollout, raise_share, pause, resume, complete, rollback, withdraw, set_guard, deny, allow, tiers]
