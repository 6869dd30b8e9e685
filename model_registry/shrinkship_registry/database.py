"""Opening the database, and the statements whose spelling depends on which database it is."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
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


def connect(location: Location) -> Engine:
    """The location's database, made or migrated as needed."""
    lock_schema: Callable[[Connection], None]
    if location.database:
        with needs_extra("postgres"):
            from shrinkship_registry import postgres
        engine, lock_schema = postgres.make_engine(location.database), postgres.lock_schema
    else:
        engine, lock_schema = _sqlite_engine(location.sqlite_file), _lock_sqlite
    config = Config()
    config.set_main_option("script_location", "shrinkship_registry:migrations")
    try:
        with _ALEMBIC, engine.begin() as connection:
            lock_schema(connection)
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except CommandError as error:
        engine.dispose()
        raise FormatError(f"{location.database_name} was written by a newer Shrinkship: upgrade this one") from error
    except DBAPIError as error:
        engine.dispose()
        cause = str(error.orig).partition("\n")[0]
        raise (ServerError if location.database else FormatError)(
            f"cannot open {location.database_name}: {cause}"
        ) from error
    return engine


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


def hold_rows(connection: Connection, table: Table, rows: Rows) -> Sequence[Row[*tuple[Any, ...]]]:
    """The stored rows with these rows' keys, inserted if need be, and locked until the transaction ends."""
    unchanged = {column.name: column for column in table.c if not column.primary_key}
    insert = _insert(connection, table).on_conflict_do_update(index_elements=list(table.primary_key), set_=unchanged)
    return connection.execute(insert.returning(*table.c), rows).all()


def forget_history(engine: Engine) -> None:
    """Empty SQLite's write-ahead log, which still holds rows that were deleted, and earlier states of the sums."""
    if engine.dialect.name == "sqlite":
        with engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def _insert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def _sqlite_engine(path: Path) -> Engine:
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)  # SQLite gives its other files the same mode
    # Errors are logged, and their parameters may be one device's report.
    engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": 30}, hide_parameters=True)
    event.listen(engine, "connect", _prepare_sqlite)
    return engine


def _lock_sqlite(connection: Connection) -> None:
    # The driver opens no transaction for DDL. This one makes a migration all or nothing, and one at a time.
    connection.exec_driver_sql("BEGIN IMMEDIATE")


def _prepare_sqlite(connection: Any, _record: object) -> None:
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")
