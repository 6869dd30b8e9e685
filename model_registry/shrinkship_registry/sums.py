"""Adding reports to the open day, closing days, and reading what is left."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any

import msgspec
import numpy as np
from sqlalchemy import Connection, Table, delete, func, insert, select, tuple_

from shrinkship_bridge.report import BUCKETS
from shrinkship_registry import tables
from shrinkship_registry.admin.analytics import Dimension, LatencyRow
from shrinkship_registry.cells import (
    HISTOGRAM,
    MIN_REPORTS,
    OTHER,
    Cell,
    ClassTrials,
    Tally,
    Totals,
    fold,
    percentile_ms,
    split,
    teaches,
)
from shrinkship_registry.database import add_totals, insert_missing
from shrinkship_registry.evidence import add_evidence
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import require_model

MAX_CHIPS = 2000  # for a model in a day
MAX_CLASSES = 4000  # named ones that a release keeps once their day is closed


def today() -> date:
    return datetime.now(UTC).date()


def add_tallies(registry: Registry, tallies: Sequence[Tally]) -> None:
    """When this returns, all the tallies are on disk."""
    sums: Counter[tuple[Any, ...]] = Counter()
    trials: Counter[tuple[Any, ...]] = Counter()
    with registry.database.begin() as connection:
        for cell, totals, speed in tallies:
            cell = cell._replace(chip=_admit_chip(connection, cell))
            sums.update({(*cell, measure): total for measure, total in totals.items() if total})
            if speed is not None:
                key = (cell.model, cell.release, cell.variant, cell.chip, speed)
                trials.update({(*key, measure): total for measure, total in totals.items() if teaches(measure)})
        _add(connection, tables.open_sums, sums)
        _add(connection, tables.class_trials, trials)
        add_evidence(connection, tallies)


def close_days(registry: Registry, before: date) -> None:
    """Close every day before `before`. Any process may call this at any time."""
    _close(registry, before, None)


def close_simulated_day(registry: Registry, day: date | None = None) -> None:
    """End the open day now, and file it as a simulated `day` (yesterday by default). Later reports open a new one."""
    now = today()
    close_days(registry, now)
    _close(registry, date.max, day or now - timedelta(days=1))


def class_trials(registry: Registry, model: str, release: int) -> ClassTrials:
    found: dict[tuple[str, int], dict[str, Totals]] = defaultdict(lambda: defaultdict(Counter))
    with registry.database.connect() as connection:
        for row in connection.execute(select(tables.class_trials).filter_by(model=model, release=release)):
            found[row.chip, row.speed][row.variant][row.measure] = row.total
    return found


def latency(registry: Registry, model: str, by: Sequence[Dimension]) -> list[LatencyRow]:
    """Percentiles of the usage reports of closed days."""
    require_model(registry, model)
    close_days(registry, today())
    table = tables.cells
    query = select(table.c.reports, table.c.simulated, table.c.histogram, *(table.c[name] for name in by))
    groups: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    with registry.database.connect() as connection:
        for row in connection.execute(query.filter_by(model=model, kind="usage")):
            groups[tuple(row[3:])].append(row[:3])
    rows = []
    for key in sorted(groups):
        reports, simulated, packed = zip(*groups[key], strict=True)
        histogram = np.frombuffer(b"".join(packed), HISTOGRAM).reshape(-1, BUCKETS).sum(axis=0, dtype=np.int64)
        p50, p95 = percentile_ms(histogram, 50), percentile_ms(histogram, 95)
        rows.append(LatencyRow(sum(reports), p50, p95, any(simulated), **dict(zip(by, key, strict=True))))
    return rows


def _add(connection: Connection, table: Table, added: Counter[tuple[Any, ...]]) -> None:
    # In key order, so that two writers lock rows in the same order.
    rows = [dict(zip(table.c.keys(), (*key, added[key]), strict=True)) for key in sorted(added)]
    add_totals(connection, table, rows)


def _admit_chip(connection: Connection, cell: Cell) -> str:
    """Anyone can invent chip names, so a day takes only so many."""
    table, scope = tables.open_chips, {"day": cell.day, "model": cell.model}
    if not connection.scalar(select(table.c.chip).filter_by(**scope, chip=cell.chip)):
        if connection.execute(select(func.count()).select_from(table).filter_by(**scope)).scalar_one() >= MAX_CHIPS:
            return OTHER
        insert_missing(connection, table, [scope | {"chip": cell.chip}])
    return cell.chip


def _close(registry: Registry, before: date, simulated_day: date | None) -> None:
    sums = tables.open_sums
    cells: dict[Cell, Totals] = defaultdict(Counter)
    with registry.database.begin() as connection:
        # Whoever deletes a row is the one who counts it, so two closers count nothing twice.
        for *key, measure, total in connection.execute(delete(sums).where(sums.c.day < before).returning(*sums.c)):
            cells[Cell(*key)][measure] = total
        if not cells:
            return
        if rows := [_closed_row(cell, totals, simulated_day) for cell, totals in fold(cells).items()]:
            connection.execute(insert(tables.cells), rows)
        connection.execute(delete(tables.open_chips).where(tables.open_chips.c.day < before))
        _fold_rare_classes(connection)


def _fold_rare_classes(connection: Connection) -> None:
    """A class with few trials loses its chip's name, and goes on teaching with the other rare chips of its speed.

    So do all but the largest classes of a release, or invented chips would add up from day to day.
    """
    table = tables.class_trials
    key = [table.c.model, table.c.release, table.c.chip, table.c.speed]
    trials = func.sum(table.c.total)
    place = func.row_number().over(partition_by=key[:2], order_by=[trials.desc(), *key[2:]])
    named = select(*key, trials.label("trials"), place.label("place")).group_by(*key)
    classes = named.where(table.c.measure == "reports", table.c.chip != OTHER).subquery()
    rare = select(*classes.c[:4]).where((classes.c.trials < MIN_REPORTS) | (classes.c.place > MAX_CLASSES))
    folded: Counter[tuple[Any, ...]] = Counter()
    for row in connection.execute(delete(table).where(tuple_(*key).in_(rare)).returning(*table.c)):
        folded[row.model, row.release, row.variant, OTHER, row.speed, row.measure] += row.total
    _add(connection, table, folded)


def _closed_row(cell: Cell, totals: Totals, simulated_day: date | None) -> dict[str, Any]:
    histogram, counts = split(totals)
    return cell._asdict() | {
        "day": simulated_day or cell.day,
        "simulated": simulated_day is not None,
        "reports": counts.pop("reports"),
        "histogram": histogram,
        "counts": msgspec.json.encode(counts, order="sorted").decode(),
    }
