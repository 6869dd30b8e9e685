"""Adding reports to the open day, and closing days."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any

import msgspec
from sqlalchemy import Connection, bindparam, delete, func, select, tuple_, update
from sqlalchemy.exc import DBAPIError

from shrinkship_registry.field.batches import as_waiting, release_batches
from shrinkship_registry.field.cells import (
    MIN_REPORTS,
    OTHER,
    Cell,
    ClassTrials,
    Tally,
    Totals,
    suppress_small_cells,
    used_by_selection,
)
from shrinkship_registry.field.evidence import add_evidence
from shrinkship_registry.field.rollups import store_cells
from shrinkship_registry.field.withheld import note_withheld
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables
from shrinkship_registry.storage.database import add_counts, insert_missing, lock_rows, lock_table, truncate_wal

MAX_CHIPS = 2000  # for a model in a day
MAX_CLASSES = 4000  # the classes of device that keep their chip's name in a release, once their day is closed
ATTEMPTS = 4
_ROLLED_BACK = ("40001", "40P01")  # PostgreSQL's serialization_failure and deadlock_detected

_decode = msgspec.json.Decoder(dict[str, int]).decode
# Sorted, or the order of the measures would show which came from a cell's first report.
_encode = msgspec.json.Encoder(order="sorted").encode
_SET_TOTALS = update(tables.open_sums).where(
    *(key == bindparam(f"_{key.name}") for key in tables.open_sums.primary_key)
)
_KEYS = [*(f"_{name}" for name in Cell._fields), "totals"]


def today() -> date:
    return datetime.now(UTC).date()


def add_tallies(registry: Registry, tallies: Sequence[Tally]) -> None:
    """When this returns, all the tallies are on disk. The number of statements does not grow with theirs."""
    for attempts_left in reversed(range(ATTEMPTS if tallies else 0)):
        try:
            return _add_once(registry, tallies)
        except DBAPIError as error:
            # After any other failure, such as a connection lost during the commit, the tallies may have been added.
            if not attempts_left or getattr(error.orig, "sqlstate", None) not in _ROLLED_BACK:
                raise
    return None


def _add_once(registry: Registry, tallies: Sequence[Tally]) -> None:
    cells: dict[Cell, list[Totals]] = defaultdict(list)
    trials: Counter[tuple[Any, ...]] = Counter()
    with registry.database.begin() as connection:
        refused = _refused_chips(connection, tallies)
        for cell, totals, speed in tallies:
            if (cell.day, cell.model, cell.chip) in refused:
                cell = cell._replace(chip=OTHER)
            cells[cell].append(totals)
            if speed is not None:
                key = (cell.model, cell.release, cell.variant, cell.chip, speed)
                for name in filter(used_by_selection, totals):
                    trials[*key, as_waiting(name)] += totals[name]
        _add_to_cells(connection, cells)
        _add_trials(connection, trials)
        add_evidence(connection, tallies)


def close_days(registry: Registry, before: date) -> None:
    """Close every day before `before`. Any process may call this at any time.

    A day closes once. What reached it later, from a slow request or a late clock, moves to the day `before`.
    """
    _close(registry, before, None)


def close_simulated_day(registry: Registry, day: date | None = None) -> None:
    """End the open day now, and file it as a simulated `day` (yesterday by default). Later reports open a new one."""
    now = today()
    close_days(registry, now)
    _close(registry, date.max, day or now - timedelta(days=1))


def class_trials(registry: Registry, model: str, release: int) -> ClassTrials:
    found: dict[tuple[str, int], dict[str, Totals]] = defaultdict(lambda: defaultdict(Counter))
    with registry.database.connect() as connection:
        query = select(*tables.class_trials.c[2:]).filter_by(model=model, release=release)
        for variant, chip, speed, measure, total in connection.execute(query):
            found[chip, speed][variant][measure] = total
    return found


def _add_trials(connection: Connection, trials: Counter[tuple[Any, ...]]) -> None:
    add_counts(connection, tables.class_trials, trials)
    release_batches(connection, {key[:-1] for key in trials})
    add_counts(connection, tables.class_changes, Counter({key[:2] for key in trials}))


def _add_to_cells(connection: Connection, cells: Mapping[Cell, Sequence[Totals]]) -> None:
    if not cells:
        return
    rows = []
    empty = [cell._asdict() | {"totals": b"{}"} for cell in sorted(cells)]
    for *key, stored in lock_rows(connection, tables.open_sums, empty):
        totals = _decode(stored)
        for added in cells[Cell(*key)]:
            for measure, total in added.items():
                totals[measure] = totals.get(measure, 0) + total
        rows.append(dict(zip(_KEYS, (*key, _encode(totals)), strict=True)))
    connection.execute(_SET_TOTALS, rows)


def _refused_chips(connection: Connection, tallies: Sequence[Tally]) -> set[tuple[date, str, str]]:
    """The (day, model, chip) that are over `MAX_CHIPS` and count as "other". Anyone can invent chip names."""
    table, refused = tables.open_chips, set[tuple[date, str, str]]()
    named: dict[tuple[date, str], set[str]] = defaultdict(set)
    for tally in tallies:
        named[tally.cell.day, tally.cell.model].add(tally.cell.chip)
    for (day, model), chips in sorted(named.items()):
        known = select(table.c.chip).filter_by(day=day, model=model)
        if new := sorted(chips.difference(connection.scalars(known.where(table.c.chip.in_(chips))))):
            room = max(
                MAX_CHIPS - connection.execute(known.with_only_columns(func.count(table.c.chip))).scalar_one(), 0
            )
            insert_missing(connection, table, [{"day": day, "model": model, "chip": chip} for chip in new[:room]])
            refused.update((day, model, chip) for chip in new[room:])
    return refused


def _close(registry: Registry, before: date, simulated_day: date | None) -> None:
    sums = tables.open_sums
    with registry.database.connect() as connection:  # every view asks, so the usual answer takes no lock
        if not connection.scalar(select(sums.c.day).where(sums.c.day < before).limit(1)):
            return
    with registry.database.begin() as connection:
        # This row is the lock for closing days. A cell is counted by the process that deletes it, so only once.
        lock_rows(connection, tables.settings, [{"name": "closing", "value": ""}])
        ended = connection.execute(delete(sums).where(sums.c.day < before).returning(*sums.c))
        cells = {Cell(*key): Counter(_decode(totals)) for *key, totals in ended}
        if simulated_day is None:
            _move_late_cells(connection, cells, before)
        shown = suppress_small_cells(cells)
        note_withheld(connection, cells, shown, simulated_day)
        closed: dict[Cell, Totals] = defaultdict(Counter)
        for cell, totals in shown.items():
            totals.update(days=1, simulated=int(simulated_day is not None))
            closed[cell._replace(day=simulated_day or cell.day)].update(totals)
        store_cells(connection, closed)
        connection.execute(delete(tables.open_chips).where(tables.open_chips.c.day < before))
        _merge_rare_classes(connection)
    truncate_wal(registry.database)


def _move_late_cells(connection: Connection, cells: dict[Cell, Totals], open_day: date) -> None:
    """Take the cells of days that closed earlier out of `cells`, and mark the days of the others as closed."""
    table, days = tables.closed_days, {cell[:2] for cell in cells}
    earlier = set(map(tuple, connection.execute(select(table).where(table.c.day.in_({day for day, _ in days})))))
    insert_missing(connection, table, [{"day": day, "model": model} for day, model in sorted(days)])
    late: dict[Cell, list[Totals]] = defaultdict(list)
    for cell in [each for each in cells if each[:2] in earlier]:
        late[cell._replace(day=open_day)].append(cells.pop(cell))
    _add_to_cells(connection, late)


def _merge_rare_classes(connection: Connection) -> None:
    """Merge each class of device that has few trials into the chip "other" of its speed class.

    Classes past a release's largest `MAX_CLASSES` are merged too, or invented chips would add up from day to day.
    """
    table = tables.class_trials
    lock_table(connection, table)
    key = [table.c.model, table.c.release, table.c.chip, table.c.speed]
    trials = func.sum(table.c.total)
    place = func.row_number().over(partition_by=key[:2], order_by=[trials.desc(), *key[2:]])
    named = select(*key, trials.label("trials"), place.label("place")).group_by(*key)
    classes = named.where(table.c.measure == "reports", table.c.chip != OTHER).subquery()
    rare = select(*classes.c[:4]).where((classes.c.trials < MIN_REPORTS) | (classes.c.place > MAX_CLASSES))
    merged: Counter[tuple[Any, ...]] = Counter()
    for row in connection.execute(delete(table).where(tuple_(*key).in_(rare)).returning(*table.c)):
        merged[row.model, row.release, row.variant, OTHER, row.speed, row.measure] += row.total
    _add_trials(connection, merged)
