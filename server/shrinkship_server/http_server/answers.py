"""Answers, as a connection sends them."""

from collections.abc import AsyncGenerator, Iterable
from http import HTTPStatus
from typing import IO, NamedTuple

import msgspec

from shrinkship_registry.admin.common import Problem

RETRY_AFTER = ("Retry-After", "5")
JSON = ("Content-Type", "application/json")

Headers = Iterable[tuple[str, str]]


class FilePart(NamedTuple):
    file: IO[bytes]
    start: int
    end: int


class Answer:
    """An HTTP response. With a `bytes` body it can be sent many times. With any other, `headers` give the length."""

    __slots__ = ("body", "head", "status")

    def __init__(self, status: int, headers: Headers, body: bytes | FilePart | AsyncGenerator[bytes] = b"") -> None:
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"]
        lines += [f"{name.lower()}: {value}\r\n" for name, value in headers]
        sized = status in (204, 304) or any(line.startswith("content-length:") for line in lines)
        if isinstance(body, bytes) and not sized:
            lines.append(f"content-length: {len(body)}\r\n")
        self.status, self.head, self.body = status, "".join(lines).encode("latin-1"), body


def refusal(status: int, cause: str) -> Answer:
    """An error response, with the same JSON body as the Flask app's."""
    return Answer(status, [JSON, RETRY_AFTER] if status == 503 else [JSON], msgspec.json.encode(Problem(cause)))
