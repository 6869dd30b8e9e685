"""What commands print and write."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click


def show(value: object, as_json: bool, text: str) -> None:
    """Print a result: `value` for programs, or `text` for people."""
    import msgspec

    click.echo(msgspec.json.format(msgspec.json.encode(value)) if as_json else text)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the file's folder. A failure names `path`, and not the temporary file that is written beside it."""
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise click.ClickException(plain(f"cannot write {path}: {error.strerror}")) from error


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """One line a row, whatever the terminal's width, so that the output can be piped. None is shown as "-"."""
    cells = [list(columns), *([plain("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells)
    return "\n".join(lines)


def plain(text: str) -> str:
    """Someone else's text, without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]+", " ", text)
