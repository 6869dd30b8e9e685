"""Which closed days lack reports that were too few to show.

A day says yes or no for the whole model. Anything finer, such as a tier, a release or a count, would describe the
reports that were dropped.
"""

from collections import Counter
from collections.abc import Mapping
from datetime import date
from typing import Literal

from sqlalchemy import Connection, select

from shrinkship_registry.field.cells import DRAWN, OTHER, Cell, Totals
from shrinkship_registry.field.rollups import days_of, read_sums, store_total
from shrinkship_registry.storage import tables

Subject = Literal["trial", "usage", "outcome"]
_KIND = "withheld"  # the `kind` of these records in the table `sheets`


def note_withheld(
    connection: Connection, cells: Mapping[Cell, Totals], shown: Mapping[Cell, Totals], simulated_day: date | None
) -> None:
    """Record which days of `cells` lost reports to suppression, leaving `shown`. The caller holds the closing lock."""
    lost = _counts(cells) - _counts(shown)
    notes: dict[tuple[str, date], dict[str, int]] = {(cell.model, simulated_day or cell.day): {} for cell in cells}
    for model, day, subject in lost:
        notes[model, simulated_day or day][subject] = 1
    for (model, day), subjects in notes.items():
        store_total(connection, model, _KIND, day, subjects)


def withheld_days(
    connection: Connection, model: str, subject: Subject, days: tuple[date, date], by_chip: bool = False
) -> set[date]:
    """The days on which figures may lack some reports. Figures `by_chip` also lack those that became "other"."""
    notes = read_sums(connection, model, _KIND, days, ("day",), {}, bool)
    whole = {day for day, lost in zip(notes.labels("day"), notes[subject], strict=True) if not lost}
    if by_chip:
        whole -= set(days_of(connection, model, "trial" if subject == "trial" else "usage", days, OTHER))
    # 0.1.0 kept no notes, so any day that it closed may lack reports. Only `sheets` has its simulated days.
    table = tables.closed_days
    closed = set(connection.scalars(select(table.c.day).filter_by(model=model).where(table.c.day.between(*days))))
    return closed.union(*(days_of(connection, model, kind, days) for kind in ("trial", "usage", _KIND))) - whole


def _counts(cells: Mapping[Cell, Totals]) -> Counter[tuple[str, date, str]]:
    counts: Counter[tuple[str, date, str]] = Counter()
    for cell, totals in cells.items():
        counts[cell.model, cell.day, cell.kind] += totals["reports"]
        if cell.kind == "usage":  # with its reports, or the note would show whether dropped ones recorded an outcome
            draws = sum(totals[name] for name in totals if name.startswith(DRAWN))
            counts[cell.model, cell.day, "outcome"] += totals["reports"] + draws
    return counts
