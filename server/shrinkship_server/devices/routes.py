"""The routes that devices use. None needs a secret, and none is given the private blobs."""

import functools
import gzip
import re
from collections.abc import Iterable
from types import NoneType
from typing import Annotated
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from flask import Blueprint, Flask, Response
from msgspec import Meta
from werkzeug.exceptions import MethodNotAllowed
from werkzeug.http import parse_accept_header

from shrinkship_bridge.offer import Offer
from shrinkship_bridge.profile import MAX_SEGMENT
from shrinkship_bridge.report import Reports
from shrinkship_bridge.wire import Name, Sha256
from shrinkship_registry.storage.blobs import Blobs
from shrinkship_server.api.routing import Route
from shrinkship_server.bodies import blob_response, read_json
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.devices.intake import Intake
from shrinkship_server.devices.offer_cache import OfferCache
from shrinkship_server.devices.prepared import Prepared

MAX_REPORTS_BYTES = 64 * 1024
_CHECK_IN = re.compile("/v1/offers/([^/]{1,64})/([^/]{1,64})/([^/]+)")
_Segment = Annotated[str, Meta(min_length=1, max_length=MAX_SEGMENT)]
_OFFER_HEADERS = [("Cache-Control", "public, max-age=60"), ("Vary", "Accept-Encoding")]
_ZIPPED_HEADERS = [*_OFFER_HEADERS, ("Content-Encoding", "gzip")]
_STORED = Prepared(b"", 204, [])

# These routes are hot, so they are described here and not declared through `Api`.
DEVICE_ROUTES = [
    Route(
        "GET",
        "/v1/offers/<model>/<contract>/<profile>",
        None,
        "check_in",
        "What a device with this profile should run.",
        {"model": Name, "contract": Sha256, "profile": _Segment, "return": Offer},
    ),
    Route("GET", "/v1/files/<sha256>", None, "file", "A manifest or a patch.", {"sha256": Sha256, "return": Response}),
    Route("POST", "/v1/reports", None, "report", "Add reports to the sums.", {"body": Reports, "return": NoneType}),
]


def files_api(public: Blobs) -> Blueprint:
    api = Blueprint("files", __name__)

    @api.get("/v1/files/<sha256>")
    def file(sha256: str) -> Response:
        return blob_response(public, sha256)

    return api


class HotRoutes:
    """Check-ins and reports, as middleware: Flask's routing and contexts cost more than the rest of either."""

    def __init__(self, app: Flask, catalogue: Catalogue, intake: Intake) -> None:
        self._app, self._others = app, app.wsgi_app
        self._catalogue, self._intake, self._offers = catalogue, intake, OfferCache()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        answer: WSGIApplication
        try:
            if check_in := _CHECK_IN.fullmatch(environ["PATH_INFO"]):
                answer = self._offer(environ, *check_in.groups())
            elif environ["PATH_INFO"] == "/v1/reports":
                answer = self._reports(environ)
            else:
                answer = self._others
        except Exception as error:
            answer = self._refusal(environ, error)
        return answer(environ, start_response)

    def _offer(self, environ: WSGIEnvironment, model: str, contract: str, segment: str) -> Response:
        _allow(environ, "GET", "HEAD")
        body = self._offers.zipped(self._catalogue.current().editions.get((model, contract)), segment)
        return _offer_response(body, environ.get("HTTP_ACCEPT_ENCODING"))

    def _reports(self, environ: WSGIEnvironment) -> Response:
        _allow(environ, "POST")
        self._intake.accept(read_json(environ, Reports, MAX_REPORTS_BYTES))
        return _STORED

    def _refusal(self, environ: WSGIEnvironment, error: Exception) -> WSGIApplication:
        """What the app's error handlers would answer, had one of its views failed so."""
        with self._app.request_context(environ):
            try:
                return self._app.make_response(self._app.handle_user_exception(error))
            except Exception as unhandled:
                return self._app.handle_exception(unhandled)


def _allow(environ: WSGIEnvironment, *methods: str) -> None:
    if environ["REQUEST_METHOD"] not in methods:
        raise MethodNotAllowed(methods)


@functools.lru_cache(512)  # many profiles get the same offer
def _offer_response(zipped: bytes, accepted: str | None) -> Response:
    if parse_accept_header(accepted)["gzip"] > 0:
        return Prepared(zipped, 200, _ZIPPED_HEADERS)
    return Prepared(gzip.decompress(zipped), 200, _OFFER_HEADERS)
