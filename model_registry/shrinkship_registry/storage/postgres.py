"""Connections to PostgreSQL that fail quickly, recover by themselves, and answer as SQLite does."""

import math
import os
import time
from typing import Any, TypeVar, cast

import psycopg
from psycopg.abc import Buffer, PQGen
from psycopg.adapt import Loader
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Column, Connection, Engine, String, create_engine, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.ext.compiler import compiles

from shrinkship_bridge.errors import InputError

T = TypeVar("T")

POOL, OVERFLOW, POOL_WAIT_S = 8, 8, 3
SILENCE_S = 10.0  # beyond the statement_timeout, by which a server that runs would have answered

# The URL's query overrides these. A host that has vanished is noticed in about ten seconds.
_CONNECTION = {
    "application_name": "shrinkship",
    "client_encoding": "utf8",
    "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", "3"),
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
# The last two free the locks of a replica that froze, or whose machine died.
_SESSION = {
    "statement_timeout": "60s",
    "lock_timeout": "10s",
    "idle_in_transaction_session_timeout": "120s",
    "tcp_keepalives_idle": "30",
}
_NOT_CHOSEN = "SELECT name FROM pg_settings WHERE name = ANY(%s) AND source = 'default'"
_STATEMENT_MS = "SELECT setting::int FROM pg_settings WHERE name = 'statement_timeout'"


def make_engine(url: str) -> Engine:
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):  # libpq's message quotes the URL
        raise InputError("the database's URL has an unknown parameter, or a % that is not written as %25") from None
    engine = create_engine(
        "postgresql+psycopg://",
        connect_args=_CONNECTION | given,
        hide_parameters=True,
        isolation_level="READ COMMITTED",  # upserts and compare-and-swap rely on it, whatever the server's default
        pool_size=POOL,
        max_overflow=OVERFLOW,
        pool_timeout=POOL_WAIT_S,
        pool_pre_ping=True,
    )
    event.listen(
        engine, "do_connect", lambda _dialect, _record, args, options: _WatchedConnection.connect(*args, **options)
    )
    event.listen(engine, "connect", _prepare)
    event.listen(engine, "begin", _set_for_transaction)
    event.listen(engine, "reset", _restore_timeouts)
    event.listen(engine, "handle_error", _refuse_value)
    return engine


def lift_timeouts(connection: Connection) -> None:
    """Turn off the timeouts until the transaction ends, for a migration or a backup."""
    connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
    connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
    cast(_WatchedConnection, connection.connection.dbapi_connection).lifted = True


class _WatchedConnection(psycopg.Connection[Any]):
    """A connection that gives up on a silent server.

    A frozen server enforces none of its timeouts, and its kernel still answers keepalives. Without this, the threads
    that read the rollouts and write reports would wait for it even after a failover.
    """

    statement_s, lifted = 0.0, False
    at_each_begin = ""  # the settings, if a pooler shares the session with others

    def wait(self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        return super().wait(gen if self.lifted else self._watched(gen), *args, **options)

    def _watched(self, steps: PQGen[T]) -> PQGen[T]:
        """psycopg resumes this several times a second, with no `ready` if the socket has been silent."""
        try:
            wanted, heard = next(steps), time.monotonic()
            while True:
                if ready := (yield wanted):
                    heard = time.monotonic()
                elif time.monotonic() - heard > self.statement_s + SILENCE_S:
                    self.pgconn.finish()  # so SQLAlchemy sees a lost connection, and drops the pool's others too
                    raise psycopg.OperationalError("the database has stopped answering")
                wanted = steps.send(ready)
        except StopIteration as end:
            return cast(T, end.value)


class _PlainNumber(Loader):
    """A sum of BIGINTs is a NUMERIC, which would arrive as a Decimal."""

    def load(self, data: Buffer) -> int | float:
        text = bytes(data)
        return float(text) if b"." in text else int(text)


@compiles(String, "postgresql")
def _in_code_point_order(kind: String, compiler: Any, **options: Any) -> str:
    """Columns sort as they do in Python and SQLite, and no update of the system's locales can spoil an index."""
    name: str = compiler.visit_string(kind, **options)
    return f'{name} COLLATE "C"' if isinstance(options.get("type_expression"), Column) else name


def _restore_timeouts(connection: _WatchedConnection, *_: object) -> None:
    connection.lifted = False


def _prepare(connection: _WatchedConnection, _record: object) -> None:
    connection.adapters.register_loader("numeric", _PlainNumber)
    # A pooler greets each client with a process id of its own making.
    [(process,)] = connection.execute("SELECT pg_backend_pid()")
    scope = "SESSION" if process == connection.info.backend_pid else "LOCAL"
    if scope == "LOCAL":
        # Each transaction gets another session, which lacks the prepared statement or has its name already.
        connection.prepare_threshold = None
    names = connection.execute(_NOT_CHOSEN, (list(_SESSION),))
    if settings := "; ".join(f"SET {scope} {name} = '{_SESSION[name]}'" for (name,) in names):
        connection.execute(settings.encode())
    connection.at_each_begin = settings if scope == "LOCAL" else ""
    [(milliseconds,)] = connection.execute(_STATEMENT_MS)
    connection.statement_s = milliseconds / 1000 or math.inf
    connection.commit()


def _set_for_transaction(connection: Connection) -> None:
    if settings := cast(_WatchedConnection, connection.connection.dbapi_connection).at_each_begin:
        connection.exec_driver_sql(settings)


def _refuse_value(context: ExceptionContext) -> Exception | None:
    """Turn a value that PostgreSQL refuses into an InputError. As a 503, it would be retried for ever."""
    if isinstance(context.original_exception, psycopg.DataError):
        return InputError("the database cannot hold a value: a number is too large, or text too long or with a NUL")
    return None
