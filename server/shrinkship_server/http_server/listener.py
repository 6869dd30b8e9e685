"""Accepting connections, and dropping stalled ones: after a time, to make room, and as the server stops."""

import asyncio
import heapq
import logging
import resource
import socket
from contextlib import suppress
from time import monotonic

from shrinkship_server.http_server.answers import refusal
from shrinkship_server.http_server.channel import MIN_RATE, Channel
from shrinkship_server.http_server.connection import Connection, Handler, PipelineTurns, closing_bytes
from shrinkship_server.monitoring import metrics

MAX_CONNECTIONS = 8192
MAX_LAG_S, MAX_ANSWER_LAG_S, STOPPING_LAG_S = 30.0, 300.0, 5.0
SWEEP_S = 0.5
_OTHER_FILES = 256  # the database's, S3's, and those of connections that were dropped a moment ago
_BATCH = 32
_FULL = refusal(503, "the server has too many requests under way; try again shortly")

_log = logging.getLogger(__name__)


def connection_limit() -> int:
    """How many connections fit the limit on open files, at two files for a download.

    It first raises the soft limit, which is often only 1,024.
    """
    wanted = 2 * MAX_CONNECTIONS + _OTHER_FILES
    soft, hard = (
        wanted if each == resource.RLIM_INFINITY else each for each in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    for files in (min(wanted, hard), 10240):  # macOS may refuse more than the latter, whatever its hard limit
        with suppress(ValueError, OSError):
            if soft < files:
                resource.setrlimit(resource.RLIMIT_NOFILE, (files, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
                soft = files
    return min(max(soft - _OTHER_FILES, soft // 4) // 2, MAX_CONNECTIONS)


class Listener:
    """Accepts connections on the running loop as soon as it is made. It drops only those that wait for a client."""

    def __init__(self, sock: socket.socket, handler: Handler, limit: int) -> None:
        self._socket, self._handler, self._limit = sock, handler, limit
        self._loop, self._turns = asyncio.get_running_loop(), PipelineTurns()
        self._open: dict[Connection, asyncio.Task[None]] = {}
        self._stopping = False
        sock.setblocking(False)
        self._sweep()

    async def stop(self) -> None:
        """Stop listening, and wait for the requests under way. A stalled one has `STOPPING_LAG_S`."""
        self._stopping = True
        self._loop.remove_reader(self._socket.fileno())
        self._accept(self._limit)  # closing resets those that the kernel has taken, and their reports would be lost
        self._socket.close()
        for connection in self._open:
            connection.closing = True
        if self._open:
            await asyncio.wait(self._open.values())

    def _accept(self, count: int = _BATCH) -> None:
        for accepted in range(count):
            if accepted and len(self._open) >= self._limit:
                return  # those just accepted may be the ones to drop, once they have started
            try:
                sock, _ = self._socket.accept()
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError as error:  # out of files or memory, so the next sweep tries again
                _log.warning("a connection could not be accepted: %s", error.strerror)
                self._loop.remove_reader(self._socket.fileno())
                self._make_room()
                return
            if len(self._open) >= self._limit and not self._make_room():
                metrics.DROPPED.labels("refused").inc()
                _refuse(sock)
            else:
                connection = Connection(Channel(sock), self._handler, self._turns)
                self._open[connection] = self._loop.create_task(self._serve(connection))

    async def _serve(self, connection: Connection) -> None:
        try:
            await connection.serve()
        finally:
            del self._open[connection]

    def _make_room(self) -> bool:
        """Drop the connections with the most lag. Several go at once, as finding them takes a pass over all."""
        now, waiting = monotonic(), (each.channel for each in self._open if each.channel.waiting)
        furthest = heapq.nlargest(self._limit // 64 + 1, waiting, lambda channel: channel.lag_s(now))
        for channel in furthest:
            channel.drop()
        metrics.DROPPED.labels("displaced").inc(len(furthest))
        return bool(furthest)

    def _sweep(self) -> None:
        self._loop.call_later(SWEEP_S, self._sweep)
        if not self._stopping:
            self._loop.add_reader(self._socket.fileno(), self._accept)
        now, least_s = monotonic(), 0 if self._stopping else MAX_LAG_S
        for connection in self._open:
            channel = connection.channel
            if channel.waiting and (lag_s := channel.lag_s(now)) > least_s and lag_s > self._max_lag_s(connection):
                channel.drop()
                if not connection.idle:
                    metrics.DROPPED.labels("stalled").inc()

    def _max_lag_s(self, connection: Connection) -> float:
        if self._stopping:
            return SWEEP_S / 2 if connection.idle else STOPPING_LAG_S
        # A client that is slowly reading what its own kernel already holds looks silent, so it gets time for that.
        return min(MAX_LAG_S + connection.channel.sent / MIN_RATE, MAX_ANSWER_LAG_S)


def _refuse(sock: socket.socket) -> None:
    with sock, suppress(OSError):
        sock.setblocking(False)
        sock.send(closing_bytes(_FULL))
        sock.recv(2**16)  # or closing would send a reset
