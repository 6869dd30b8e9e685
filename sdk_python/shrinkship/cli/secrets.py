"""Refusing a secret that is given in the wrong place, before click or a command can quote it."""

import os
from collections.abc import Iterator, Sequence

import click

from shrinkship_bridge.redaction import KEY, PASSWORD, TOKEN, secret_in

# The parameters that take a secret, and never quote their values.
_SECRET_PARAMETERS = {"token": TOKEN, "signing_key": KEY, "trusted_key": KEY, "database": PASSWORD}
_TOKEN_VARIABLES = ("SHRINKSHIP_TOKEN", "SHRINKSHIP_ADMIN_TOKEN")


def refuse_misplaced_secrets(group: click.Group, args: Sequence[str]) -> None:
    command: click.Command = group
    words = list(args)
    while isinstance(command, click.Group) and words and words[0] in command.commands:
        command = command.commands[words.pop(0)]
    typed = list(_command_line_values(command, words))
    tokens = [os.environ.get(name, "").strip() for name in _TOKEN_VARIABLES]
    tokens += [value.strip() for option, _, value in typed if option and option.name == "token"]
    for option, place, value in (*typed, *_environment_values(command)):
        if (kind := secret_in(value, tokens)) and kind != _SECRET_PARAMETERS.get(str(option and option.name)):
            hint = "; after a key option, put its text in quotes" if not option and kind == KEY else ""
            raise click.UsageError(f"{place} holds {kind}, which does not belong there and is not shown{hint}")


def _command_line_values(
    command: click.Command, words: Sequence[str]
) -> Iterator[tuple[click.Option | None, str, str]]:
    """For each value: the option that takes it or None, how an error names its place, and the value."""
    valued = (each for each in command.params if isinstance(each, click.Option) and not each.is_flag)
    options = {name: each for each in valued for name in each.opts}
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        if word == "--":
            yield from ((None, "an argument", each) for each in rest)
        elif name in options:
            yield options[name], name, value if equals else next(rest, "")
        else:
            yield None, "an argument", word


def _environment_values(command: click.Command) -> Iterator[tuple[click.Parameter, str, str]]:
    prefix = command.context_settings.get("auto_envvar_prefix")
    for each in command.params:
        for name in (each.envvar, prefix and f"{prefix}_{each.name}".upper()):
            if isinstance(name, str) and name in os.environ:
                yield each, name, os.environ[name]
