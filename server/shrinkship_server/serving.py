"""The app on Granian."""

import os
from functools import partial

from flask import Flask
from granian import Granian
from granian.constants import Interfaces
from granian.log import LogLevels

from shrinkship_registry.location import Location
from shrinkship_registry.registry import Registry
from shrinkship_server.app import create_app
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.chores import start_chores
from shrinkship_server.home import adopt_token
from shrinkship_server.process import free_address, url_of

# Several for each worker, so that a publish or an upload does not hold up check-ins. Granian warns above 2n + 1.
THREADS = min(8, 2 * (os.cpu_count() or 1) + 1)
GRACE_S = 5


def serve(location: Location, host: str, port: int, workers: int, patch_releases: int) -> None:
    """Serve until the process is interrupted or terminated."""
    host, port = free_address(host, port)
    registry = Registry.open(location)  # here, so that a bad one is one message and not a traceback from each worker
    token_note = adopt_token(registry)
    registry.close()
    print(f"Serving {location} at {url_of(host, port)}; {token_note}", flush=True)
    server = Granian(
        "shrinkship",
        address=host,
        port=port,
        interface=Interfaces.WSGI,
        workers=workers,
        blocking_threads=THREADS,
        websockets=False,
        log_level=LogLevels.warning,
        workers_kill_timeout=GRACE_S,
    )
    server.serve(target_loader=partial(_load_app, location, patch_releases), wrap_loader=False)


def _load_app(location: Location, patch_releases: int) -> Flask:
    registry = Registry.open(location, patch_releases)
    catalogue = Catalogue(registry)
    start_chores(registry, catalogue)
    return create_app(registry, catalogue)
