"""A database's rows, into a snapshot and out of it."""

from collections.abc import Iterator
from pathlib import Path
from types import GenericAlias
from typing import Any

from sqlalchemy import ColumnElement, Connection, MetaData, Table, false, func, insert, select, true, tuple_

from shrinkship_bridge.errors import FormatError
from shrinkship_registry.backup.layout import SavedTable, read_lines, table_file, write_lines
from shrinkship_registry.field.cells import MIN_REPORTS, OTHER
from shrinkship_registry.storage import tables


def save_tables(connection: Connection, folder: Path, open_day: bool) -> tuple[SavedTable, ...]:
    saved = []
    for table in tables.metadata.sorted_tables:
        file, rows = write_lines(_rows(connection, table, open_day), folder / table_file(table.name))
        saved.append(SavedTable(str(table.name), tuple(map(str, table.c.keys())), rows, file))
    return tuple(saved)


def load_tables(connection: Connection, folder: Path, saved: tuple[SavedTable, ...]) -> None:
    """Fill empty tables of the snapshot's schema. They are read from the database, as `tables` may have moved on."""
    schema = MetaData()
    for each in saved:  # a snapshot lists a table after those that it refers to
        table = Table(each.name, schema, autoload_with=connection)
        if set(table.c.keys()) != set(each.columns):
            raise FormatError(f"the snapshot's table {each.name!r} has other columns than its schema gives it")
        types = tuple(table.c[name].type.python_type | None for name in each.columns)
        row: Any = GenericAlias(tuple, types)
        for batch in read_lines(folder / each.file_name, row):
            connection.execute(insert(table), [dict(zip(each.columns, values, strict=True)) for values in batch])
        if connection.dialect.name == "postgresql" and (serial := table.autoincrement_column) is not None:
            sequence = func.pg_get_serial_sequence(table.name, serial.name)
            connection.execute(select(func.setval(sequence, func.coalesce(func.max(serial), 0) + 1, false())))


def _rows(connection: Connection, table: Table, open_day: bool) -> Iterator[tuple[Any, ...]]:
    query = select(table).where(_kept(table, open_day)).order_by(*table.primary_key)
    at_once = 8 if table is tables.sheets else 500  # one of its rows can take megabytes
    with connection.execute(query.execution_options(yield_per=at_once)) as result:
        yield from map(tuple, result)


def _kept(table: Table, open_day: bool) -> ColumnElement[bool]:
    """Which rows to back up. A backup lasts, so it omits logins, the cookie key, and small groups of reports."""
    if table is tables.logins or (not open_day and table in (tables.open_sums, tables.open_chips)):
        return false()
    if table is tables.settings:
        return table.c.name != "cookie_key"
    if table is tables.class_trials and not open_day:
        key = [table.c.model, table.c.release, table.c.chip, table.c.speed]
        counts = select(*key).where(table.c.measure == "reports").group_by(*key).correlate(None)
        return (table.c.chip == OTHER) | tuple_(*key).in_(counts.having(func.sum(table.c.total) >= MIN_REPORTS))
    return true()
