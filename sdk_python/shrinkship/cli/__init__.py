"""The `shrinkship` command. Its modules import heavy libraries inside their commands, so that it starts quickly."""

from typing import Any

import click

from shrinkship.cli import access, analytics, backup, guard, releases, rollouts, selection
from shrinkship.cli.compress import compress
from shrinkship.cli.delta import delta
from shrinkship.cli.demo import demo
from shrinkship.cli.output import plain
from shrinkship.cli.serve import migrate, serve


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        from shrinkship_bridge.errors import ShrinkshipError
        from shrinkship_registry import errors

        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click ends quietly on this one
            raise
        except (ShrinkshipError, OSError) as error:
            codes = {errors.AccessError: 3, errors.NotFoundError: 4, errors.ConflictError: 5, errors.ServerError: 6}
            failure = click.ClickException(plain(" ".join(str(error).split())))
            failure.exit_code = next((code for kind, code in codes.items() if isinstance(error, kind)), 1)  # type: ignore[misc]
            raise failure from error


_PARTS = (access, analytics, backup, guard, releases, rollouts, selection)


@click.group(
    cls=_Commands,
    commands=[compress, delta, demo, migrate, serve, *(command for part in _PARTS for command in part.COMMANDS)],
    epilog="Exit codes: 1 refused, 2 bad usage, 3 wrong token or role, 4 not found, "
    "5 someone else changed it first, 6 the server failed or cannot be reached, 7 `guard --check` found harm, "
    "8 files are missing or damaged.",
)
@click.version_option(package_name="shrinkship")
def main() -> None:
    """Shrink a model for each class of phone, ship it as a patch, and see how it runs."""
