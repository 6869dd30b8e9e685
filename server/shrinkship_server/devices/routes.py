"""The routes that devices use. None needs a secret, and none is given the private blobs."""

import gzip
from types import NoneType
from typing import Annotated

from flask import Blueprint, Response, request
from msgspec import Meta
from werkzeug.http import parse_accept_header

from shrinkship_bridge.protocol.basics import Name, Sha256
from shrinkship_bridge.protocol.offer import Offer
from shrinkship_bridge.protocol.profile import MAX_SEGMENT
from shrinkship_bridge.protocol.report import Reports
from shrinkship_registry.admin.common import Problem
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage.blobs import Blobs
from shrinkship_server.bodies import blob_response, json_response, read_json
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.catalogue.offer_cache import OfferCache
from shrinkship_server.devices.commits import Outcome
from shrinkship_server.devices.reports import Intake
from shrinkship_server.http_server.answers import JSON, Headers
from shrinkship_server.openapi import Route

MAX_REPORTS_BYTES = 64 * 1024
# A device sends its reports again after 503, so that must mean that they will never be added.
FAILURES = {
    Outcome.NOT_STORED: (503, "the server could not store the reports; its log has more"),
    Outcome.UNKNOWN: (500, "the server cannot tell whether the reports were stored, so do not send them again"),
}
_Segment = Annotated[str, Meta(min_length=1, max_length=MAX_SEGMENT)]
_OFFER_HEADERS = [JSON, ("Cache-Control", "public, max-age=60"), ("Vary", "Accept-Encoding")]

# These routes need no token, so they are described here and not declared through `Api`.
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


class Devices:
    """The offer cache and the report intake, which the Flask routes share with their fast paths."""

    def __init__(self, registry: Registry, catalogue: Catalogue) -> None:
        self._catalogue, self._offers = catalogue, OfferCache()
        self.intake = Intake(registry, catalogue)

    def zipped_offer(self, model: str, contract: str, segment: str) -> bytes:
        return self._offers.zipped(self._catalogue.current().contracts.get((model, contract)), segment)


def offer_as_sent(zipped: bytes, accepted: str | None) -> tuple[Headers, bytes]:
    if parse_accept_header(accepted)["gzip"] > 0:
        return [*_OFFER_HEADERS, ("Content-Encoding", "gzip")], zipped
    return _OFFER_HEADERS, gzip.decompress(zipped)


def device_api(devices: Devices, public: Blobs) -> Blueprint:
    api = Blueprint("devices", __name__)

    @api.get(
        "/v1/offers/<string(maxlength=64):model>/<string(maxlength=64):contract>/<profile>",
        provide_automatic_options=False,
    )
    def check_in(model: str, contract: str, profile: str) -> Response:
        zipped = devices.zipped_offer(model, contract, profile)
        headers, body = offer_as_sent(zipped, request.headers.get("Accept-Encoding"))
        return Response(body, headers=headers)

    @api.get("/v1/files/<sha256>")
    def file(sha256: str) -> Response:
        return blob_response(public, sha256)

    @api.post("/v1/reports", provide_automatic_options=False)
    def report() -> Response:
        group = devices.intake.accept(read_json(request.environ, Reports, MAX_REPORTS_BYTES))
        if group and (failure := FAILURES.get(group.wait())):
            return json_response(Problem(failure[1]), failure[0])
        return Response(status=204)

    return api
