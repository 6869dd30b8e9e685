"""The HTTP server around a small app, over real sockets. Its clock moves only when a test moves it."""

import asyncio
import hashlib
import http.client
import json
import random
import socket
import threading
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
import urllib3
from flask import Flask, Response, request, send_file

from shrinkship_server.http_server import admission, channel, gateway, listener, transfers
from shrinkship_server.http_server.connection import WHOLE_BYTES, PipelineTurns
from shrinkship_server.processes.port import LOOPBACK, listen, url_of
from shrinkship_server.processes.worker import start_listener
from tests.stalls import connect, head, serving_app

DATA = random.Random(0).randbytes(3 * 2**20)
UPLOAD = head("PUT /echo", f"Content-Length: {len(DATA)}")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, readings=0)

    def read_in_sweep():
        clock.readings += 1
        return clock.now

    def advance(seconds):
        """Between two rests of a few sweeps, in which the loop catches up with the sockets."""
        for step in (seconds, 0):
            seen = clock.readings
            eventually(lambda seen=seen: clock.readings > seen + 3)
            clock.now += step

    clock.advance = advance
    monkeypatch.setattr(listener, "SWEEP_S", 0.002)
    monkeypatch.setattr(listener, "monotonic", read_in_sweep)
    for module in (channel, transfers):
        monkeypatch.setattr(module, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def app(tmp_path):
    app = Flask(__name__)
    app.calls, app.go_on = [], threading.Event()
    (tmp_path / "file").write_bytes(DATA)

    @app.route("/echo", methods=["GET", "POST", "PUT"])
    def echo():
        app.calls.append(request.method)
        digest = hashlib.sha256()
        while chunk := request.stream.read(2**20):
            digest.update(chunk)
        return {"sha256": digest.hexdigest(), "query": request.args.get("q")}

    app.add_url_rule("/file", "file", lambda: send_file(tmp_path / "file"))
    app.add_url_rule("/header", "header", lambda: ("", {"Echo": request.args["q"]}))
    app.add_url_rule("/wait", "wait", lambda: app.calls.append("wait") or str(app.go_on.wait()))

    @app.get("/stream/<int:length>")
    def stream(length):
        return Response((DATA[n : n + 2**18] for n in range(0, len(DATA), 2**18)), headers={"Content-Length": length})

    return app


@pytest.fixture
def url(app, clock):
    with serving_app(app) as url:
        yield url
        app.go_on.set()


def eventually(check):
    deadline = time.monotonic() + 60
    while not check():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def sent(url, data, small=False):
    connection = connect(url, small)
    connection.sendall(data)
    return connection


def answer_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def rest_of(connection):
    data = b""
    with connection, suppress(ConnectionResetError):
        while chunk := connection.recv(2**20):
            data += chunk
    return data


def echoed(data):
    return {"sha256": hashlib.sha256(data).hexdigest(), "query": None}


def get(url):
    return urllib3.request("GET", url, headers={"Connection": "close"}, retries=False, timeout=60)


@pytest.mark.parametrize("size", [0, 1, WHOLE_BYTES, WHOLE_BYTES + 1, len(DATA)])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_arrives_whole_and_the_connection_stays_open(url, size, chunked):
    body = b"%x\r\n%s\r\n" % (size, DATA[:size]) * bool(size) + b"0\r\nTrailer: x\r\n\r\n" if chunked else DATA[:size]
    with connect(url) as connection:
        for _ in range(2):
            connection.sendall(
                head("PUT /echo", "Transfer-Encoding: chunked" if chunked else f"Content-Length: {size}")
            )
            connection.sendall(body)
            assert json.loads(answer_on(connection)[1]) == echoed(DATA[:size])


def test_a_file_and_a_stream_are_sent_whole_or_in_part(url):
    with urllib3.PoolManager(retries=False, timeout=60) as pool:
        for path in ("/file", f"/stream/{len(DATA)}"):
            assert pool.request("HEAD", url + path).headers["Content-Length"] == str(len(DATA))
            answer = pool.request("GET", url + path)
            assert (answer.data, "X-Sendfile" in answer.headers) == (DATA, False)
            assert len(answer.headers.getlist("Date")) == 1
        for asked, part in (("5-9", DATA[5:10]), ("-3", DATA[-3:]), ("2000000-", DATA[2000000:])):
            assert pool.request("GET", f"{url}/file", headers={"Range": f"bytes={asked}"}).data == part
        with pytest.raises(urllib3.exceptions.ProtocolError, match="IncompleteRead"):
            pool.request("GET", f"{url}/stream/{len(DATA) + 1}")


def test_pipelined_requests_are_answered_in_order_up_to_one_that_is_not_http(url, monkeypatch):
    monkeypatch.setattr(PipelineTurns, "GAP_S", 0.001)
    answers = rest_of(half_closed(url, b"".join(head(f"GET /echo?q={n}") for n in range(70)) + b"nonsense\r\n\r\n"))
    *good, bad = answers.split(b"HTTP/1.1 ", 71)[1:]
    assert [json.loads(each.partition(b"\r\n\r\n")[2])["query"] for each in good] == [str(n) for n in range(70)]
    assert bad.startswith(b"400")


def half_closed(url, data):
    connection = sent(url, data)
    connection.shutdown(socket.SHUT_WR)
    return connection


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"GET /echo HTTP/1.0\r\n\r\n", 200),
        (head("GET http://localhost/echo?q=1"), 200),
        (head("POST /echo", f"Content-Length: {'0' * 5000}9000") + bytes(9000), 200),
        (head("GET /header?q=a%0D%0ASet-Cookie:%20b"), 500),
        (head("CONNECT localhost:1"), 400),
        (head("POST /echo", "Content-Length: 1", "Transfer-Encoding: chunked"), 400),
        (head("POST /echo", "Content-Length: 1", "Content-Length: 2"), 400),
        (head("POST /echo", "Content-Length: -1"), 400),
        (head("POST /echo", "Transfer-Encoding: chunked") + b"zz\r\n", 400),
        (b"\x16\x03\x01\x02\x00", 400),
        (head("GET /echo", *(f"Header-{n}: {'x' * 40}" for n in range(200))), 431),
        (head("POST /echo", "Transfer-Encoding: chunked") + b"0\r\nTrailer: " + b"x" * 70_000, 431),
    ],
    ids=range(12),
)
def test_unusual_requests(url, data, status):
    with half_closed(url, data) as connection:
        assert answer_on(connection)[0] == status


