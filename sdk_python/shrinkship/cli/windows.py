"""What the command line does differently on Windows."""

import sys

import click


def refuse_windows(command: str) -> None:
    """For a command that needs Linux or macOS. Call it before any import or write that could fail less clearly."""
    if sys.platform == "win32":
        raise click.ClickException(f"`shrinkship {command}` does not run on Windows. Run it in WSL: `wsl --install`")
