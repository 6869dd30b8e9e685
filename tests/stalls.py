"""Clients that stall in every way, for a server on loopback, and the HTTP server around any app."""

import asyncio
import itertools
import random
import re
import resource
import socket
import threading
from contextlib import contextmanager, suppress
from typing import NamedTuple

import urllib3

from shrinkship_server.processes.port import LOOPBACK, listen, url_of
from shrinkship_server.processes.worker import start_listener

LARGE_BYTES = 8 * 2**20


class Stall(NamedTuple):
    """What a client sends at once, and then what it sends and how much it reads at each `Stalls.drip`."""

    first: bytes
    drips: bytes = b""
    reads: int = 0


def head(line, *headers):
    return "".join(f"{each}\r\n" for each in (f"{line} HTTP/1.1", "Host: localhost", *headers, "")).encode()


def requests_that_stall(server):
    large = server.public.put_bytes(random.Random(0).randbytes(LARGE_BYTES)).sha256
    token, chunked = f"Authorization: Bearer {server.token}", "Transfer-Encoding: chunked"
    form, short, long = (
        "Content-Type: application/x-www-form-urlencoded",
        "Content-Length: 5000",
        "Content-Length: 999999",
    )
    upload, change = f"PUT /v1/admin/blobs/{'0' * 64}", "POST /v1/admin/models/digits/changes"
    check_in = head(f"GET {server.offer_url('digits').removeprefix(server.url)}")
    return {
        "silent": Stall(b""),
        "half a request line": Stall(b"GET /v1/off"),
        "half the headers": Stall(check_in[:-4]),
        "dripped headers": Stall(check_in[:-4], b"x"),
        "half a login": Stall(head("POST /dashboard/login", form, short) + b"token="),
        "half a report": Stall(head("POST /v1/reports", short) + b"{"),
        "dripped report": Stall(head("POST /v1/reports", short) + b"{", b" "),
        "half a chunked report": Stall(head("POST /v1/reports", chunked) + b"ff\r\n{"),
        "half an admin request": Stall(head(change, token, short) + b"{"),
        "half a long admin request": Stall(head(change, token, long) + b"{"),
        "half an upload": Stall(head(upload, token, long) + bytes(100_000)),
        "half a chunked upload": Stall(head(upload, token, chunked) + b"fffff\r\n" + bytes(100_000)),
        "half an upload, no token": Stall(head(upload, long) + bytes(1000)),
        "unread download": Stall(head(f"GET /v1/files/{large}")),
        "slow download": Stall(head(f"GET /v1/files/{large}"), reads=1000),
        "unread download, with a token": Stall(head(f"GET /v1/admin/blobs/{large}", token)),
        "idle keep-alive": Stall(check_in),
        "pipelined, unread": Stall((check_in + head("GET /dashboard/login")) * 100),
    }


class Stalls:
    """`count` connections, which take the `kinds` in turn."""

    def __init__(self, url, kinds, count):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count + 1024), hard))
        self._open = [(connect(url, small=True), kind) for kind in itertools.islice(itertools.cycle(kinds), count)]
        for connection, kind in self._open:
            with suppress(ConnectionError):  # the server may have dropped it
                connection.sendall(kind.first)
            connection.setblocking(False)

    def drip(self):
        for connection, kind in self._open:
            with suppress(OSError):
                if kind.drips:
                    connection.send(kind.drips)
                if kind.reads:
                    connection.recv(kind.reads)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for connection, _ in self._open:
            connection.close()


def connect(url, small=False):
    """With `small`, the client's kernel takes little of an answer that is not read."""
    connection = socket.socket()
    if small:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect((LOOPBACK, urllib3.util.parse_url(url).port))
    return connection


def log_in(url, token):
    """The dashboard's first page, by way of its form."""
    with urllib3.PoolManager(retries=False, timeout=60) as http:
        form = http.request("GET", f"{url}/dashboard/login")
        fields = {"token": token, "csrf_token": re.search(rb'"csrf_token" value="([^"]+)', form.data)[1]}
        answer = http.request("POST", f"{url}/dashboard/login", fields=fields, headers=_cookie(form))
        page = http.request("GET", url + answer.headers["Location"], headers=_cookie(answer))
    assert page.status == 200, page.data
    return page.data


def _cookie(response):
    return {"Cookie": response.headers["Set-Cookie"].partition(";")[0]}


@contextmanager
def serving_app(app, fast_paths=None, limit=256):
    """On a thread of this process, so a test can shorten the deadlines. It stops as the server does."""
    sock, stopping = listen(LOOPBACK, 0), threading.Event()

    async def serve():
        listener = start_listener(sock, app, fast_paths or {}, limit)
        await asyncio.to_thread(stopping.wait)
        await listener.stop()

    thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
    url = url_of(*sock.getsockname())
    thread.start()
    try:
        yield url
    finally:
        stopping.set()
        thread.join(60)
    assert not thread.is_alive(), "the server did not stop"
