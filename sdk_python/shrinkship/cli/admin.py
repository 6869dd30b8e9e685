"""The commands that wrap the client."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from shrinkship.client import Client
    from shrinkship_registry.admin import Rollout

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_tier = click.option("--tier", help="One tier; the default is all of them.")


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that name a server, and pass the command a client as its first argument."""

    @click.option("--url", envvar="SHRINKSHIP_URL", show_envvar=True, required=True, help="The server.")
    @click.option("--token", envvar="SHRINKSHIP_TOKEN", show_envvar=True, help="The admin token.")
    @click.option("--token-file", type=_FILE, help="A file that holds the token, such as admin.token.")
    @click.option("--allow-http", is_flag=True, help="Send the token over plain HTTP to a host other than loopback.")
    @functools.wraps(command)
    def connected(url: str, token: str | None, token_file: Path | None, allow_http: bool, **arguments: Any) -> None:
        from shrinkship.client import Client

        token = token_file.read_text("utf-8", "replace") if token_file else token
        if token is None:
            raise click.UsageError("give --token-file, or set SHRINKSHIP_TOKEN")
        command(Client(url, token, allow_http=allow_http), **arguments)

    return connected


@click.command()
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path), default="signing.pem")
def keygen(path: Path) -> None:
    """Make a signing key, and print its public half."""
    from shrinkship import keys

    click.echo(keys.public_pem(keys.make_key(path)), nl=False)


@click.command()
@click.argument("model")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--signing-key", type=_FILE, multiple=True, required=True, help="A private key; may be repeated.")
@click.option("--new-contract", is_flag=True, help="Allow inputs or outputs that differ from earlier releases'.")
@click.option("--min-release", type=click.IntRange(0), default=0, help="Devices refuse releases below this for good.")
@click.option("--bundled", is_flag=True, help="The release ships inside an app, so keep building patches from it.")
@with_client
def publish(client: "Client", model: str, folder: Path, **options: Any) -> None:
    """Sign a saved family, and publish it as a release."""
    from shrinkship.family import Family

    client.publish(model, Family.load(folder), **options)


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


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.option("--trusted-key", type=_FILE, multiple=True, required=True, help="A key file; may be repeated.")
@click.option("--server", help="The URL that devices use, if it is not --url.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, allow_dash=True), default="-", help="File to write.")
@with_client
def device_config(
    client: "Client", models: tuple[str, ...], trusted_key: tuple[Path, ...], server: str | None, output: str
) -> None:
    """Write the device.json for an app."""
    import msgspec

    config = client.device_config(models, trusted_keys=trusted_key, server=server)
    with click.open_file(output, "wb") as stream:
        stream.write(msgspec.json.format(msgspec.json.encode(config)) + b"\n")


def _show(state: "Rollout") -> None:
    from shrinkship_bridge.offer import COHORTS

    for tier in state.tiers:
        parts = [f"stable {tier.stable or 'none'}"]
        if tier.candidate:
            parts.append(f"candidate {tier.candidate} at {100 * tier.cohorts / COHORTS:g}%")
        if tier.withdrawn:
            parts.append(f"withdrawn {' '.join(map(str, tier.withdrawn))}")
        click.echo(f"{tier.rule.name}: {', '.join(parts)}")
