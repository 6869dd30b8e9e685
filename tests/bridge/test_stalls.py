"""Servers that never finish. Each goes on until the device hangs up, so a wait with no limit would hang its test."""

import socket
import threading
from contextlib import closing, contextmanager, suppress

import pytest

from shrinkship_bridge.errors import Deferred, NetworkError
from shrinkship_bridge.update.transport import Transport

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
GZIP = OK + b"Content-Encoding: gzip\r\n\r\n\x1f\x8b\x08\0\0\0\0\0\0\x03"
EMPTY_BLOCK = b"\0\0\0\xff\xff"
# What a server starts with, and what it then repeats.
DRIPS = {
    "status line": (b"HTTP/1.1 200 ", b"."),
    "header": (OK + b"X-Wait: ", b"."),
    "100 Continue": (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
    "chunk size": (CHUNKED + b"1;", b"x"),
    "trailers": (CHUNKED + b"0\r\nX-Wait: ", b"."),
    "body": (OK + b"\r\n", b"."),
    "empty gzip": (GZIP, EMPTY_BLOCK),
    "TLS handshake": (b"\x16\x03\x03\x40\x00", b"\0"),
}


@contextmanager
def dripping(start, drop, cancel=None):
    """The port. `cancel` is set once the server is dripping. On leaving, the device must have hung up."""
    over = threading.Event()

    def serve():
        with listener.accept()[0] as connection, suppress(OSError):
            connection.recv(1)
            connection.sendall(start)
            while not over.wait(0.01):
                connection.sendall(drop)
                if cancel:
                    cancel.set()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        yield listener.getsockname()[1]
        if start == DRIPS["TLS handshake"][0]:  # which cannot be woken, and ends at its own timeout
            over.set()
        thread.join()


def get(url, timeout_s, cancel=None):
    with closing(Transport(url, True, timeout_s, cancel)) as transport:
        return transport.get(url, 100_000)


def url_of(kind, port):
    return f"{'https' if kind == 'TLS handshake' else 'http'}://127.0.0.1:{port}/"


@pytest.mark.parametrize("kind", DRIPS)
def test_a_reply_that_drips_is_dropped(kind):
    with dripping(*DRIPS[kind]) as port, pytest.raises(NetworkError, match=r"in time|a second|timed out"):
        get(url_of(kind, port), 0.3)


@pytest.mark.parametrize("kind", DRIPS)
def test_cancel_ends_a_reply_that_drips(kind):
    cancel = threading.Event()
    with dripping(*DRIPS[kind], cancel) as port, pytest.raises(Deferred):
        get(url_of(kind, port), 3600, cancel)


def test_a_fast_start_buys_no_time_to_drip():
    with dripping(OK + b"\r\n" + bytes(99_500), b".") as port, pytest.raises(NetworkError, match="a second"):
        get(url_of("body", port), 0.3)  # 500 more bytes would be too many, and another error


def test_gzip_that_yields_nothing_is_cut_off_however_fast_it_comes():
    with dripping(GZIP, EMPTY_BLOCK * 10_000) as port, pytest.raises(NetworkError, match="longer than"):
        get(url_of("gzip", port), 3600)


@pytest.mark.parametrize(("timeout_s", "error"), [(0.05, NetworkError), (3600, Deferred)])
@pytest.mark.parametrize("blocked", ["socket.getaddrinfo", "socket.socket.connect"])
def test_a_name_or_its_addresses_never_answer(monkeypatch, blocked, timeout_s, error):
    cancel, over, sending = threading.Event(), threading.Event(), []

    def block(*_):
        cancel.set()
        over.wait()
        raise TimeoutError

    monkeypatch.setattr(
        "socket.getaddrinfo", lambda *_: [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0))]
    )
    monkeypatch.setattr(blocked, block)
    url = "https://models.invalid"
    with pytest.raises(error):
        Transport(url, False, timeout_s, cancel if error is Deferred else None).post(
            url, b"{}", lambda: sending.append(1)
        )
    cancel.wait()
    over.set()
    assert not sending


@pytest.mark.parametrize(("timeout_s", "error"), [(0.3, NetworkError), (3600, Deferred)])
def test_a_post_that_the_server_never_reads(timeout_s, error):
    cancel = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = url_of("post", listener.getsockname()[1])
        with pytest.raises(error):
            Transport(url, False, timeout_s, cancel if error is Deferred else None).post(url, bytes(2**25), cancel.set)
