"""One worker: the app behind the event loop, until a signal stops it."""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Mapping
from functools import partial

from flask import Flask

from shrinkship_registry.registry import Registry
from shrinkship_server.app import DEVICES, create_app
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.devices import fast_paths
from shrinkship_server.http_server.admission import Admission, FastPath
from shrinkship_server.http_server.gateway import Gateway
from shrinkship_server.http_server.listener import Listener, connection_limit
from shrinkship_server.processes.background import start_background_tasks
from shrinkship_server.processes.signals import GRACE_S, stop_signals

_log = logging.getLogger(__name__)


def fast_paths_of(app: Flask) -> Mapping[str, FastPath]:
    devices = app.extensions[DEVICES]
    return {"check_in": partial(fast_paths.check_in, devices), "report": partial(fast_paths.report, devices)}


def start_listener(sock: socket.socket, app: Flask, handlers: Mapping[str, FastPath], limit: int) -> Listener:
    app.config["USE_X_SENDFILE"] = True
    return Listener(sock, Admission(Gateway(app, sock.getsockname()[:2]), handlers, limit), limit)


def work(sock: socket.socket, registry: Registry, drain_s: float) -> None:
    """Serve until a signal. After SIGTERM, `/ready` fails and serving goes on for `drain_s`, or until another signal.

    A supervised worker ignores a second SIGTERM, since under systemd it gets one from systemd and one from the
    supervisor.
    """
    supervised = multiprocessing.parent_process() is not None
    catalogue, draining = Catalogue(registry), threading.Event()
    start_background_tasks(registry, catalogue)
    app = create_app(registry, catalogue, draining.is_set)

    async def serve() -> None:
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()

        def signalled(number: int) -> None:
            drains = number == signal.SIGTERM and (supervised or not draining.is_set())
            loop.call_later(drain_s if drains else 0, stopping.set)
            draining.set()

        for number in stop_signals():
            loop.add_signal_handler(number, signalled, number)
        listener = start_listener(sock, app, fast_paths_of(app), connection_limit())
        await stopping.wait()
        deadline = threading.Timer(GRACE_S, _give_up)  # a thread that waits for the database cannot be stopped
        deadline.daemon = True
        deadline.start()
        await listener.stop()

    gc.freeze()  # or every full collection would walk the imported libraries, while requests wait
    asyncio.run(serve())


def _give_up() -> None:
    _log.warning("stopped with requests under way, after %d seconds", GRACE_S)
    os._exit(0)
