"""Opening the database, and the statements whose spelling depends on which database it is."""

import sqlite3
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, Row, Select, Table, create_engine, event
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from shrinkship_bridge.errors import FormatError
from shrinkship_registry.errors import ServerError
from shrinkship_registry.extras import needs_extra
from shrinkship_registry.location import Location

Rows = Sequence[Mapping[str, Any]]
DatabaseFailure = SQLAlchemyError  # for callers that hold no SQL
_ALEMBIC = threading.Lock()  # it keeps a migration's state in globals
_BUSY_S = 30
_MIGRATION_LOCK = int.from_bytes(b"shrinksh")


def connect(location: Location) -> Engine:
    """The location's database, made or migrated as needed."""
    engine = make_engine(location)
    try:
        with engine.begin() as connection:
            lock_schema(connection)
            migrate(connection)
    except CommandError as error:
        engine.dispose()
        raise FormatError(f"{location.database_name} was written by a newer Shrinkship: upgrade this one") from error
    except DBAPIError as error:
        engine.dispose()
        raise (ServerError if location.database else FormatError)(
            f"cannot open {location.database_name}: {first_line(error)}"
        ) from error
    return engine


def make_engine(location: Location) -> Engine:
    """The location's engine, with no migration. It makes SQLite's file if there is none."""
    if not location.database:
        return _sqlite_engine(location.sqlite_file)
    with needs_extra("postgres"):
        from shrinkship_registry.storage import postgres
    return postgres.make_engine(location.database)


def first_line(error: DBAPIError) -> str:
    """The first line of a database's error. Later lines may quote rows, which must not reach a log."""
    return str(error.orig).partition("\n")[0]


def known_schemas() -> list[str]:
    """This version's migrations, newest first."""
    return [each.revision for each in ScriptDirectory.from_config(_alembic_config(None)).walk_revisions()]


def migrate(connection: Connection, schema: str = "head") -> None:
    """Upgrade the tables to `schema`. The caller holds `lock_schema`."""
    with _ALEMBIC:
        command.upgrade(_alembic_config(connection), schema)


def lock_schema(connection: Connection) -> None:
    """Wait for any other process's migration. The lock ends with the transaction."""
    if connection.dialect.name == "sqlite":
        # The driver opens no transaction for DDL. This one makes a migration all or nothing, and one at a time.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        _lift_timeouts(connection)
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")


def begin_snapshot_read(connection: Connection) -> None:
    """Begin a transaction that reads the database as it is now, for however long that takes."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN")
    else:
        connection.execution_options(isolation_level="REPEATABLE READ", postgresql_readonly=True)
        _lift_timeouts(connection)


def lock_table(connection: Connection, table: Table) -> None:
    """Keep other writers out until the transaction ends, for a statement that takes rows in no set order."""
    if connection.dialect.name == "postgresql":  # SQLite has one writer anyway
        connection.exec_driver_sql(f"LOCK TABLE {table.name} IN EXCLUSIVE MODE")


def insert_missing(connection: Connection, table: Table, rows: Rows) -> None:
    """Insert those of the rows whose keys are not there yet."""
    if rows:
        connection.execute(_insert(connection, table).on_conflict_do_nothing(), rows)


def add_totals(
    connection: Connection, table: Table, rows: Rows, selected: Select[*tuple[Any, ...]] | None = None
) -> None:
    """Add each row's `total` to that of the stored row with its key.

    With `selected`, the rows are its parameters, and what it finds for each is added.
    """
    if rows:
        insert = _insert(connection, table)
        if selected is not None:
            insert = insert.from_select(table.c.keys(), selected)
        added = {"total": table.c.total + insert.excluded.total}
        connection.execute(insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=added), rows)


def add_counts(connection: Connection, table: Table, counts: Mapping[Any, int]) -> None:
    """Add `counts`, which is by the table's key. Rows are locked in key order, so that two writers cannot deadlock."""
    rows = [dict(zip(table.c.keys(), (*key, counts[key]), strict=True)) for key in sorted(counts)]
    add_totals(connection, table, rows)


def lock_rows(connection: Connection, table: Table, rows: Rows) -> Sequence[Row[*tuple[Any, ...]]]:
    """The stored rows with these rows' keys, inserted if need be, and locked until the transaction ends."""
    unchanged = {column.name: column for column in table.c if not column.primary_key}
    insert = _insert(connection, table).on_conflict_do_update(index_elements=list(table.primary_key), set_=unchanged)
    return connection.execute(insert.returning(*table.c), rows).all()


def truncate_wal(engine: Engine) -> None:
    """Empty SQLite's write-ahead log, which still holds rows that were deleted, and earlier states of the sums."""
    if engine.dialect.name == "sqlite":
        with engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def _alembic_config(connection: Connection | None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "shrinkship_registry:migrations")
    return config


def _lift_timeouts(connection: Connection) -> None:
    from shrinkship_registry.storage.postgres import lift_timeouts

    lift_timeouts(connection)


def _insert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def _sqlite_engine(path: Path) -> Engine:
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)  # SQLite gives its other files the same mode
    # Errors are logged, and their parameters may be one device's report.
    engine = create_engine(
        URL.create("sqlite", database=str(path)), connect_args={"timeout": _BUSY_S}, hide_parameters=True
    )
    event.listen(engine, "connect", _prepare_sqlite)
    return engine


def _prepare_sqlite(connection: Any, _record: object) -> None:
    deadline = time.monotonic() + _BUSY_S
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL")
            break
        except sqlite3.OperationalError as error:  # of two that switch a new file at once, one fails without waiting
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    for pragma in ("synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")
