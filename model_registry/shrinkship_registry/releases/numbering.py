"""Release numbers after a restore.

Devices may hold releases that were published after the backup. They ignore any release with the same number or a lower
one, and their reports would count for it. So a restore skips past every number that may have been used.
"""

from datetime import timedelta

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select

from shrinkship_bridge.errors import InputError
from shrinkship_registry.admin.common import MAX_RELEASE
from shrinkship_registry.storage import tables

MARGIN = 100
SPENT_SETTING = "spent_releases"


def numbers_to_skip(age: timedelta) -> int:
    """How many numbers a restore skips. It grows with the backup's age, so a second restore also passes the first's."""
    return MARGIN + max(age // timedelta(minutes=1), 0)


def spent_numbers(connection: Connection) -> int:
    """The highest number that a restore has skipped. It applies to every model, as the backup may not know them all."""
    return int(connection.scalar(select(tables.settings.c.value).filter_by(name=SPENT_SETTING)) or 0)


def skip_numbers(connection: Connection, count: int, known: int = 0) -> int:
    """Returns the highest number that is now spent. `known` is the highest that a newer snapshot shows."""
    highest = connection.scalar(select(func.max(tables.releases.c.number))) or 0
    spent = max(highest, spent_numbers(connection), known) + count
    if spent > MAX_RELEASE // 2:
        raise InputError(f"skipping {count} release numbers would leave too few")
    connection.execute(delete(tables.settings).filter_by(name=SPENT_SETTING))
    connection.execute(insert(tables.settings).values(name=SPENT_SETTING, value=str(spent)))
    return spent


def latest_releases(model: str, count: int) -> ColumnElement[bool]:
    """The condition for a model's latest releases, whose numbers may have gaps."""
    table = tables.releases
    latest = select(table.c.number).filter_by(model=model).order_by(table.c.number.desc()).limit(count)
    return table.c.number.in_(latest.correlate(None))
