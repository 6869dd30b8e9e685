"""The app on Granian."""

import gc
import logging
import os
import signal
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path
from typing import Any

from flask import Flask
from granian.constants import HTTPModes, Interfaces
from granian.http import HTTP1Settings
from granian.log import LogLevels
from granian.server.mp import MPServer

from shrinkship_registry.location import Location
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage.cdn import check_cdn
from shrinkship_server import logs, metrics
from shrinkship_server.admission import THREADS
from shrinkship_server.app import create_app
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.chores import start_chores
from shrinkship_server.home import adopt_token
from shrinkship_server.process import free_address, url_of

GRACE_S = 25
MAX_HEAD_BYTES = 64 * 2**10

_log = logging.getLogger(__name__)


class Server(MPServer):
    """On SIGTERM it creates the file `draining`, and goes on serving for `drain_s`. A second signal ends the wait."""

    def __init__(self, host: str, port: int, workers: int, draining: Path, drain_s: float) -> None:
        super().__init__(
            "shrinkship",
            address=host,
            port=port,
            interface=Interfaces.WSGI,
            http=HTTPModes.http1,
            http1_settings=HTTP1Settings(max_buffer_size=MAX_HEAD_BYTES),
            workers=workers,
            blocking_threads=THREADS,
            backpressure=2**20,  # out of reach, since Granian's own 503 has no Retry-After
            websockets=False,
            log_level=LogLevels.warning,
            log_dictconfig=logs.CONFIG,
            workers_kill_timeout=GRACE_S,
        )
        self._draining, self._drain_s = draining, drain_s

    def signal_handler_interrupt(self, *args: Any, **kwargs: Any) -> None:
        waits = args[0] == signal.SIGTERM and not self._draining.exists()
        self._draining.touch()
        stop = threading.Timer(self._drain_s if waits else 0, super().signal_handler_interrupt)
        stop.daemon = True
        stop.start()

    def _stop_workers(self) -> None:
        """A busy worker can sleep through a SIGTERM, and would take new requests until it is killed. So repeat it."""
        stopped = threading.Event()

        def remind() -> None:
            while not stopped.wait(1):
                for worker in list(self.wrks):
                    worker.terminate()  # type: ignore[no-untyped-call]

        threading.Thread(target=remind, daemon=True).start()
        try:
            super()._stop_workers()  # type: ignore[no-untyped-call]
        finally:
            stopped.set()


def serve(location: Location, host: str, port: int, workers: int, patch_releases: int, drain_s: float = 0) -> None:
    """Serve until the process is interrupted or terminated. Requests under way then have `GRACE_S` to finish."""
    host, port = free_address(host, port)
    registry = Registry.open(location)  # here, so that a bad one is one message and not a traceback from each worker
    token_note = adopt_token(registry)
    registry.close()
    check_cdn(location, registry.private)
    with tempfile.TemporaryDirectory(prefix="shrinkship-") as shared:
        os.environ[metrics.FOLDER] = shared  # workers are spawned, so they read it as they import the library
        draining = Path(shared, "draining")
        server = Server(host, port, workers, draining, drain_s)
        say = print if sys.stderr.isatty() else _log.info
        say(f"Serving {location} at {url_of(host, port)}; {token_note}")
        server.serve(target_loader=partial(_load_app, location, patch_releases, draining), wrap_loader=False)
        _log.info("stopped")


def _load_app(location: Location, patch_releases: int, draining: Path) -> Flask:
    registry = Registry.open(location, patch_releases)
    catalogue = Catalogue(registry)
    start_chores(registry, catalogue)
    app = create_app(registry, catalogue, draining.exists)
    gc.freeze()  # or every full collection would walk the imported libraries, while requests wait
    return app
