"""The commands that show the guard, and try it on a simulated fleet."""

import click

COMMANDS: list[click.Command] = []
