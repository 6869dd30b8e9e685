"""The `shrinkship` command. Its modules import heavy libraries inside their commands, so that it starts quickly."""

from typing import Any

import click

from shrinkship.cli.admin import device_config, keygen, publish, rollback, rollout
from shrinkship.cli.bundle import bundle
from shrinkship.cli.compress import compress
from shrinkship.cli.delta import delta
from shrinkship.cli.demo import demo
from shrinkship.cli.serve import serve


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        from shrinkship_bridge.errors import ShrinkshipError

        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click ends quietly on this one
            raise
        except (ShrinkshipError, OSError) as error:
            raise click.ClickException(" ".join(str(error).split())) from error


@click.group(
    cls=_Commands, commands=[bundle, compress, delta, demo, device_config, keygen, publish, rollback, rollout, serve]
)
@click.version_option(package_name="shrinkship")
def main() -> None:
    """Shrink a model for each class of phone, ship it as a patch, and see how it runs."""
