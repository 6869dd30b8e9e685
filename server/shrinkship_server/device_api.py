"""The routes that devices use. None needs a secret, and none is given the private blobs."""

import functools
import gzip
from types import NoneType
from typing import Annotated

from flask import Blueprint, Response, request
from msgspec import Meta
from werkzeug.http import parse_accept_header

from shrinkship_bridge.offer import Offer
from shrinkship_bridge.profile import MAX_SEGMENT
from shrinkship_bridge.report import Reports
from shrinkship_bridge.wire import Name, Sha256
from shrinkship_registry.blobs import Blobs
from shrinkship_server.api.routing import Route
from shrinkship_server.bodies import blob_response, read_json
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.intake import Intake
from shrinkship_server.offer_cache import OfferCache
from shrinkship_server.prepared import Prepared

MAX_REPORTS_BYTES = 64 * 1024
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


def device_api(public: Blobs, catalogue: Catalogue, intake: Intake) -> Blueprint:
    api = Blueprint("device", __name__, url_prefix="/v1")
    offers = OfferCache()

    @api.get("/offers/<string(maxlength=64):model>/<string(maxlength=64):contract>/<segment>")
    def offer(model: str, contract: str, segment: str) -> Response:
        body = offers.zipped(catalogue.current().editions.get((model, contract)), segment)
        return _offer_response(body, request.environ.get("HTTP_ACCEPT_ENCODING"))

    @api.get("/files/<sha256>")
    def file(sha256: str) -> Response:
        return blob_response(public, sha256)

    @api.post("/reports")
    def reports() -> Response:
        intake.accept(read_json(Reports, MAX_REPORTS_BYTES))
        return _STORED

    return api


@functools.lru_cache(512)  # many profiles get the same offer
def _offer_response(zipped: bytes, accepted: str | None) -> Response:
    if parse_accept_header(accepted)["gzip"] > 0:
        return Prepared(zipped, 200, _ZIPPED_HEADERS)
    return Prepared(gzip.decompress(zipped), 200, _OFFER_HEADERS)
