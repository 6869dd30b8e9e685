"""Calling a WSGI app on a thread, with a request that the event loop has read."""

import asyncio
import io
import itertools
import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack
from typing import Any
from wsgiref.types import WSGIApplication, WSGIEnvironment

from werkzeug.exceptions import ServiceUnavailable
from werkzeug.http import parse_content_range_header

from shrinkship_server.http_server.answers import Answer, FilePart, refusal
from shrinkship_server.http_server.connection import Connection
from shrinkship_server.http_server.requests import Request
from shrinkship_server.http_server.transfers import FULL, Transfers

QUEUE_S = 10.0
_NOT_PASSED_ON = ("x-sendfile", "date")  # the connection adds its own date
_NO_THREAD = refusal(503, "the server is too busy to start on the request; try again shortly")


class Gateway:
    """The app names a file to send with `X-Sendfile`. Any other body is streamed only if it has a length."""

    def __init__(self, app: WSGIApplication, address: tuple[str, int]) -> None:
        self._app, self._transfers = app, Transfers()
        self._environ = {
            "SCRIPT_NAME": "",
            "SERVER_NAME": address[0],
            "SERVER_PORT": str(address[1]),
            "wsgi.version": (1, 0),
            "wsgi.url_scheme": "http",
            "wsgi.errors": sys.stderr,
            "wsgi.multithread": True,
            "wsgi.multiprocess": True,
            "wsgi.run_once": False,
        }

    async def answer(self, request: Request, connection: Connection, threads: Executor) -> Answer:
        """A request that has waited `QUEUE_S` for one of the `threads` gets 503, and the app never sees it."""
        loop = asyncio.get_running_loop()

        async def read(size: int) -> bytes:
            if size > len(request.body) and not self._transfers.join(connection):
                raise ServiceUnavailable(FULL)
            return await connection.read_body(request, size)

        environ = self._environ | _environ_of(request)
        if not request.complete:
            environ["wsgi.input"] = _Body(lambda size: asyncio.run_coroutine_threadsafe(read(size), loop).result())
        call = threads.submit(_Call, self._app, environ)
        expiry = loop.call_later(QUEUE_S, call.cancel)
        try:
            called = await asyncio.wrap_future(call)
        except asyncio.CancelledError:
            if not call.cancelled():
                raise
            return _NO_THREAD
        finally:
            expiry.cancel()
            self._transfers.leave(connection)
        if called.rest is None:
            return Answer(called.status, called.headers, called.body)
        if not self._transfers.join(connection):
            threads.submit(called.close)
            return refusal(503, FULL)
        return Answer(called.status, called.headers, self._stream(called, connection, threads))

    async def _stream(self, called: "_Call", connection: Connection, threads: Executor) -> AsyncGenerator[bytes]:
        assert called.rest
        try:
            while (chunk := await asyncio.wrap_future(threads.submit(next, called.rest, None))) is not None:
                called.length -= len(chunk)
                yield chunk
            if called.length:
                raise EOFError("an answer's body is not as long as it said")
        finally:
            self._transfers.leave(connection)
            threads.submit(called.close)


class _Call:
    """One call of the app. `rest` is the body in place of `body`, if it is too long to hold."""

    def __init__(self, app: WSGIApplication, environ: WSGIEnvironment) -> None:
        self.status, self.headers = 500, list[tuple[str, str]]()
        self.body: bytes | FilePart = b""
        self.rest: Iterator[bytes] | None = None
        with ExitStack() as stack:
            result = app(environ, self._start)
            stack.callback(getattr(result, "close", lambda: None))
            named = {name.lower(): value for name, value in self.headers}
            self.headers = [each for each in self.headers if each[0].lower() not in _NOT_PASSED_ON]
            self.length = int(named.get("content-length", 0))
            if environ["REQUEST_METHOD"] == "HEAD":
                return
            if path := named.get("x-sendfile"):
                part = parse_content_range_header(named.get("content-range"))
                start = (part and part.start) or 0
                if self.length:
                    self.body = FilePart(io.FileIO(path), start, start + self.length)
                return
            first = next(chunks := filter(None, result), b"")
            if len(first) < self.length:
                self.rest, self.close = itertools.chain([first], chunks), stack.pop_all().close
            else:
                self.body = b"".join((first, *chunks))

    def _start(self, status: str, headers: list[tuple[str, str]], *error: Any) -> Any:
        self.status, self.headers = int(status[:3]), headers


class _Body(io.RawIOBase):
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _environ_of(request: Request) -> WSGIEnvironment:
    environ: WSGIEnvironment = {
        "REQUEST_METHOD": request.method,
        "PATH_INFO": request.path,
        "QUERY_STRING": request.query,
        "SERVER_PROTOCOL": f"HTTP/{request.version}",
        "wsgi.input": io.BytesIO(request.body),
    }
    for name, value in request.headers.items():
        if b"_" not in name:  # or it could pass for a header that a proxy sets
            key = name.decode().upper().replace("-", "_")
            environ[key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"] = value.decode("latin-1")
    if environ.pop("HTTP_TRANSFER_ENCODING", None):
        environ |= {"CONTENT_LENGTH": str(len(request.body))} if request.complete else {"wsgi.input_terminated": True}
    return environ
