"""Closed days in the table `sheets`, laid out so that any view reads only a few rows.

A cell is stored three ways: with its chip's other cells of the day, added to the day's total over chips, and in the
blocks of 1, 2, 4 ... 64 days that hold its day. Cells that are too small to show are suppressed before they get here.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from typing import Any

from sqlalchemy import Connection, delete, func, insert, or_, select

from shrinkship_registry.admin.analytics import Dimension
from shrinkship_registry.field.cells import Cell, Totals
from shrinkship_registry.field.packed_cells import Key, PackedCells, Sums, add_up, decode, encode
from shrinkship_registry.storage import tables

SPANS = (64, 32, 16, 8, 4, 2, 1)
# Any other scope is a chip's name, which has no "*".
TOTAL, BLOCK = "*total", "*block"
_CELL: tuple[Dimension, ...] = ("release", "variant", "tier", "chip")


def store_cells(connection: Connection, cells: Mapping[Cell, Totals]) -> None:
    """Add the cells to the stored ones. The caller holds the lock for closing days."""
    days: dict[tuple[str, str, date], dict[Key, Totals]] = defaultdict(dict)
    for cell, totals in cells.items():
        days[cell.model, cell.kind, cell.day][cell.release, cell.variant, cell.tier, cell.chip] = totals
    for (model, kind, day), found in days.items():
        sums = Sums.of(_CELL, found)
        whole = sums.pack()
        rows: dict[str, list[int]] = defaultdict(list)
        for row, chip in enumerate(sums.labels("chip")):
            rows[chip].append(row)
        daily = {chip: sums.take(each).pack() for chip, each in rows.items()}
        daily[TOTAL] = add_up([whole], _CELL[:-1]).pack()
        place = {"model": model, "kind": kind}
        _merge(connection, place | {"span": 1, "day": day}, daily)
        for span in SPANS:
            start = date.fromordinal(day.toordinal() - day.toordinal() % span)
            _merge(connection, place | {"span": span, "day": start}, {BLOCK: whole})


def store_total(connection: Connection, model: str, kind: str, day: date, totals: Mapping[str, int]) -> None:
    """Add to sums that are of a whole day, and of no release, variant, tier or chip."""
    matrix = Sums.of(_CELL[:-1], {(0, "", ""): totals}).pack()
    _merge(connection, {"model": model, "kind": kind, "span": 1, "day": day}, {TOTAL: matrix})


def read_sums(
    connection: Connection,
    model: str,
    kind: str,
    days: tuple[date, date],
    by: Sequence[Dimension],
    where: Mapping[str, Sequence[Any]],
    wanted: Callable[[str], bool],
) -> Sums:
    """The sums of the closed days from the first of `days` to the last. See `add_up` for the rest."""
    table = tables.sheets
    query = select(table.c.day, table.c.data).filter_by(model=model, kind=kind)
    daily = query.where(table.c.span == 1, table.c.day.between(*days))
    if "chip" in where:
        query = daily.where(table.c.scope.in_(where["chip"]))
    elif "chip" not in by:
        query = daily.where(table.c.scope == TOTAL)
    elif "day" in by:
        query = daily.where(table.c.scope == BLOCK)
    else:
        held = daily.where(table.c.scope == TOTAL).with_only_columns(func.min(table.c.day), func.max(table.c.day))
        first, last = connection.execute(held).one()
        if first is None:
            return add_up([], by)
        blocks = ((table.c.span == span) & (table.c.day == start) for span, start in cover(first, last))
        query = query.where(table.c.scope == BLOCK, or_(*blocks))
    return add_up([_dated(day, decode(data)) for day, data in connection.execute(query)], by, where, wanted)


def days_of(connection: Connection, model: str, kind: str, days: tuple[date, date], scope: str = TOTAL) -> list[date]:
    """Which of the days from the first of `days` to the last have cells, in order. `scope` may name a chip."""
    table = tables.sheets
    query = select(table.c.day).filter_by(model=model, kind=kind, scope=scope, span=1)
    return list(connection.scalars(query.where(table.c.day.between(*days)).order_by(table.c.day)))


def read_chips(connection: Connection, model: str) -> list[str]:
    query = select(tables.sheets.c.scope).filter_by(model=model).distinct()
    return sorted(set(connection.scalars(query)) - {TOTAL, BLOCK})


def cover(first: date, last: date) -> Iterator[tuple[int, date]]:
    """The span and first day of the fewest blocks that hold exactly these days."""
    day, end = first.toordinal(), last.toordinal() + 1
    while day < end:
        span = next(span for span in SPANS if day % span == 0 and day + span <= end)
        yield span, date.fromordinal(day)
        day += span


def _dated(day: date, matrix: PackedCells) -> PackedCells:
    matrix.keys["day"] = [day] * len(matrix.keys["release"])
    return matrix


def _merge(connection: Connection, place: Mapping[str, Any], added: Mapping[str, PackedCells]) -> None:
    table, matrices = tables.sheets, dict(added)
    earlier = delete(table).filter_by(**place).where(table.c.scope.in_(matrices))
    for scope, data in connection.execute(earlier.returning(table.c.scope, table.c.data)).all():
        matrices[scope] = add_up([decode(data), matrices[scope]], _CELL[:-1] if scope == TOTAL else _CELL).pack()
    rows = [
        {**place, "scope": scope, "cells": len(matrix.keys["release"]), "data": encode(matrix)}
        for scope, matrix in matrices.items()
    ]
    connection.execute(insert(table), rows)
