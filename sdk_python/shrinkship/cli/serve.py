"""`shrinkship serve` and `shrinkship migrate`."""

import click

from shrinkship.cli.options import location_options
from shrinkship_registry.extras import needs_extra
from shrinkship_registry.location import Location
from shrinkship_server.processes.orphans import end_with_parent


@click.command(context_settings={"auto_envvar_prefix": "SHRINKSHIP", "show_default": True})
@location_options
@click.option("--host", default="127.0.0.1", help="Address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8470, help="Port to listen on; 0 picks a free one.")
@click.option("--workers", type=click.IntRange(1), default=1, help="Worker processes.")
@click.option("--patch-releases", type=click.IntRange(0, 100), default=3, help="Latest releases to build patches from.")
@click.option(
    "--drain-seconds",
    type=click.IntRange(0, 3600),
    default=0,
    help="After SIGTERM, go on serving for this long with /ready failing.",
)
@click.option("--parent", type=int, hidden=True, allow_from_autoenv=False, help="End when this parent process does.")
def serve(
    location: Location, host: str, port: int, workers: int, patch_releases: int, drain_seconds: int, parent: int | None
) -> None:
    """Run the server."""
    if parent:
        end_with_parent(parent)
    with needs_extra("server"):
        from shrinkship_server.processes import start

    start.serve(location, host, port, workers, patch_releases, drain_seconds)


@click.command(context_settings={"show_default": True})
@location_options
def migrate(location: Location) -> None:
    """Create the database's tables, or bring them up to date."""
    with needs_extra("server"):
        from shrinkship_registry.registry import Registry

    Registry.open(location).close()
    click.echo(f"{location.database_name} is up to date")
