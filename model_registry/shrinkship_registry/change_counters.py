"""Counters that grow with every change, so that a copy in memory is read again only when it is out of date."""

from typing import NamedTuple

from sqlalchemy import func, select

from shrinkship_registry.audit import RELEASE_ACTIONS
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables


class ChangeCounters(NamedTuple):
    """`models` grows when a model's releases or patches change, and `trials` when a (model, release) has new trials."""

    models: dict[str, int]
    trials: dict[tuple[str, int], int]


def read_counters(registry: Registry) -> ChangeCounters:
    """Read the counters. Do so before reading the data, so that a change in between is noticed the next time."""
    # Each change has its entry in the audit log. Entries may commit out of order, so the highest id would not do.
    log = tables.audit
    entries = select(log.c.model, func.count()).where(log.c.action.in_(RELEASE_ACTIONS)).group_by(log.c.model)
    with registry.database.connect() as connection:
        return ChangeCounters(
            dict(connection.execute(entries).all()),
            {(model, release): total for model, release, total in connection.execute(select(tables.class_changes))},
        )
