"""`shrinkship compress`."""

import tempfile
from pathlib import Path

import click

from shrinkship.cli.options import FILE
from shrinkship.cli.output import writing
from shrinkship_registry.extras import needs_extra

REPORT = "report.html"


@click.command()
@click.argument("path", metavar="RECIPE", type=FILE)
@click.option("--minutes", type=float, help="The search's time limit.  [default: the recipe's]")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The folder to write.  [default: the recipe's]")
@click.option("--check", is_flag=True, help="Only check the recipe. None of its code is run.")
def compress(path: Path, minutes: float | None, output: Path | None, check: bool) -> None:
    """Compress a model as a TOML recipe says, and save the family with a report."""
    from shrinkship.family import UnmetTierError
    from shrinkship.family.report import write_report
    from shrinkship.recipe import read_recipe

    overrides = {"max_minutes": minutes, "output": output and str(output.absolute())}
    recipe = read_recipe(path, **{key: value for key, value in overrides.items() if value is not None})
    if minutes is not None:
        recipe.options["effort"] = None
    if check:
        click.echo(f"{path} is a valid recipe.")
        return
    try:
        with needs_extra("compress"):
            from shrinkship.compression.from_recipe import run_recipe

        with writing(recipe.output / REPORT):  # a folder that cannot be written fails now, not after the search
            tempfile.TemporaryFile(dir=recipe.output).close()
        family, unmet = run_recipe(recipe), ""
    except UnmetTierError as error:
        if error.family is None:
            raise click.ClickException(f"{error}\nNo tier was met, so nothing was saved.") from error
        family, unmet = error.family, str(error)
    except KeyboardInterrupt:
        click.echo("\nStopped. Run the same command again to resume the search.", err=True)
        raise SystemExit(130) from None
    family.save(recipe.output)
    write_report(family.record, recipe.output / REPORT, unmet)
    click.echo(f"{family.summary()}\n\nFamily: {recipe.output}\nReport: {recipe.output / REPORT}")
    if unmet:
        raise click.ClickException(f"{unmet}\nThe saved family serves only {', '.join(family.record.floors)}.")
