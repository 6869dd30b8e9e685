"""HTTP for a device. Every reply has a maximum length, and every wait a deadline."""

import contextlib
import http.client
import ipaddress
import re
import threading
from collections.abc import Callable, Iterator
from urllib.parse import urljoin

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.util import Url

from shrinkship_bridge.errors import NetworkError
from shrinkship_bridge.protocol.basics import DAY_S
from shrinkship_bridge.update.http_call import CHUNK, HttpCall, connection_failed

FILE_REDIRECTS = 3
_ADDRESS = re.compile(
    r"(https?://)(?:[^/]*@)?([\w.:\[\]-]{1,260})(?=/|$)(?:([\w./~-]{0,100}?)/v1/)?", re.ASCII | re.IGNORECASE
)


class Transport:
    """The requests of one update. Once `cancel` is set, any wait raises `Deferred`.

    `received` counts the bodies of all replies, before decompression. After `post_failed`, no more reports are sent.
    """

    def __init__(self, server: str, allow_http: bool, timeout_s: float, cancel: threading.Event | None = None) -> None:
        self._cancel = cancel
        self._server_is_plain = server.lower().startswith("http:")
        self._allow_http = allow_http
        self._timeout_s = min(timeout_s, DAY_S)
        # Not urllib3's pool, which has no way to wake a blocked request or to tell whether it was sent.
        self._idle: dict[tuple[str | None, str | None], HTTPConnection] = {}
        self.received = 0
        self.post_failed = False

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()

    def get(self, url: str, max_bytes: int, redirects: int = 0) -> bytes:
        with self._request(url, {"Accept-Encoding": "gzip"}, redirects=redirects) as call:
            return b"".join(call.chunks(max_bytes))

    def post(self, url: str, body: bytes, on_sending: Callable[[], object] = lambda: None) -> None:
        """Until `on_sending` is called, the server has had none of the `body`."""
        self.post_failed = True
        with self._request(url, {"Content-Type": "application/json"}, body, on_sending) as call:
            b"".join(call.chunks(CHUNK))
        self.post_failed = False

    @contextlib.contextmanager
    def get_from(self, url: str, start: int, size: int) -> Iterator[tuple[int, Iterator[bytes]]]:
        """Where the reply starts in a file of `size` bytes, and its chunks. A server may ignore `start`."""
        with self._request(url, {"Range": f"bytes={start}-"} if start else {}, redirects=FILE_REDIRECTS) as call:
            response = call.response
            start = start if response.status == 206 else 0
            yield start, call.chunks(size - start)
            # Without a stated length, a connection that was cut looks like a reply that is complete.
            if "Content-Length" not in response.headers and not response.chunked and start + call.received < size:
                raise NetworkError("the reply ended early")

    @contextlib.contextmanager
    def _request(
        self,
        url: str,
        headers: dict[str, str],
        body: bytes | None = None,
        on_sending: Callable[[], object] = lambda: None,
        redirects: int = 0,
    ) -> Iterator[HttpCall]:
        with self._call(url) as (call, parts):
            method = "GET" if body is None else "POST"
            call.send(method, parts.request_uri, {"User-Agent": "shrinkship", **headers}, body, on_sending)
            response = call.response
            if response.status in (200, 204, 206):
                yield call
                return
            location = response.get_redirect_location()
            if not redirects or not location:
                moved = f", and has moved to {server}" if location and (server := _server_at(url, location)) else ""
                message = f"{parts.host} answered with HTTP status {response.status}{moved}"
                raise NetworkError(message, response.status, _retry_after(response))
            if response.length_remaining == 0:  # so that the connection serves the next file too
                b"".join(call.chunks(0))
        with self._request(_joined(url, location), headers, body, on_sending, redirects - 1) as final:
            yield final

    @contextlib.contextmanager
    def _call(self, url: str) -> Iterator[tuple[HttpCall, Url]]:
        try:
            parts = self._checked(url)
            kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
            key = parts.scheme, parts.netloc
            connection = self._idle.pop(key, None) or kind(
                (parts.host or "").strip("[]"), parts.port or kind.default_port
            )
        except (urllib3.exceptions.HTTPError, http.client.InvalidURL) as error:
            raise connection_failed(error) from error
        call = HttpCall(connection, self._timeout_s, self._cancel)
        try:
            yield call, parts
        finally:
            self.received += call.received
            if call.is_read:
                self._idle[key] = connection
            else:
                call.abort()

    def _checked(self, url: str) -> Url:
        parts = urllib3.util.parse_url(url)
        if not (host := parts.host):
            raise NetworkError("a URL that names no host is refused")
        # A remote server may not point the device at its own ports.
        local = self._server_is_plain and is_loopback(host)
        if parts.scheme != "https" and not (parts.scheme == "http" and (local or self._allow_http)):
            raise NetworkError(f"{parts.scheme}://{host} is refused: use HTTPS, or pass allow_http=True to the bridge")
        return parts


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


def _server_at(url: str, location: str) -> str:
    """The server that a redirect names. Any other part of the location could hold a secret, or the profile."""
    with contextlib.suppress(ValueError):
        if address := _ADDRESS.match(urljoin(url, re.split("[?#]", location)[0])):
            return "".join(address.groups(""))
    return ""


def _retry_after(response: urllib3.BaseHTTPResponse) -> float:
    try:
        return min(urllib3.Retry().get_retry_after(response) or 0, DAY_S)
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return 0
