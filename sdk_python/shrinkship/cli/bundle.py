"""`shrinkship bundle`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from shrinkship.cli.admin import with_client

if TYPE_CHECKING:
    from shrinkship.client import Client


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
