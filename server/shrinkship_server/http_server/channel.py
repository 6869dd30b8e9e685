"""A client's socket, and its lag: how far the client has fallen behind the minimum transfer rate."""

import asyncio
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

MIN_RATE = 500  # bytes a second
_SENDFILE_BYTES = 2**20  # at a time, after which other connections have their turn
_UNSENT_BYTES = 2**14
_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)  # a Python built with old Linux headers lacks the name


class Dropped(ConnectionError):
    """The server has stopped waiting for this client."""


class Channel:
    """Each second spent waiting for the client adds a second to its lag, and each `MIN_RATE` bytes take one away.

    So a client that drips bytes falls behind almost as fast as a silent one, and a slow but steady one never does.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._loop = sock, asyncio.get_running_loop()
        self._waiter: asyncio.Future[bytes] | None = None
        self._lag_s, self._behind_since = 0.0, 0.0
        self._wanted, self._reading = 0, False
        self.sent = 0  # since `restart`
        sock.setblocking(False)
        with suppress(OSError):  # macOS refuses options once the client has gone
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Otherwise the kernel buffers megabytes of each stalled download, and hides the progress of a slow one.
            sock.setsockopt(socket.IPPROTO_TCP, _NOTSENT_LOWAT, _UNSENT_BYTES)

    @property
    def waiting(self) -> bool:
        return self._waiter is not None and not self._waiter.done()

    def lag_s(self, now: float) -> float:
        """The client's lag at `now`. It is valid only while `waiting`."""
        return now - self._behind_since

    def restart(self) -> None:
        """Forget the lag, as a request or an answer begins."""
        self._lag_s, self.sent = 0.0, 0

    def drop(self) -> None:
        """Make the wait under way raise `Dropped`."""
        if self._waiter and not self._waiter.done():
            self._waiter.set_exception(Dropped())

    async def receive(self, size: int) -> bytes:
        """Up to `size` bytes, or none once the client has closed its side."""
        self._wanted = size
        if not self._reading:  # it stays registered between requests, which saves each two system calls
            self._loop.add_reader(self._socket.fileno(), self._read)
            self._reading = True
        data = await self._start_wait()
        self._end_wait(len(data))
        return data

    async def send(self, data: bytes) -> None:
        done = self._write(self._socket.send, data)
        while done < len(data):
            await self._writable()
            done += self._write(self._socket.send, memoryview(data)[done:])

    async def send_file(self, descriptor: int, start: int, end: int) -> None:
        """The kernel copies it, so a download holds none of the file in the worker's memory."""
        while True:
            size = min(end - start, _SENDFILE_BYTES)
            start += self._write(os.sendfile, self._socket.fileno(), descriptor, start, size)
            if start == end:
                return
            await self._writable()

    async def wait_for(self, turn: asyncio.Future[bytes]) -> None:
        """Wait for something other than the socket, in a way that `drop` can end."""
        self._wanted, self._waiter, self._behind_since = 0, turn, monotonic()
        await turn

    def send_last(self, data: bytes) -> None:
        """Send as much as the socket takes without waiting, just before it is closed."""
        with suppress(OSError):
            self._socket.send(data)

    async def linger(self, size: int) -> None:
        """Read to the client's end. Closing with bytes unread sends a reset, which can destroy the answer."""
        self._socket.shutdown(socket.SHUT_WR)
        since = monotonic()
        while True:
            self._lag_s = monotonic() - since  # these bytes earn no time
            if not await self.receive(size):
                return

    def discard_unsent(self) -> None:
        """Make `close` reset the connection, or the kernel would go on trying to send its buffer for minutes."""
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def close(self) -> None:
        self._stop_reading()
        self._socket.close()
        self._waiter = None

    def _read(self) -> None:
        waiter = self._waiter
        if waiter is None or waiter.done() or not self._wanted:
            self._stop_reading()  # what a client sends early stays with the kernel
            return
        try:
            waiter.set_result(self._socket.recv(self._wanted))
        except BlockingIOError:
            pass
        except OSError:
            waiter.set_result(b"")

    def _stop_reading(self) -> None:
        if self._reading:
            self._loop.remove_reader(self._socket.fileno())
            self._reading = False

    def _write(self, write: Callable[..., int], *arguments: object) -> int:
        try:
            count = write(*arguments)
        except BlockingIOError:
            return 0
        if not count:
            raise EOFError("a stored file has become shorter while it was being sent")
        self.sent += count
        self._lag_s = max(self._lag_s - count / MIN_RATE, 0)
        return count

    async def _writable(self) -> None:
        self._wanted, waiter = 0, self._start_wait()
        self._loop.add_writer(self._socket.fileno(), _wake, waiter)
        try:
            await waiter
        finally:
            self._loop.remove_writer(self._socket.fileno())
        self._end_wait(0)

    def _start_wait(self) -> asyncio.Future[bytes]:
        self._behind_since = monotonic() - self._lag_s
        self._waiter = waiter = self._loop.create_future()
        return waiter

    def _end_wait(self, received: int) -> None:
        self._lag_s = max(monotonic() - self._behind_since - received / MIN_RATE, 0)


def _wake(waiter: asyncio.Future[bytes]) -> None:
    if not waiter.done():
        waiter.set_result(b"")
