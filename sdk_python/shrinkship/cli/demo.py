"""`shrinkship demo`."""

import contextlib
import shlex
import signal
import sys
import threading
from pathlib import Path

import click

from shrinkship.cli.options import FOLDER
from shrinkship_registry.extras import needs_extra


@click.command()
@click.option("--home", type=FOLDER, default="shrinkship-demo", show_default=True, help="The folder for its files.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8470, show_default=True, help="The server's port, or 0 for any."
)
@click.option("--exit", "stop", is_flag=True, help="Stop the server at the end.")
def demo(home: Path, port: int, stop: bool) -> None:
    """Compress a digit classifier, ship it to simulated phones, update it and show its figures."""
    from rich.console import Console

    from shrinkship_server.processes.child import running
    from shrinkship_server.processes.port import LOOPBACK, free_address

    free_address(LOOPBACK, port)  # a busy port is named at once, and not after torch has loaded
    with needs_extra("all"):
        from shrinkship.demo import run_demo

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so the server finishes its requests
    with running(home, port) as url:
        run_demo(home, url, Console())
        click.echo(f"\n{home} holds the registry, device.json, admin.token and signing.pem.")
        again = f"shrinkship serve --home {shlex.quote(str(home))} --port {url.rpartition(':')[2]}"
        click.echo(f"Start the server again with: {again}" if stop else "Press Ctrl-C to stop the server.")
        click.echo(f"\nThe dashboard is at {url}/dashboard/\nLog in with the token in {home / 'admin.token'}")
        if not stop:
            with contextlib.suppress(KeyboardInterrupt):
                threading.Event().wait()
