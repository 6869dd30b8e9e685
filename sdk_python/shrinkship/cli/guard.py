"""The commands that show the guard, and try it on a simulated fleet."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shrinkship.cli.options import FILE, confirm, json_option, with_client, yes_option
from shrinkship.cli.output import plain, show, table

if TYPE_CHECKING:
    from shrinkship.client import Client
    from shrinkship.simulation import SimulationResult
    from shrinkship_registry.admin.guard import TierGuard

STOPPED_EXIT = 7


@click.command()
@click.argument("model")
@click.option("--check", is_flag=True, help=f"Exit with {STOPPED_EXIT} if a tier is worse, paused or withdrawn.")
@json_option
@with_client
def guard(client: "Client", model: str, check: bool, as_json: bool) -> None:
    """Show the rollout guard's status in each tier, and the trials behind it."""
    found = client.guard(model)
    show(found, as_json, _describe_guard(found) if found else f"No release of {model} is rolled out.")
    if check and any(each.found_harm for each in found):
        raise click.exceptions.Exit(STOPPED_EXIT)


@click.command()
@click.argument("model")
@click.argument("release", type=click.IntRange(1))
@click.option("--config", type=FILE, required=True, help="The device.json that the simulated phones use.")
@click.option("--devices", type=int, default=200, show_default=True, help="Phones, split equally over tiers.")
@click.option("--hours", type=float, default=48, show_default=True, help="The simulated time.")
@click.option("--crash", type=float, default=0, help="The share of devices on which the release crashes, such as 0.05.")
@click.option("--slowdown", type=float, default=1, help="Multiplies the release's timings: 1.3 is 30% slower.")
@click.option("--percent", type=float, help="Install what is live first, then roll the release out to this share.")
@click.option("--tier", help="Simulate, and roll out to, this tier only.")
@click.option("--seed", type=int, default=0, show_default=True, help="Decides phones, cohorts, faults and launches.")
@yes_option
@json_option
@with_client
def simulate(client: "Client", config: Path, yes: bool, as_json: bool, **options: Any) -> None:
    """Rehearse a rollout with simulated phones, each a real bridge. Never use a server that has real devices."""
    from shrinkship import simulation
    from shrinkship_bridge.bridge import read_config

    scenario, device = simulation.Scenario(**options), read_config(config)
    rollout = f"This rolls release {scenario.release} out to {scenario.percent:g}%. " if scenario.percent else ""
    confirm(
        f"{rollout}{plain(device.server)} will take the reports of {scenario.devices:,} simulated phones for real "
        f"ones: they stay in the figures of {scenario.model!r}, and can make the guard stop a rollout. Go on?",
        yes,
    )
    result = simulation.simulate(client, device, scenario)
    show(result, as_json, _describe_run(result))


def _describe_guard(found: "list[TierGuard]") -> str:
    several = len({each.contract for each in found}) > 1
    names = [f"{each.tier} ({each.contract[:8]})" if several else each.tier for each in found]
    rows = [
        (name, status, counts.release, counts.trials, counts.passed, counts.crashed, counts.broken)
        for name, each in zip(names, found, strict=True)
        for status, counts in ((each.status, each.watched), ("(baseline)", each.baseline))
        if counts
    ]
    counted = table(("tier", "status", "release", "trials", "passed", "crashed", "broken"), rows)
    return "\n".join(
        [counted, "", *(plain(f"{name}: {each.summary}") for name, each in zip(names, found, strict=True))]
    )


def _describe_run(result: "SimulationResult") -> str:
    lines = [
        f"Simulated {result.hours:g} hours and {result.check_ins:,} check-ins ({result.failed_check_ins:,} failed).",
        "",
        table(
            ("tier", "devices", "outcomes", "exposed", "running it", "guard"),
            (
                (each.tier, each.devices, each.outcomes, each.exposed, each.running, each.status)
                for each in result.tiers
            ),
        ),
        "",
    ]
    for each in result.tiers:
        lines.append(plain(f"{each.tier}: {each.summary}"))
        if each.stopped_after_hours is not None:
            lines.append(
                f"  That took {each.stopped_after_hours:g} hours and {each.stopped_after_outcomes:,} outcomes, "
                f"with {each.exposed_at_stop:,} devices exposed."
            )
    if result.returns:
        lines.append(f"{result.returns:,} devices went back, and downloaded {result.return_bytes:,} bytes to do so.")
    return "\n".join(lines)


COMMANDS = [guard, simulate]
