"""The address and port that the server listens on."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from shrinkship_registry.errors import ServerError

LOOPBACK = "127.0.0.1"
BACKLOG = 4096


def free_address(host: str, port: int) -> tuple[str, int]:
    """The address and port to listen on, if nothing does yet. Port 0 picks one."""
    with _bound(host, port) as probe:
        return probe.getsockname()[0], probe.getsockname()[1]


def listen(host: str, port: int) -> socket.socket:
    with _bound(host, port) as sock:
        sock.listen(BACKLOG)
        return sock.dup()


@contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)
            yield sock
    except UnicodeError as error:
        raise ServerError(f"{host!r} is no host name or address") from error
    except OSError as error:
        raise ServerError(
            f"cannot listen on {host} port {port}: {error.strerror}; choose another with --port or --host"
        ) from error


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
