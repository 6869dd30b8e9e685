"""Several workers on one socket. It imports nothing heavy, so a new worker is soon watching its parent."""

import multiprocessing
import os
import signal
import socket
import tempfile
from contextlib import suppress
from multiprocessing.connection import wait

from shrinkship_bridge.errors import ShrinkshipError
from shrinkship_registry.location import Location
from shrinkship_server.monitoring import metrics
from shrinkship_server.processes.orphans import end_with_parent
from shrinkship_server.processes.signals import GRACE_S, stop_signals


def supervise(sock: socket.socket, count: int, location: Location, patch_releases: int, drain_s: float) -> None:
    """Signals are passed on to the workers. If one ends by itself, the others are stopped and this raises."""
    arguments = os.getpid(), sock, location, patch_releases, drain_s
    workers = [multiprocessing.get_context("spawn").Process(target=_work, args=arguments) for _ in range(count)]
    signals: list[int] = []

    def pass_on(number: int, _frame: object = None) -> None:
        signals.append(number)
        for worker in workers:
            if worker.pid and worker.exitcode is None:
                with suppress(ProcessLookupError):
                    os.kill(worker.pid, number if len(signals) == 1 else signal.SIGINT)

    with tempfile.TemporaryDirectory(prefix="shrinkship-") as folder:
        os.environ[metrics.FOLDER] = folder  # workers are spawned, so they read it as they import the library
        with sock:
            for worker in workers:
                worker.start()
        for number in stop_signals():
            signal.signal(number, pass_on)
        wait([worker.sentinel for worker in workers])
        if died := not signals:
            pass_on(signal.SIGINT)
        for worker in workers:
            worker.join(GRACE_S + 1)
            worker.kill()  # one that is frozen keeps no deadline of its own
    if died:
        raise ShrinkshipError("a worker ended, so the server has stopped")


def _work(parent: int, sock: socket.socket, location: Location, patch_releases: int, drain_s: float) -> None:
    end_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until it serves, there is nothing to finish
    from shrinkship_registry.registry import Registry
    from shrinkship_server.monitoring import logs
    from shrinkship_server.processes.worker import work

    logs.configure()
    work(sock, Registry.open(location, patch_releases), drain_s)
