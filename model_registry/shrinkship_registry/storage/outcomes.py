"""Telling a write that certainly failed from one that may have been committed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sqlalchemy import Connection, Engine, event

_committed = ContextVar("committed", default=False)


class UnknownOutcomeError(Exception):
    """A write failed after its COMMIT was sent, so the database may hold it."""


@contextmanager
def detecting_commit() -> Iterator[None]:
    """Turn an error into `UnknownOutcomeError` if this thread has sent a COMMIT inside the block."""
    _committed.set(False)
    try:
        yield
    except Exception as error:
        if _committed.get():
            raise UnknownOutcomeError(error) from error
        raise


@event.listens_for(Engine, "commit")
def _before_commit(_connection: Connection) -> None:
    _committed.set(True)
