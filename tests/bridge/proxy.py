"""A loopback proxy between a device and the real server, which records requests and can spoil replies."""

import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import urllib3


@dataclass
class Exchange:
    """`cut_at` ends the body early. With `stall`, the connection then stays open and silent.

    With `drip`, the headers never end: a byte of them comes every 50 ms.
    """

    path: str
    request_headers: dict
    request_body: bytes
    status: int
    body: bytes
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None
    stall: bool = False
    drip: bool = False

    @property
    def is_offer(self):
        return "/offers/" in self.path

    @property
    def is_patch(self):
        return "/files/" in self.path and not self.is_manifest

    @property
    def is_packed(self):
        return "/packed/" in self.path

    @property
    def is_manifest(self):
        return self.is_packed or ("/files/" in self.path and b'"payloadType"' in self.body)


class Proxy:
    def __init__(self, url):
        self.url = url
        self.exchanges = []
        self.spoil = None

    def edit_offers(self, edit):
        def spoil(exchange):
            if exchange.is_offer:
                offer = msgspec.json.decode(exchange.body)
                edit(offer)
                exchange.body = msgspec.json.encode(offer)

        self.spoil = spoil

    def reports(self, kind):
        posts = [msgspec.json.decode(each.request_body) for each in self.exchanges if each.request_body]
        assert all(each.status == 204 for each in self.exchanges if each.request_body)
        return [report for post in posts for report in post["reports"] if report["kind"] == kind]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@contextmanager
def proxying(upstream, tls=None):
    done = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name: value for name, value in self.headers.items() if name in ("Range", "Content-Type")}
            reply = urllib3.request(self.command, upstream + self.path, body=sent or None, headers=headers)
            exchange = Exchange(self.path, dict(self.headers), sent, reply.status, reply.data)
            if proxy.spoil:
                proxy.spoil(exchange)
            proxy.exchanges.append(exchange)
            with suppress(ConnectionError):
                self.send_response(exchange.status)
                while exchange.drip and not done.wait(0.05):
                    self.flush_headers()
                    self.wfile.write(b"x")
                for name, value in ({"Content-Length": len(exchange.body)} | exchange.headers).items():
                    if value is not None:
                        self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(exchange.body[: exchange.cut_at])
            if exchange.stall:
                done.wait()

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        proxy = Proxy(f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield proxy
        finally:
            done.set()
            server.shutdown()
