"""Trials' timings reach selection in batches. Offers are public, and must not move with one device's time."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, delete, func, select, tuple_

from shrinkship_registry import tables
from shrinkship_registry.cells import BUCKET

BATCH = 5
# It sorts after "reports", so a writer holds that row of a class before it touches any of these.
WAITING = "waiting:"


def as_waiting(measure: str) -> str:
    return WAITING + measure if measure.startswith(BUCKET) else measure


def take_batches(connection: Connection, keys: Collection[tuple[Any, ...]]) -> Counter[tuple[Any, ...]]:
    """Delete the waiting timings of each (model, release, variant, chip, speed) that has a batch, and return them."""
    if not keys:
        return Counter()
    table = tables.class_trials
    key = [table.c.model, table.c.release, table.c.variant, table.c.chip, table.c.speed]
    # SQLite uses an index for the separate lists, and not for the list of tuples.
    near = [column.in_(set(values)) for column, values in zip(key, zip(*keys, strict=True), strict=True)]
    waiting = (*near, tuple_(*key).in_(list(keys)), table.c.measure.startswith(WAITING))
    full = select(*key).where(*waiting).group_by(*key).having(func.sum(table.c.total) >= BATCH).correlate(None)
    taken = connection.execute(delete(table).where(*waiting, tuple_(*key).in_(full)).returning(*table.c))
    return Counter({(*row[:5], row.measure.removeprefix(WAITING)): row.total for row in taken})
