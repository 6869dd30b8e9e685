"""`shrinkship delta`: make and apply patches by hand."""

from pathlib import Path

import click

EXISTING = click.Path(exists=True, dir_okay=False, path_type=Path)
WRITTEN = click.Path(dir_okay=False, path_type=Path)


@click.group()
def delta() -> None:
    """Make and apply exact patches between two files."""


@delta.command()
@click.argument("old", type=EXISTING)
@click.argument("new", type=EXISTING)
@click.option("-o", "--output", "patch", type=WRITTEN, required=True, help="Where to write the patch.")
def make(old: Path, new: Path, patch: Path) -> None:
    """Write the patch that turns OLD into NEW."""
    from shrinkship_registry.delta import make_patch

    if patch.exists() and (patch.samefile(old) or patch.samefile(new)):
        raise click.BadParameter(f"the patch would overwrite {patch}", param_hint="-o")
    size = new.stat().st_size
    click.echo(f"{patch}: {make_patch(old, new, patch).size:,} bytes, for a file of {size:,}")


@delta.command()
@click.argument("old", type=EXISTING)
@click.argument("patch", type=EXISTING)
@click.option("-o", "--output", "new", type=WRITTEN, required=True, help="Where to write the result.")
def apply(old: Path, patch: Path, new: Path) -> None:
    """Rebuild a file from OLD and PATCH, and check its hash."""
    from shrinkship_bridge.patch import apply_patch

    result = apply_patch(old, patch, new)
    click.echo(f"{new}: {result.size:,} bytes, SHA-256 {result.sha256}")
