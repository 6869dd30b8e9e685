"""The two transactions that backups need: one that reads a single moment, and one that fills an empty database."""

from collections.abc import Iterator
from contextlib import contextmanager

from alembic.migration import MigrationContext
from sqlalchemy import Connection, Engine, inspect, literal, select, table
from sqlalchemy.exc import DBAPIError

from shrinkship_bridge.errors import FormatError
from shrinkship_registry.errors import ConflictError, NotFoundError, ServerError
from shrinkship_registry.location import Location
from shrinkship_registry.storage import database, tables


@contextmanager
def reading(location: Location) -> Iterator[Connection]:
    """A registry's database as it is now, whatever is written meanwhile. Nothing is created or migrated."""
    absent = NotFoundError(f"there is no registry in {location.database_name}")
    if not location.database and not location.sqlite_file.is_file():
        raise absent
    with _connected(database.make_engine(location), location) as connection:
        database.begin_snapshot_read(connection)
        if (schema := MigrationContext.configure(connection).get_current_revision()) is None:
            raise absent
        if schema != database.known_schemas()[0]:
            raise FormatError(f"{location.database_name} has the schema {schema}: use the Shrinkship that serves it")
        yield connection


def require_unused(location: Location) -> None:
    """Refuse a database that is in use, without migrating it under its servers."""
    if location.database or location.sqlite_file.exists():
        with _connected(database.make_engine(location), location) as connection:
            _require_no_rows(connection, location)


@contextmanager
def refilling(location: Location, schema: str) -> Iterator[Connection]:
    """Empty tables of a `schema` that may be an earlier one. All that is done with them is one transaction."""
    with _connected(database.connect(location), location) as connection, connection.begin():
        database.lock_schema(connection)
        for each in tables.metadata.sorted_tables:
            database.lock_table(connection, each)
        _require_no_rows(connection, location)
        tables.metadata.drop_all(connection)
        connection.exec_driver_sql("DROP TABLE alembic_version")
        database.migrate(connection, schema)
        yield connection


def _require_no_rows(connection: Connection, location: Location) -> None:
    """Refuse a database with rows outside `settings`. `shrinkship migrate` writes none, and a server adds its token."""
    for name in set(tables.metadata.tables).intersection(inspect(connection).get_table_names()) - {"settings"}:
        if connection.scalar(select(literal(1)).select_from(table(name)).limit(1)):
            raise ConflictError(
                f"{location.database_name} is in use: restore to a new home or database, before a server starts on it"
            )


@contextmanager
def _connected(engine: Engine, location: Location) -> Iterator[Connection]:
    try:
        with engine.connect() as connection:
            yield connection
    except DBAPIError as error:
        raise ServerError(f"cannot use {location.database_name}: {database.first_line(error)}") from error
    finally:
        engine.dispose()
