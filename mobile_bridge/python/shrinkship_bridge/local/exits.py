"""Tell an app that was closed during a trial from one that died in it."""

import atexit
import contextlib
import faulthandler
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shrinkship_bridge.disk import size_of

_OTHER_TRIAL_WAIT_S = 4
# A signal that the app takes over during a trial is the app's from then on: faulthandler would put back the default.
_signals = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_turn = threading.Lock()


def was_orderly(note: Path) -> bool:
    return size_of(note) > 0


@contextlib.contextmanager
def noting_exit(note: Path) -> Iterator[None]:
    """Empty `note`, and write to it if the block ends by an exception, the interpreter's exit or a request to stop."""
    with note.open("wb", buffering=0) as stream, _noting_signals(stream):

        def write() -> None:
            with contextlib.suppress(OSError):
                stream.write(b"exit\n")

        atexit.register(write)
        try:
            yield
        except BaseException:
            write()
            raise
        finally:
            atexit.unregister(write)


@contextlib.contextmanager
def _noting_signals(stream: BinaryIO) -> Iterator[None]:
    """Unlike `signal.signal`, faulthandler works from any thread and in native code. It has one file for a signal."""
    turn = _turn
    if not turn.acquire(timeout=_OTHER_TRIAL_WAIT_S):
        yield
        return
    # A signal that Python handles ends the app by an exception, if at all.
    fatal = [each for each in _signals if signal.getsignal(each) == signal.SIG_DFL]
    try:
        for each in fatal:
            faulthandler.register(each, stream, all_threads=False, chain=True)
        yield
    finally:
        for each in fatal:
            if signal.getsignal(each) == signal.SIG_DFL:
                faulthandler.unregister(each)
            else:
                _signals.discard(each)
        turn.release()


def _after_fork() -> None:
    global _turn
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
