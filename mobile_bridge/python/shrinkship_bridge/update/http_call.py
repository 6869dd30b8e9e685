"""One request and its reply, in steps that each have a deadline and can be cancelled.

A socket's timeout starts again with each byte, and does not cover name resolution. So each step blocks another thread,
and the caller waits for that.
"""

import contextlib
import socket
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from urllib3 import BaseHTTPResponse
from urllib3.connection import HTTPConnection

from shrinkship_bridge.errors import Deferred, NetworkError

CHUNK = 65_536
_POLL_S = 0.05
_SLOWEST_BYTES_PER_S = 1000
_TIMEOUTS_TO_CONNECT = 3  # enough for a host whose first two addresses never answer

T = TypeVar("T")


class HttpCall:
    """`received` counts the bytes of the reply's body as they travelled. `is_read` says that they were all of it."""

    response: BaseHTTPResponse

    def __init__(self, connection: HTTPConnection, timeout_s: float, cancel: threading.Event | None) -> None:
        self._connection = connection
        self._timeout_s = timeout_s
        self._cancel = cancel
        self._socket: socket.socket | None = None
        self._last_step: Future[Any] | None = None
        self._opened = contextlib.ExitStack()
        self._opened.callback(connection.close)
        self.received = 0
        self.is_read = False

    def send(
        self, method: str, path: str, headers: dict[str, str], body: bytes | None, on_sending: Callable[[], object]
    ) -> None:
        """Until `on_sending` is called, the server has had none of the `body`."""
        connection = self._connection

        def ask() -> BaseHTTPResponse:
            connection.request(method, path, body, headers, preload_content=False)
            return self._opened.enter_context(contextlib.closing(connection.getresponse()))

        if not connection.is_connected:
            connection.close()
            connection.timeout = self._timeout_s
            self._step(connection.connect, _TIMEOUTS_TO_CONNECT * self._timeout_s, "no connection was made in time")
            connection.timeout = 2 * self._timeout_s  # only ends the thread of a step that has missed its own deadline
        self._socket = connection.sock
        self.response = self._step(ask, self._timeout_s, "the server did not answer in time", on_sending)

    def chunks(self, max_bytes: int) -> Iterator[bytes]:
        """The reply's body. Time that the app spends between two chunks is not held against the server."""
        response, length, left_s = self.response, 0, self._timeout_s
        gzipped = response.headers.get("Content-Encoding", "").lower() == "gzip"
        inflater = zlib.decompressobj(zlib.MAX_WBITS + 16)
        slow = f"the reply came at under {_SLOWEST_BYTES_PER_S} bytes a second"
        while not response.closed:
            started = time.monotonic()
            chunk = self._step(lambda: response.read1(CHUNK, decode_content=False), left_s, slow)
            self.received += len(chunk)
            try:
                chunk = inflater.decompress(chunk, max_bytes - length + 1) if gzipped else chunk
            except zlib.error as error:
                raise connection_failed(error) from error
            left_s += len(chunk) / _SLOWEST_BYTES_PER_S - (time.monotonic() - started)
            left_s = min(left_s, self._timeout_s)  # or a fast start would allow hours of stalling
            length += len(chunk)
            if length > max_bytes or self.received > max_bytes + CHUNK:  # gzip can be empty blocks without end
                raise NetworkError(f"the reply is longer than the {max_bytes} bytes allowed", response.status)
            if chunk:
                yield chunk
        if gzipped and not inflater.eof:
            raise NetworkError("the reply ended early")
        self.is_read = True

    def abort(self) -> None:
        """Close the connection. A step that is still blocked is woken, or else closes it when it ends."""
        if self._socket:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # SSLSocket's would drop TLS
        if self._last_step:
            self._last_step.add_done_callback(lambda _: self._opened.close())
        else:
            self._opened.close()

    def _step(
        self, action: Callable[[], T], limit_s: float, when_late: str, on_start: Callable[[], object] = lambda: None
    ) -> T:
        result = Future[T]()

        def run() -> None:
            try:
                result.set_result(action())
            except Exception as error:
                result.set_exception(error)

        deadline = time.monotonic() + limit_s
        self._stop_if_cancelled()
        if limit_s <= 0:
            raise NetworkError(when_late)
        on_start()
        try:  # not an executor's thread, for which the process would wait before it exits
            threading.Thread(target=run, name="shrinkship-network", daemon=True).start()
        except RuntimeError as error:  # it is exiting already, or is out of threads
            raise connection_failed(error) from error
        self._last_step = result
        while not wait([result], _POLL_S).done:
            self._stop_if_cancelled()
            if time.monotonic() > deadline:
                raise NetworkError(when_late)
        if cause := result.exception():
            raise connection_failed(cause) from cause
        return result.result()

    def _stop_if_cancelled(self) -> None:
        if self._cancel and self._cancel.is_set():
            raise Deferred("the app cancelled the update")


def connection_failed(error: BaseException) -> NetworkError:
    return NetworkError(f"the connection failed: {error}")
