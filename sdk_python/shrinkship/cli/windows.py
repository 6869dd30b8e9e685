"""What the command line does differently on Windows."""

import io
import sys

import click

_NEED_POSIX = ("compress", "demo", "serve", "simulate")


def use_utf8_output() -> None:
    """Print UTF-8. A pipe or a file would otherwise get the system's code page, which lacks most characters."""
    if sys.platform == "win32":
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def refuse_windows(command: str) -> None:
    """The group calls this for every command, before its arguments, imports or writes can fail less clearly."""
    if sys.platform == "win32" and command in _NEED_POSIX:
        raise click.ClickException(f"`shrinkship {command}` does not run on Windows. Run it in WSL: `wsl --install`")
