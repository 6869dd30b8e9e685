"""HTTP for a device. Every reply has a maximum length and a deadline."""

import contextlib
import ipaddress
import threading
import time
from collections.abc import Iterator
from urllib.parse import urljoin

import urllib3

from shrinkship_bridge.errors import NetworkError
from shrinkship_bridge.state import DAY_S

_CHUNK = 65_536
_SLOWEST_BYTES_PER_S = 1000
FILE_REDIRECTS = 3


class Transport:
    def __init__(self, server: str, allow_http: bool, timeout_s: float, cancel: threading.Event | None = None) -> None:
        self._cancel = cancel
        self._server_is_plain = server.lower().startswith("http:")
        self._allow_http = allow_http
        self._timeout_s = timeout_s
        # urllib3's own redirects could lead to plain HTTP, and its retries could send a report twice.
        self._pool = urllib3.PoolManager(timeout=timeout_s, retries=False)

    def close(self) -> None:
        self._pool.clear()

    def get(self, url: str, max_bytes: int, redirects: int = 0) -> bytes:
        with self._request("GET", url, {"Accept-Encoding": "gzip"}, redirects=redirects) as response:
            return b"".join(self._chunks(response, max_bytes))

    def post(self, url: str, body: bytes) -> None:
        with self._request("POST", url, {"Content-Type": "application/json"}, body) as response:
            b"".join(self._chunks(response, _CHUNK))

    @contextlib.contextmanager
    def get_from(self, url: str, start: int, size: int) -> Iterator[tuple[int, Iterator[bytes]]]:
        """Where the reply starts in a file of `size` bytes, and its chunks. A server may ignore `start`."""
        with self._request(
            "GET", url, {"Range": f"bytes={start}-"} if start else {}, redirects=FILE_REDIRECTS
        ) as response:
            start = start if response.status == 206 else 0
            yield start, self._chunks(response, size - start)
            # Without a stated length, a connection that was cut looks like a reply that is complete.
            if "Content-Length" not in response.headers and not response.chunked and start + response.tell() < size:
                raise NetworkError("the reply ended early")

    @contextlib.contextmanager
    def _request(
        self, method: str, url: str, headers: dict[str, str], body: bytes | None = None, redirects: int = 0
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        try:
            host = self._checked_host(url)
            headers = {"User-Agent": "shrinkship", **headers}
            response = self._pool.request(method, url, body, headers=headers, redirect=False, preload_content=False)
            with contextlib.closing(response):
                if redirects and (location := response.get_redirect_location()):
                    if response.length_remaining == 0:  # so that the connection serves the next file too
                        response.drain_conn()
                    with self._request(method, _joined(url, location), headers, body, redirects - 1) as final:
                        yield final
                elif response.status in (200, 204, 206):
                    yield response
                else:
                    message = f"{host} answered with HTTP status {response.status}"
                    raise NetworkError(message, response.status, _retry_after(response))
        except urllib3.exceptions.HTTPError as error:
            raise NetworkError(f"the connection failed: {error}") from error

    def _chunks(self, response: urllib3.BaseHTTPResponse, max_bytes: int) -> Iterator[bytes]:
        started, received = time.monotonic(), 0
        while chunk := response.read1(_CHUNK, decode_content=True):
            received += len(chunk)
            if received > max_bytes:
                raise NetworkError(f"the reply is longer than the {max_bytes} bytes allowed", response.status)
            yield chunk
            if time.monotonic() - started > self._timeout_s + received / _SLOWEST_BYTES_PER_S:
                raise NetworkError(f"the reply came at under {_SLOWEST_BYTES_PER_S} bytes a second")

    def _checked_host(self, url: str) -> str:
        parts = urllib3.util.parse_url(url)
        host = parts.host or ""
        # A remote server may not point the device at its own ports.
        local = self._server_is_plain and is_loopback(host)
        if parts.scheme != "https" and not (parts.scheme == "http" and (local or self._allow_http)):
            raise NetworkError(f"{parts.scheme}://{host} is refused: use HTTPS, or pass allow_http=True to the bridge")
        return host


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _joined(url: str, location: str) -> str:
    try:
        return urljoin(url, location)
    except ValueError as error:
        raise NetworkError("a redirect leads to no valid URL") from error


def _retry_after(response: urllib3.BaseHTTPResponse) -> float:
    try:
        return min(urllib3.Retry().get_retry_after(response) or 0, DAY_S)
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return 0
