"""The commands that say who gets which variant."""

import click

COMMANDS: list[click.Command] = []
