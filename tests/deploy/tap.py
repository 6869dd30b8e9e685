"""A TCP relay between nginx and a real server, which records what nginx sends and can spoil the answers."""

import select
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from shrinkship_server.processes.port import LOOPBACK


class Tap(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, upstream):
        super().__init__((LOOPBACK, 0), _Relay)
        self.upstream, self.url = (LOOPBACK, urlsplit(upstream).port), f"http://{LOOPBACK}:{self.server_address[1]}"
        self.reset()

    def reset(self):
        """`answer` maps the server's bytes to those that nginx gets. Where it gives none, the connection is cut."""
        self.sent, self.connections, self.answer = bytearray(), 0, lambda data: data

    def delay(self, seconds):
        self.answer = lambda data: time.sleep(seconds * data.startswith(b"HTTP/")) or data


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        tap = self.server
        tap.connections += 1
        with suppress(OSError), socket.create_connection(tap.upstream) as upstream:
            while True:
                source = select.select([self.request, upstream], [], [])[0][0]
                data = source.recv(1 << 16)
                if source is upstream:
                    data = tap.answer(data)
                else:
                    tap.sent += data
                if not data:
                    return
                (self.request if source is upstream else upstream).sendall(data)


@contextmanager
def tapping(upstream):
    with Tap(upstream) as tap:
        threading.Thread(target=tap.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield tap
        finally:
            tap.shutdown()