def test_an_offer_to_upgrade_is_declined_and_its_body_read(url):
    with sent(
        url, head("POST /echo", "Connection: Upgrade", "Upgrade: h2c", "Content-Length: 2") + b"hi"
    ) as connection:
        assert json.loads(answer_on(connection)[1]) == echoed(b"hi")


def test_a_body_is_asked_for_unless_it_is_refused(url):
    with sent(url, head("POST /echo", "Expect: 100-continue", "Content-Length: 2")) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"hi")
        assert json.loads(answer_on(connection)[1]) == echoed(b"hi")
    with sent(url, head("POST /nowhere", "Expect: 100-continue", f"Content-Length: {len(DATA)}")) as connection:
        assert connection.recv(12) == b"HTTP/1.1 404"


def test_a_refusal_reaches_a_client_that_first_sends_its_whole_body(url):
    with sent(url, head("PUT /nowhere", f"Content-Length: {4 * len(DATA)}") + 4 * DATA) as connection:
        assert answer_on(connection)[0] == 404


def test_silent_and_dripping_clients_are_dropped_unseen_by_the_app_while_a_slow_one_finishes(url, app, clock):
    post = head("POST /echo", "Content-Length: 60000")
    silent, half, dripping, slow = (sent(url, each) for each in (b"", post[:20], post, post))
    for start in range(0, 60_000, 10_000):  # 1 kB a second
        clock.advance(10)
        slow.sendall(DATA[start : start + 10_000])
        with suppress(ConnectionError):
            dripping.sendall(b"x" * 100 * (start < 30_000))
    with slow:
        assert json.loads(answer_on(slow)[1]) == echoed(DATA[:60_000])
    assert [rest_of(each)[:12] for each in (silent, half, dripping)] == [b"", b"HTTP/1.1 408", b"HTTP/1.1 408"]
    assert app.calls == ["POST"]


