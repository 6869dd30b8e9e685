"""The commands that stage and withdraw releases."""

from typing import TYPE_CHECKING

import click

from shrinkship.cli.options import with_client

if TYPE_CHECKING:
    from shrinkship.client import Client
    from shrinkship_registry.admin.rollouts import Rollout


_tier = click.option("--tier", help="One tier; the default is all of them.")


@click.command()
@click.argument("model")
@click.argument("release", type=int)
@_tier
@click.option("--percent", type=click.FloatRange(0, 100), default=100, show_default=True, help="Share of devices.")
@with_client
def rollout(client: "Client", model: str, release: int, tier: str | None, percent: float) -> None:
    """Offer a release to devices."""
    _show(client.rollout(model, release, tier=tier, percent=percent))


@click.command()
@click.argument("model")
@click.argument("release", type=int, required=False)
@_tier
@with_client
def rollback(client: "Client", model: str, release: int | None, tier: str | None) -> None:
    """Withdraw a release; by default the newest on offer."""
    _show(client.rollback(model, release, tier=tier))


def _show(state: "Rollout") -> None:
    from shrinkship_bridge.offer import COHORTS

    for tier in state.tiers:
        parts = [f"stable {tier.stable or 'none'}"]
        if tier.candidate:
            parts.append(f"candidate {tier.candidate} at {100 * tier.cohorts / COHORTS:g}%")
        if tier.withdrawn:
            parts.append(f"withdrawn {' '.join(map(str, tier.withdrawn))}")
        click.echo(f"{tier.rule.name}: {', '.join(parts)}")


COMMANDS = [rollout, rollback]
