"""Request and response bodies."""

from typing import TypeVar, get_origin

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


def read_query(kind: type[T]) -> T:
    """The URL's query as a struct. A field that is a tuple may be repeated, and an empty value counts as none."""
    repeated = {field.name for field in msgspec.structs.fields(kind) if get_origin(field.type) is tuple}  # type: ignore[arg-type]
    given = {name: [value for value in values if value] for name, values in request.args.lists() if any(values)}
    fields = {name: values if name in repeated or len(values) > 1 else values[0] for name, values in given.items()}
    return convert_text(fields, kind, "the query")


def convert_text(text: object, kind: type[T], what: str) -> T:
    try:
        return msgspec.convert(text, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{what} is not valid: {error}") from error


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, mimetype="application/json")


def blob_response(blobs: Blobs, sha256: str) -> Response:
    """Streams the file, and answers Range, If-Range and If-None-Match."""
    try:
        return send_file(blobs.path(sha256), "application/octet-stream", etag=sha256)
    except OverflowError as error:  # Werkzeug lets this through from its date parser
        raise InputError("a header holds a date that is out of range") from error
