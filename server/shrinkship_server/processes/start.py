"""Starting the server."""

import logging
import sys

from shrinkship_registry.location import Location
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage.cdn import check_cdn
from shrinkship_server.monitoring import logs
from shrinkship_server.processes.admin_token import adopt_token
from shrinkship_server.processes.port import free_address, listen, url_of
from shrinkship_server.processes.supervisor import supervise
from shrinkship_server.processes.worker import work

_log = logging.getLogger(__name__)


def serve(location: Location, host: str, port: int, workers: int, patch_releases: int, drain_s: float = 0) -> None:
    """Serve until the process is interrupted or terminated. A single worker is this process."""
    host, port = free_address(host, port)  # a busy port is named before a migration, which may take long
    registry = Registry.open(location, patch_releases)
    token_note = adopt_token(registry)
    check_cdn(location, registry.private)
    with listen(host, port) as sock:
        logs.configure()
        say = print if sys.stderr.isatty() else _log.info
        say(f"Serving {location} at {url_of(host, port)}; {token_note}")
        if workers == 1:
            work(sock, registry, drain_s)
        else:
            registry.close()
            supervise(sock, workers, location, patch_releases, drain_s)
    _log.info("stopped")
