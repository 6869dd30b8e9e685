"""The options that commands share."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from shrinkship.text_files import decode_text, is_file, read_secret
from shrinkship_bridge.errors import InputError
from shrinkship_registry.location import Location


class _Key(click.types.StringParamType):
    """A key's path or its text. `click.Path` would quote the text in its error."""

    name = "key"

    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv] if "://" in rv or "BEGIN" in rv else list(filter(None, rv.split(os.pathsep)))

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        from shrinkship.keys import public_keys

        try:
            if not is_file(value):  # a file may be a pipe, which can be read only once
                public_keys(value)
        except InputError as error:
            self.fail(str(error), param, ctx)
        return value


KEY = _Key()
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
reason_option = click.option("--reason", default="", help="Why, for the audit log.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that name a server, and pass the command a client as its first argument."""

    @click.option("--url", envvar="SHRINKSHIP_URL", show_envvar=True, required=True, help="The server's URL.")
    @click.option("--token", envvar="SHRINKSHIP_TOKEN", show_envvar=True, help="Your token.")
    @click.option(
        "--token-file", metavar="FILE", envvar="SHRINKSHIP_TOKEN_FILE", show_envvar=True, help="Your token's file."
    )
    @click.option(
        "--allow-http",
        is_flag=True,
        envvar="SHRINKSHIP_ALLOW_HTTP",
        help="Send the token over plain HTTP to a host other than loopback.",
    )
    @functools.wraps(command)
    def connected(url: str, token: str | None, token_file: str | None, allow_http: bool, **arguments: Any) -> None:
        from shrinkship.client import Client

        command(Client(url, _token(token, token_file), allow_http=allow_http), **arguments)

    return connected


def _token(token: str | None, file: str | None) -> str:
    """The token to use. An option wins over an environment variable.

    Two options, or two variables, that differ are an error: a guess could put the wrong name in the audit log.
    """
    from shrinkship_registry.admin.access import clean_token

    context = click.get_current_context()
    token_typed, file_typed = (
        context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE for name in ("token", "token_file")
    )
    if file is None or (token_typed and not file_typed):
        if token is None:
            raise click.UsageError("give --token-file, or set SHRINKSHIP_TOKEN_FILE or SHRINKSHIP_TOKEN")
        return token
    try:
        text = decode_text(read_secret(file, "the token file"))
    except InputError as error:
        raise click.UsageError(str(error)) from error
    saved = clean_token(text, f"the token in {file}")
    if token is not None and token_typed == file_typed and token.strip() != saved:
        both = "--token and --token-file" if file_typed else "SHRINKSHIP_TOKEN and SHRINKSHIP_TOKEN_FILE"
        raise click.UsageError(f"{both} give different tokens: keep one")
    return saved


def location_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that say where a registry is, and pass the command a `location`."""

    def setting(name: str, **details: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
        return click.option(
            f"--{name}", envvar=f"SHRINKSHIP_{name.upper().replace('-', '_')}", show_envvar=True, **details
        )

    @setting(
        "home",
        type=FOLDER,
        default="shrinkship-home",
        help="Folder for the admin token, and by default for the database and the files.",
    )
    @setting("database", metavar="URL", help="PostgreSQL, as postgresql://user:password@host/name.")
    @setting("blobs", metavar="URL", help="S3, as s3://bucket/prefix. boto3 finds the endpoint and the keys.")
    @setting("files-url", metavar="URL", help="Base URL of a CDN that serves the public files.")
    @functools.wraps(command)
    def located(home: Path, database: str | None, blobs: str | None, files_url: str | None, **arguments: Any) -> None:
        command(location=Location(home, database, blobs, files_url), **arguments)

    return located


def confirm(question: str, yes: bool) -> None:
    """Go on only with a yes. A script has nobody to ask, so it must say `--yes`."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise click.UsageError(f"{question} There is no terminal to ask at, so nothing was done: pass --yes.")
    click.confirm(question, abort=True, err=True)
