"""Opening the database, and the statements whose spelling depends on which database it is."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, Row, Table, create_engine, event
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DatabaseError, SQLAlchemyError

from shrinkship_bridge.errors import FormatError

Rows = Sequence[Mapping[str, Any]]
DatabaseFailure = SQLAlchemyError  # for callers that hold no SQL


def connect(path: Path) -> Engine:
    """The database at `path`, made or migrated as needed."""
    # Errors are logged, and their parameters may be one device's report.
    engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": 30}, hide_parameters=True)
    event.listen(engine, "connect", _prepare_sqlite)
    config = Config()
    config.set_main_option("script_location", "shrinkship_registry:migrations")
    try:
        with engine.begin() as connection:
            # The driver opens no transaction for DDL. This one makes a migration all or nothing, and one at a time.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except CommandError as error:
        raise FormatError(f"{path} was written by a newer Shrinkship: upgrade this one") from error
    except DatabaseError as error:
        raise FormatError(f"cannot open {path}: {error.orig}") from error
    return engine


def insert_missing(connection: Connection, table: Table, rows: Rows) -> None:
    """Insert those of the rows whose keys are not there yet."""
    if rows:
        connection.execute(_insert(connection, table).on_conflict_do_nothing(), rows)


def add_totals(connection: Connection, table: Table, rows: Rows) -> None:
    """Add each row's `total` to that of the stored row with its key."""
    if rows:
        insert = _insert(connection, table)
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


def _prepare_sqlite(connection: Any, _record: object) -> None:
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")
