"""Request and response bodies."""

from collections.abc import Iterator
from itertools import accumulate
from typing import TypeVar, get_origin
from wsgiref.types import WSGIEnvironment

import msgspec
from flask import Response, request, send_file
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.wsgi import get_content_length

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import cause_of, decode
from shrinkship_registry.storage.blobs import FOR_EVER, Blobs, FolderBlobs, missing

T = TypeVar("T")

# A presigned URL dies with the temporary keys that signed it, and boto3 renews those ten minutes ahead at the latest.
REDIRECT_LIFE_S = 300
_BYTES = "application/octet-stream"

MAX_DEPTH = 32
_STEPS = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
_OTHERS = bytes(each for each in range(256) if each not in _STEPS)


def read_json(environ: WSGIEnvironment, kind: type[T], max_bytes: int) -> T:
    size = get_content_length(environ)
    # One read, as each is a hand-over between threads.
    if (size or 0) > max_bytes or len(data := environ["wsgi.input"].read(size or max_bytes + 1)) > max_bytes:
        raise RequestEntityTooLarge
    return parse_json(data, kind)


def parse_json(data: bytes, kind: type[T]) -> T:
    check_nesting(data)
    return decode(data, kind, "the request")


def check_nesting(data: bytes) -> None:
    """Refuse deep JSON. The decoder recurses even into fields that it ignores, and its own limit varies by Python."""
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return
    outside_strings = b"".join(data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    if MAX_DEPTH + 1 in accumulate(map(_STEPS.__getitem__, outside_strings.translate(None, _OTHERS))):
        raise InputError(f"the request nests more than {MAX_DEPTH} levels deep")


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
        raise InputError(f"{what} is not valid: {cause_of(error)}") from error


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, mimetype="application/json")


def blob_response(public: Blobs, sha256: str) -> Response:
    """A file for a device, with its own Cache-Control: a redirect to the bucket, or else the bytes."""
    if url := public.presigned_url(sha256):
        # Signed here and not in the offer, so that no cache of offers can hold a URL that has expired.
        return Response(status=307, headers={"Location": url, "Cache-Control": f"public, max-age={REDIRECT_LIFE_S}"})
    response = streamed_blob(public, sha256)
    response.headers["Cache-Control"] = FOR_EVER
    return response


def streamed_blob(blobs: Blobs, sha256: str) -> Response:
    """The bytes. From a folder, this also answers Range, If-Range and If-None-Match."""
    if isinstance(blobs, FolderBlobs):
        try:
            return send_file(blobs.path(sha256), _BYTES, etag=sha256)
        except OverflowError as error:  # Werkzeug lets this through from its date parser
            raise InputError("a header holds a date that is out of range") from error
    if (size := blobs.size(sha256)) is None:
        raise missing(sha256)
    return Response(_chunks(blobs, sha256), mimetype=_BYTES, headers={"Content-Length": str(size)})


def _chunks(blobs: Blobs, sha256: str) -> Iterator[bytes]:
    with blobs.open(sha256) as stream:
        while chunk := stream.read(1 << 18):
            yield chunk
