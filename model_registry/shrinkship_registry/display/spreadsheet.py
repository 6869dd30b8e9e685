"""CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# Where the list separator is ";" or a tab, a spreadsheet starts a new cell in the middle of ours.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_CONVERTED = re.compile(rf"\.?\d[\d.,:/ -]*(e[+-]?\d+|%)?|{_MONTH}[ -]?\d+|\d+[ -]?{_MONTH}|true|false", re.IGNORECASE)
_UNHARMED = re.compile(r"0|[1-9]\d{0,10}")


def to_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run, or rewrite as a number or a date, gets a leading apostrophe. None is empty."""
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return output.getvalue()


def _as_text(text: str) -> str:
    if _CONVERTED.fullmatch(text.strip()) and not _UNHARMED.fullmatch(text):
        return f"'{text}"
    return _FORMULA.sub(r"\1'", text.replace("\0", ""))
