"""The `shrinkship` command. Its modules import heavy libraries inside their commands, so that it starts quickly."""

from collections.abc import Sequence
from typing import Any

import click

from shrinkship.cli import access, analytics, backup, guard, releases, rollouts, selection
from shrinkship.cli.compress import compress
from shrinkship.cli.delta import delta
from shrinkship.cli.demo import demo
from shrinkship.cli.output import plain
from shrinkship.cli.secrets import refuse_misplaced_secrets
from shrinkship.cli.serve import migrate, serve
from shrinkship.cli.windows import refuse_windows, use_utf8_output
from shrinkship_bridge.errors import ShrinkshipError
from shrinkship_bridge.redaction import redacted
from shrinkship_registry import errors

_SECTIONS: dict[str, Sequence[click.Command]] = {
    "To start": [demo],
    "For app teams": [compress, *releases.COMMANDS, delta],
    "For ops": [*rollouts.COMMANDS, *guard.COMMANDS, *selection.COMMANDS],
    "For analysts": analytics.COMMANDS,
    "To run a server": [serve, migrate, *access.COMMANDS, *backup.COMMANDS],
}
_EXIT_CODES = {errors.AccessError: 3, errors.NotFoundError: 4, errors.ConflictError: 5, errors.ServerError: 6}


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        use_utf8_output()
        # On Windows click would expand *, ? and %NAME% in every argument, a quoted reason included.
        return super().main(*args, windows_expand_args=False, **options)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        refuse_misplaced_secrets(self, args)
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        refuse_windows(args[0])
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click ends quietly on this one
            raise
        except (ShrinkshipError, OSError) as error:
            named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
            failure = click.ClickException(plain(redacted(named or str(error))))
            failure.exit_code = next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), 1)  # type: ignore[misc]
            raise failure from error

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:13}", each.get_short_help_str(limit=200)) for each in commands])


@click.group(
    cls=_Commands,
    commands=[command for commands in _SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="Exit codes: 1 refused, 2 bad usage, 3 wrong token or role, 4 not found, "
    "5 someone else changed it first, 6 the server failed or cannot be reached, 7 `guard --check` found harm, "
    "8 files are missing or damaged.",
)
@click.version_option(package_name="shrinkship")
def main() -> None:
    """Shrink a model for each class of phone, ship it as a patch, and see how it runs.

    Commands that call a server take its URL and your token as options, or from SHRINKSHIP_URL and
    SHRINKSHIP_TOKEN_FILE. `shrinkship COMMAND --help` has each command's options.
    """
