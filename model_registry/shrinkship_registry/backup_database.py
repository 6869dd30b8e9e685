"""The two transactions that backups need: one that reads a single moment, and one that fills an empty database."""

from collections.abc import Iterator
from contextlib import contextmanager

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, create_engine, inspect, literal, select, table
from sqlalchemy.exc import DBAPIError

from shrinkship_bridge.errors import FormatError
from shrinkship_registry import tables
from shrinkship_registry.database import connect, lock_table
from shrinkship_registry.errors import ConflictError, NotFoundError, ServerError
from shrinkship_registry.extras import needs_extra
from shrinkship_registry.location import Location


def known_schemas() -> list[str]:
    """This version's migrations, newest first."""
    return [each.revision for each in ScriptDirectory.from_config(_config(None)).walk_revisions()]


@contextmanager
def reading(location: Location) -> Iterator[Connection]:
    """A registry's database as it is now, whatever is written meanwhile. Nothing is created or migrated."""
    absent = NotFoundError(f"there is no registry in {location.database_name}")
    if not location.database and not location.sqlite_file.is_file():
        raise absent
    with _connected(_plain_engine(location), location) as connection:
        if location.database:
            connection.execution_options(isolation_level="REPEATABLE READ", postgresql_readonly=True)
            connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
        else:
            connection.exec_driver_sql("BEGIN")
        if (schema := MigrationContext.configure(connection).get_current_revision()) is None:
            raise absent
        if schema != known_schemas()[0]:
            raise FormatError(f"{location.database_name} has the schema {schema}: use the Shrinkship that serves it")
        yield connection


def require_unused(location: Location) -> None:
    """Refuse a database that is in use, without migrating it under its servers."""
    if location.database or location.sqlite_file.exists():
        with _connected(_plain_engine(location), location) as connection:
            _require_no_rows(connection, location)


@contextmanager
def refilling(location: Location, schema: str) -> Iterator[Connection]:
    """Empty tables of a `schema` that may be an earlier one. All that is done with them is one transaction."""
    with _connected(connect(location), location) as connection, connection.begin():
        if location.database:
            from shrinkship_registry.postgres import lock_schema

            lock_schema(connection)
        else:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        for each in tables.metadata.sorted_tables:
            lock_table(connection, each)
        _require_no_rows(connection, location)
        tables.metadata.drop_all(connection)
        connection.exec_driver_sql("DROP TABLE alembic_version")
        migrate(connection, schema)
        yield connection


def migrate(connection: Connection, schema: str = "head") -> None:
    command.upgrade(_config(connection), schema)


def _require_no_rows(connection: Connection, location: Location) -> None:
    """`shrinkship migrate` writes only settings. A server also writes its admin token, as soon as it starts."""
    for name in set(tables.metadata.tables).intersection(inspect(connection).get_table_names()) - {"settings"}:
        if connection.scalar(select(literal(1)).select_from(table(name)).limit(1)):
            raise ConflictError(
                f"{location.database_name} is in use: restore to a new home or database, before a server starts on it"
            )


def _config(connection: Connection | None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "shrinkship_registry:migrations")
    return config


def _plain_engine(location: Location) -> Engine:
    if not location.database:
        return create_engine(URL.create("sqlite", database=str(location.sqlite_file)), connect_args={"timeout": 30})
    with needs_extra("postgres"):
        from shrinkship_registry.postgres import make_engine
    return make_engine(location.database)


@contextmanager
def _connected(engine: Engine, location: Location) -> Iterator[Connection]:
    try:
        with engine.connect() as connection:
            yield connection
    except DBAPIError as error:
        cause = str(error.orig).partition("\n")[0]
        raise ServerError(f"cannot use {location.database_name}: {cause}") from error
    finally:
        engine.dispose()
