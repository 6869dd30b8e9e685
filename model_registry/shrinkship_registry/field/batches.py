"""Trials' timings reach selection in batches. Offers are public, and must not move with one device's time."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, FromClause, bindparam, delete, func, select

from shrinkship_registry.field.cells import BUCKET
from shrinkship_registry.storage import tables
from shrinkship_registry.storage.database import add_totals

BATCH = 5
# The prefix of timings that wait for a batch. It sorts after "reports", so writers lock that row first and take turns.
WAITING = "waiting:"


def as_waiting(measure: str) -> str:
    return WAITING + measure if measure.startswith(BUCKET) else measure


def release_batches(connection: Connection, keys: Collection[tuple[Any, ...]]) -> None:
    """Move the waiting timings of each (model, release, variant, chip, speed) that has a batch to their buckets."""
    # One index look-up for each key. PostgreSQL would test a list of tuples against every row of the release.
    if rows := [dict(zip(_KEY, key, strict=True)) for key in sorted(keys)]:
        add_totals(connection, _TABLE, rows, _AS_BUCKETS)
        connection.execute(delete(_TABLE).where(*_IN_A_BATCH), rows)


def _waiting(table: FromClause) -> list[ColumnElement[bool]]:
    of_key = [column == bindparam(name) for column, name in zip(table.c, _KEY, strict=False)]
    return [*of_key, table.c.measure.between(WAITING, f"{WAITING}~")]


_TABLE, _SAME = tables.class_trials, tables.class_trials.alias()
_KEY = [f"_{column.name}" for column in _TABLE.c[:5]]
_IN_A_BATCH = [*_waiting(_TABLE), select(func.sum(_SAME.c.total)).where(*_waiting(_SAME)).scalar_subquery() >= BATCH]
_AS_BUCKETS = select(*_TABLE.c[:5], func.replace(_TABLE.c.measure, WAITING, ""), _TABLE.c.total).where(*_IN_A_BATCH)
