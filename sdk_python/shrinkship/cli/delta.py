"""`shrinkship delta`: make and apply patches by hand."""

from pathlib import Path

import click

from shrinkship.cli.options import FILE, NEW_FILE
from shrinkship.cli.output import writing


@click.group()
def delta() -> None:
    """Make and apply exact patches between two files."""


@delta.command()
@click.argument("old", type=FILE)
@click.argument("new", type=FILE)
@click.option("-o", "--output", "patch", type=NEW_FILE, required=True, help="Where to write the patch.")
def make(old: Path, new: Path, patch: Path) -> None:
    """Write the patch that turns OLD into NEW."""
    from shrinkship_registry.delta import make_patch

    if patch.exists() and (patch.samefile(old) or patch.samefile(new)):
        raise click.BadParameter(f"the patch would overwrite {patch}", param_hint="-o")
    with writing(patch):
        made = make_patch(old, new, patch)
    click.echo(f"{patch}: {made.size:,} bytes, for a file of {new.stat().st_size:,}")


@delta.command()
@click.argument("old", type=FILE)
@click.argument("patch", type=FILE)
@click.option("-o", "--output", "new", type=NEW_FILE, required=True, help="Where to write the result.")
def apply(old: Path, patch: Path, new: Path) -> None:
    """Rebuild a file from OLD and PATCH, and check its hash."""
    from shrinkship_bridge.patch import apply_patch

    with writing(new):
        result = apply_patch(old, patch, new)
    click.echo(f"{new}: {result.size:,} bytes, SHA-256 {result.sha256}")
