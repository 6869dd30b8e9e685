"""One connection: read a request, have it answered, send the answer, and again."""

import asyncio
import errno
import functools
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from email.utils import formatdate

from werkzeug.exceptions import ClientDisconnected, HTTPException, RequestTimeout

from shrinkship_server.http_server.answers import Answer, FilePart, refusal
from shrinkship_server.http_server.channel import Channel, Dropped
from shrinkship_server.http_server.requests import Parser, Request

WHOLE_BYTES = 64 * 2**10  # a longer body is read only as the app asks for it, which is after a check of the token
# A small read bounds how many pipelined requests are parsed ahead.
_SMALL_READ, _LARGE_READ = 2**11, 2**18
_CLOSE, _KEEP_ALIVE = b"connection: close\r\n", b"connection: keep-alive\r\n"
_CLIENT_GONE = {errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EPROTOTYPE}
_STALLED = "the request stalled, so the server stopped waiting for it"
_TIMED_OUT = refusal(408, _STALLED)

_log = logging.getLogger(__name__)

Handler = Callable[[Request, "Connection"], Awaitable[Answer]]


class PipelineTurns:
    """Pipelined requests start one at a time, so clients that send thousands and read nothing delay nobody else."""

    GAP_S = 0.02

    def __init__(self) -> None:
        self._waiting = deque[asyncio.Future[bytes]]()

    def next(self) -> asyncio.Future[bytes]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_later(self.GAP_S, self._give)
        self._waiting.append(loop.create_future())
        return self._waiting[-1]

    def _give(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(b"")
                break
        if self._waiting:
            asyncio.get_running_loop().call_later(self.GAP_S, self._give)


class Connection:
    """`idle` says that no request is under way. With `closing`, the one under way is the last."""

    def __init__(self, channel: Channel, handler: Handler, turns: PipelineTurns) -> None:
        self.channel, self._handler, self._turns = channel, handler, turns
        self.idle, self.closing = True, False
        self._parser, self._dropped = Parser(), False

    async def serve(self) -> None:
        try:
            while await self._exchange():
                pass
        except Exception as error:
            if not (isinstance(error, ConnectionError) or getattr(error, "errno", None) in _CLIENT_GONE):
                _log.exception("an answer could not be sent")
        finally:
            self.channel.close()
            self._parser.close()

    async def read_body(self, request: Request, size: int) -> bytes:
        """The next `size` bytes of a body that is over `WHOLE_BYTES`, or fewer at its end."""
        pieces, count = [request.body], len(request.body)
        while count < size and not request.complete:
            request.body = b""
            await self._receive_body(request, _LARGE_READ)
            pieces.append(request.body)
            count += len(request.body)
        data = b"".join(pieces)
        request.body = data[size:]
        return data[:size]

    async def _exchange(self) -> bool:
        """Read one request and answer it. Returns whether the connection stays open."""
        try:
            request = await self._read_request()
        except ClientDisconnected:
            return False
        except RequestTimeout:
            if not self.idle:
                self.channel.send_last(closing_bytes(_TIMED_OUT))
            return False
        except HTTPException as error:
            request, answer = Request(), refusal(error.code or 400, error.description or error.name)
        else:
            answer = await self._handler(request, self)
        request.body = b""  # a stalled reader must not keep it
        stays = request.keep_alive and request.complete and not self.closing
        await self._send(answer, request, (_KEEP_ALIVE if request.version == "1.0" else b"") if stays else _CLOSE)
        self.channel.restart()
        if stays:
            return not self.closing
        if (self._parser.ahead or not request.complete) and not self._dropped:
            self.idle = True
            await self.channel.linger(_LARGE_READ)
        return False

    async def _read_request(self) -> Request:
        parser = self._parser
        if parser.ahead:
            await self.channel.wait_for(self._turns.next())
        else:
            self.idle = True
        while not parser.ready:
            await self._receive(_SMALL_READ)
        request = parser.ready.popleft()
        while not request.complete and max(len(request.body), request.length) <= WHOLE_BYTES:
            await self._receive_body(request, _SMALL_READ)
        return request

    async def _receive_body(self, request: Request, size: int) -> None:
        if request.headers.pop(b"expect", b"").lower() == b"100-continue" and request.version == "1.1":
            await self.channel.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        await self._receive(size)

    async def _receive(self, size: int) -> None:
        if self._parser.refusal:
            raise self._parser.refusal
        try:
            data = await self.channel.receive(size)
        except Dropped:
            self._dropped = True
            raise RequestTimeout(_STALLED) from None
        if not data:
            raise ClientDisconnected("the connection closed before the end of the request")
        if self.idle:
            self.idle = False
            self.channel.restart()
        self._parser.feed(data)

    async def _send(self, answer: Answer, request: Request, last_header: bytes) -> None:
        channel, head, body = self.channel, _head(answer, last_header), answer.body
        try:
            if isinstance(body, bytes):
                await channel.send(head if request.method == "HEAD" else head + body)
            elif isinstance(body, FilePart):
                with body.file:
                    await channel.send(head)
                    await channel.send_file(body.file.fileno(), body.start, body.end)
            else:
                async with aclosing(body):
                    async for chunk in body:
                        await channel.send(head + chunk)
                        head = b""
        except Dropped:
            channel.discard_unsent()
            raise


def closing_bytes(answer: Answer) -> bytes:
    """The bytes of a refusal that closes the connection."""
    assert isinstance(answer.body, bytes)
    return _head(answer, _CLOSE) + answer.body


def _head(answer: Answer, last_header: bytes) -> bytes:
    return b"".join((answer.head, _date(int(time.time())), last_header, b"\r\n"))


@functools.lru_cache(1)
def _date(second: int) -> bytes:
    return f"date: {formatdate(second, usegmt=True)}\r\n".encode()
