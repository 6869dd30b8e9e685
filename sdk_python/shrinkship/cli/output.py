"""What commands print."""

import re
from collections.abc import Iterable, Sequence

import click


def show(value: object, as_json: bool, text: str) -> None:
    """Print a result: `value` for programs, or `text` for people."""
    import msgspec

    click.echo(msgspec.json.format(msgspec.json.encode(value)) if as_json else text)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """One line a row, whatever the terminal's width, so that the output can be piped. None is shown as "-"."""
    cells = [list(columns), *([plain("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells)
    return "\n".join(lines)


def plain(text: str) -> str:
    """Someone else's text, without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]+", " ", text)
