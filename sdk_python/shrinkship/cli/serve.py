"""`shrinkship serve`."""

from pathlib import Path

import click


@click.command(context_settings={"auto_envvar_prefix": "SHRINKSHIP", "show_default": True})
@click.option(
    "--home",
    type=click.Path(file_okay=False, path_type=Path),
    default="shrinkship-home",
    help="Folder for the database, the files and the admin token.",
)
@click.option("--host", default="127.0.0.1", help="Address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8470, help="0 picks a free port.")
@click.option("--workers", type=click.IntRange(1), default=1, help="Worker processes.")
@click.option("--patch-releases", type=click.IntRange(0, 100), default=3, help="Latest releases to build patches from.")
def serve(home: Path, host: str, port: int, workers: int, patch_releases: int) -> None:
    """Run the server."""
    from shrinkship.extras import needs_extra

    with needs_extra("server"):
        from shrinkship_server import serving

    serving.serve(home, host, port, workers, patch_releases)