def test_a_stalled_upload_and_an_unread_download_are_dropped_but_not_a_request_that_waits_for_the_app(url, app, clock):
    upload, waiting = sent(url, UPLOAD + DATA[:100_000]), sent(url, head("GET /wait"))
    download = sent(url, head("GET /file"), small=True)
    download.recv(1)
    eventually(lambda: len(app.calls) == 2)
    for _ in range(20):
        clock.advance(listener.MAX_ANSWER_LAG_S + 1)
    app.go_on.set()
    with upload, waiting:
        assert (answer_on(upload)[0], answer_on(waiting)[0]) == (408, 200)
    assert len(rest_of(download)) < len(DATA)


def test_a_slow_reader_gets_its_whole_download(url, clock):
    with sent(url, head("GET /file", "Range: bytes=0-399999"), small=True) as connection:
        response, data = http.client.HTTPResponse(connection), b""
        response.begin()
        while chunk := response.read(20_000):  # 1 kB a second
            data += chunk
            clock.advance(20)
    assert data == DATA[:400_000]


def test_at_the_limit_the_connection_that_has_stalled_longest_makes_room(app, clock):
    with serving_app(app, limit=8) as url, ExitStack() as stack:
        stalled = []
        for _ in range(8):
            stalled.append(stack.enter_context(sent(url, b"GET /echo")))
            clock.advance(1)
        assert get(f"{url}/echo").status == 200
        assert rest_of(stalled[0]).startswith(b"HTTP/1.1 408")
        for connection in stalled[1:]:
            connection.sendall(b" HTTP/1.1\r\n\r\n")
            assert answer_on(connection)[0] == 200


def test_with_no_stalled_connection_to_drop_a_new_one_is_told_to_come_back(app, clock):
    paths = ("/wait", "/v1/files/wait", "/v1/admin/wait", "/ready")  # of four kinds, as each may have a quarter
    for path in paths[1:]:
        app.add_url_rule(path, "wait")
    with serving_app(app, limit=4) as url, ExitStack() as stack:
        stack.callback(app.go_on.set)
        for path in paths:
            stack.enter_context(sent(url, head(f"GET {path}")))
        eventually(lambda: len(app.calls) == 4)
        assert b"retry-after: 5" in rest_of(connect(url))


def test_a_request_that_gets_no_thread_in_time_is_refused_and_never_run(app, clock, monkeypatch):
    monkeypatch.setitem(admission.THREADS, "dashboard", 1)
    with serving_app(app) as url, sent(url, head("GET /wait")):
        eventually(lambda: app.calls)
        monkeypatch.setattr(gateway, "QUEUE_S", 0.01)
        status = get(f"{url}/echo").status
        app.go_on.set()
    assert (status, app.calls) == (503, ["wait"])


def test_an_upload_takes_the_place_of_a_stalled_one_but_not_of_one_that_is_moving(url, app, clock, monkeypatch):
    monkeypatch.setattr(transfers, "AT_ONCE", 1)

    def upload():
        with sent(url, UPLOAD + DATA) as connection:
            return answer_on(connection)[0]

    with sent(url, head("PUT /echo", f"Content-Length: {len(DATA)}", "Expect: 100-continue")) as first:
        assert first.recv(100).startswith(b"HTTP/1.1 100")
        assert upload() == 503
        clock.advance(transfers.YIELD_LAG_S + 1)
        assert (upload(), answer_on(first)[0]) == (200, 408)


def test_stopping_answers_every_request_that_the_kernel_has_taken(app, clock):
    async def start_and_stop():
        await start_listener(sock, app, {}, 1024).stop()

    sock = listen(LOOPBACK, 0)
    with ExitStack() as stack:
        queued = [stack.enter_context(sent(url_of(*sock.getsockname()), head("GET /echo"))) for _ in range(100)]
        asyncio.run(start_and_stop())
        assert {answer_on(each)[0] for each in queued} == {200}


def test_stopping_waits_only_a_little_for_stalled_connections(app, clock):
    with ExitStack() as stack, serving_app(app) as url:
        stalled = [
            stack.enter_context(sent(url, each, small=True)) for each in (b"", b"GET", UPLOAD, head("GET /file"))
        ]
        stalled[-1].recv(1)
        eventually(lambda: app.calls)
        clock.advance(listener.STOPPING_LAG_S + 1)
        clock.advance(listener.STOPPING_LAG_S + 1)
        assert get(f"{url}/echo").status == 200
