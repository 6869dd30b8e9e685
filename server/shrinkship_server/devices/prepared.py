"""A response that is built once and sent many times."""

from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from flask import Response


class Prepared(Response):
    """Building and checking a response's headers costs more than the rest of a check-in. No hook may change one."""

    def __init__(self, body: bytes, status: int, headers: list[tuple[str, str]]) -> None:
        super().__init__(body, status, headers, content_type="application/json")
        self._head = self.get_wsgi_headers({}).to_wsgi_list()
        self._body = body

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        start_response(self.status, self._head.copy())
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [self._body]  # Granian sends a list in one step
