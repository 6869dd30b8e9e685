"""The app's `cancel` event, for the waits that lie far below `update()`: those for a lock or a trial."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from shrinkship_bridge.errors import Deferred

_cancel: ContextVar[threading.Event | None] = ContextVar("cancel", default=None)


@contextlib.contextmanager
def cancellable(cancel: threading.Event | None) -> Iterator[None]:
    token = _cancel.set(cancel)
    try:
        yield
    finally:
        _cancel.reset(token)


def stop_if_cancelled() -> None:
    if (cancel := _cancel.get()) and cancel.is_set():
        raise Deferred("the app cancelled the update")
