"""Requests, parsed from a connection's bytes. No I/O."""

from collections import deque
from urllib.parse import unquote

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from werkzeug.exceptions import BadRequest, HTTPException, RequestHeaderFieldsTooLarge

MAX_HEAD_BYTES, MAX_HEADERS = 64 * 2**10, 100


class Request:
    """Header names are in lower case. `body` holds what has arrived and is unread, and `complete` says that is all."""

    __slots__ = ("body", "complete", "headers", "keep_alive", "method", "path", "query", "target", "version")

    def __init__(self) -> None:
        self.method = self.path = self.query = self.version = ""
        self.target = self.body = b""
        self.headers: dict[bytes, bytes] = {}
        self.complete = self.keep_alive = False

    @property
    def length(self) -> int:
        """The declared size of the body, which the parser has checked. A chunked one has none."""
        return int(self.headers.get(b"content-length", 0))


class Parser:
    """A request joins `ready` at the end of its head, and its body grows with later calls of `feed`.

    After bytes that are not HTTP, `refusal` is the answer, once the complete requests before them have had theirs.
    """

    def __init__(self) -> None:
        self.ready = deque[Request]()
        self.refusal: HTTPException | None = None
        self._overhead = 0  # bytes since the last that were body or ended a request, to within one read
        self._request, self._pieces = Request(), list[bytes]()
        self._llhttp = HttpRequestParser(self)

    @property
    def ahead(self) -> bool:
        """Whether any of the next request has arrived."""
        return bool(self.ready or self._request.target)

    def feed(self, data: bytes) -> None:
        self._overhead += len(data)
        while data:
            try:
                self._llhttp.feed_data(data)
                break
            except HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except HttpParserError as error:
                self.refusal = BadRequest(f"the request is not valid HTTP/1.1: {error}")
            if self.refusal:
                return
        if self._pieces:
            self._join_body()
        if self._overhead > MAX_HEAD_BYTES or len(self._request.headers) > MAX_HEADERS:
            self.refusal = RequestHeaderFieldsTooLarge(
                f"the request's line and headers are over {MAX_HEAD_BYTES // 2**10} KiB, or {MAX_HEADERS} headers"
            )

    def close(self) -> None:
        """Break the reference cycle with llhttp, which would keep a request until the next garbage collection."""
        del self._llhttp

    def on_url(self, part: bytes) -> None:
        self._request.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        request, name, value = self._request, name.lower(), value.rstrip(b" \t")
        if request.method:  # a trailer
            return
        if name == b"content-length":  # llhttp allows any number of leading zeros, and `int` does not
            value = value.lstrip(b"0") or b"0"
        if name in request.headers:
            value = request.headers[name] + (b"; " if name == b"cookie" else b", ") + value
        request.headers[name] = value

    def on_headers_complete(self) -> None:
        request, llhttp = self._request, self._llhttp
        request.method, request.version = llhttp.get_method().decode(), llhttp.get_http_version()
        request.keep_alive = llhttp.should_keep_alive()
        path, _, request.query = request.target.decode("latin-1").partition("?")
        if not path.startswith("/"):  # a whole URL, as to a proxy
            path = "/" + "".join(path.split("/", 3)[3:])
        request.path = unquote(path, "latin-1")
        self.ready.append(request)

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._overhead = 0

    def on_message_complete(self) -> None:
        if self._pieces:
            self._join_body()
        self._request.complete = True
        self._request, self._overhead = Request(), 0

    def _join_body(self) -> None:
        self._request.body += b"".join(self._pieces)
        self._pieces.clear()

    def _decline_upgrade(self) -> bytes:
        """The request's head without `Upgrade`, to parse again. Java sends it, and httptools then skips the body."""
        request = self.ready.pop()
        if request.method == "CONNECT":
            self.refusal = BadRequest("the server is not a proxy")
        self._llhttp = HttpRequestParser(self)
        headers = b"".join(b"%s: %s\r\n" % each for each in request.headers.items() if each[0] != b"upgrade")
        return b"%s %s HTTP/%s\r\n%s\r\n" % (request.method.encode(), request.target, request.version.encode(), headers)
