"""Request and response bodies."""

from typing import TypeVar

import msgspec
from flask import Response, request, send_file
from werkzeug.exceptions import RequestEntityTooLarge

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.wire import decode
from shrinkship_registry.blobs import Blobs

T = TypeVar("T")


def read_json(kind: type[T], max_bytes: int) -> T:
    request.max_content_length = max_bytes + 1  # a chunked body is cut off here without an error
    data = request.get_data()
    if len(data) > max_bytes:
        raise RequestEntityTooLarge
    return decode(data, kind, "the request")


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, mimetype="application/json")


def blob_response(blobs: Blobs, sha256: str) -> Response:
    """Streams the file, and answers Range, If-Range and If-None-Match."""
    try:
        return send_file(blobs.path(sha256), "application/octet-stream", etag=sha256)
    except OverflowError as error:  # Werkzeug lets this through from its date parser
        raise InputError("a header holds a date that is out of range") from error
