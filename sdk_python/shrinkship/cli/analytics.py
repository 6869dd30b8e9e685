"""The commands that read field figures."""

import click

COMMANDS: list[click.Command] = []
