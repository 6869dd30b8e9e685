"""The commands that publish releases and set up apps."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shrinkship.cli.options import FILE, with_client

if TYPE_CHECKING:
    from shrinkship.client import Client


@click.command()
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path), default="signing.pem")
def keygen(path: Path) -> None:
    """Make a signing key, and print its public half."""
    from shrinkship import keys

    click.echo(keys.public_pem(keys.make_key(path)), nl=False)


@click.command()
@click.argument("model")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--signing-key", type=FILE, multiple=True, required=True, help="A private key; may be repeated.")
@click.option("--new-contract", is_flag=True, help="Allow inputs or outputs that differ from earlier releases'.")
@click.option("--min-release", type=click.IntRange(0), default=0, help="Devices refuse releases below this for good.")
@click.option("--bundled", is_flag=True, help="The release ships inside an app, so keep building patches from it.")
@with_client
def publish(client: "Client", model: str, folder: Path, **options: Any) -> None:
    """Sign a saved family, and publish it as a release."""
    from shrinkship.family import Family

    client.publish(model, Family.load(folder), **options)


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.option("--trusted-key", type=FILE, multiple=True, required=True, help="A key file; may be repeated.")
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


@click.command()
@click.argument("model")
@click.argument("release", type=int)
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), required=True, help="The folder.")
@click.option(
    "--trusted-key",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    required=True,
    help="A key that signed the release; may be repeated.",
)
@click.option("--variant", multiple=True, help="May be repeated; the default is the smallest for each runtime.")
@with_client
def bundle(
    client: "Client", model: str, release: int, output: Path, trusted_key: tuple[Path, ...], variant: tuple[str, ...]
) -> None:
    """Write a release to ship inside an app."""
    client.bundle(model, release, output, trusted_keys=trusted_key, variants=variant)
    click.echo(f"Release {release} of {model} is in {output}. Releases published from now on get a patch from it.")


COMMANDS = [keygen, publish, device_config, bundle]
