"""The routes that publishers, operators and analysts use, all behind the token."""

import hmac
from typing import get_args

import msgspec
from flask import Blueprint, Response, request

from shrinkship_bridge.errors import InputError
from shrinkship_registry import admin, publishing, releases, rollouts, sums
from shrinkship_registry.errors import AccessError
from shrinkship_registry.registry import Registry
from shrinkship_server.bodies import blob_response, json_response, read_json
from shrinkship_server.catalogue import Catalogue

MAX_JSON_BYTES = 4 * 2**20
MAX_UPLOAD_BYTES = 16 * 2**30
_RELEASE = f"/models/<model>/releases/<int(max={admin.MAX_RELEASE}):number>"


def admin_api(registry: Registry, catalogue: Catalogue, token: str) -> Blueprint:
    api = Blueprint("admin", __name__, url_prefix="/v1/admin")

    def changed(body: object) -> Response:
        catalogue.refresh()
        return json_response(body)

    @api.before_request
    def check_token() -> None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(), token.encode()):
            raise AccessError("the token is wrong or missing; the server keeps it in admin.token in its home folder")

    @api.after_request
    def forbid_caching(response: Response) -> Response:
        response.headers["Cache-Control"] = "no-store"
        return response

    @api.get("/app")
    def app_info() -> Response:
        return json_response(admin.AppInfo(registry.app_key, releases.newest_contracts(registry)))

    @api.put("/blobs/<sha256>")
    def upload(sha256: str) -> Response:
        request.max_content_length = MAX_UPLOAD_BYTES
        registry.private.put(request.stream, sha256)
        return Response(status=204)

    @api.get("/blobs/<sha256>")
    def download(sha256: str) -> Response:
        return blob_response(registry.private, sha256)

    @api.get("/teachers")
    def teachers() -> Response:
        return json_response(releases.read_teachers(registry))

    @api.post("/models/<model>/drafts")
    def plan(model: str) -> Response:
        return json_response(publishing.plan(registry, model, read_json(admin.Draft, MAX_JSON_BYTES)))

    @api.post("/models/<model>/releases")
    def publish(model: str) -> Response:
        return json_response(publishing.publish(registry, model, read_json(admin.Publication, MAX_JSON_BYTES)), 201)

    @api.get("/models/<model>/releases")
    def list_releases(model: str) -> Response:
        releases.require_model(registry, model)
        return json_response(releases.read_releases(registry, model))

    @api.get(_RELEASE)
    def release(model: str, number: int) -> Response:
        return json_response(releases.read_release(registry, model, number))

    @api.put(f"{_RELEASE}/signatures")
    def sign_again(model: str, number: int) -> Response:
        signed = read_json(admin.Signatures, MAX_JSON_BYTES).manifest
        return changed(publishing.replace_signatures(registry, model, number, signed))

    @api.put(f"{_RELEASE}/bundled")
    def mark_bundled(model: str, number: int) -> Response:
        return json_response(publishing.mark_bundled(registry, model, number))

    @api.get("/models/<model>/rollouts")
    def list_rollouts(model: str) -> Response:
        releases.require_model(registry, model)
        return json_response(rollouts.read_rollouts(registry, model))

    @api.post("/models/<model>/rollouts")
    def roll_out(model: str) -> Response:
        return changed(rollouts.roll_out(registry, model, read_json(admin.RolloutRequest, MAX_JSON_BYTES)))

    @api.post("/models/<model>/rollbacks")
    def roll_back(model: str) -> Response:
        return changed(rollouts.roll_back(registry, model, read_json(admin.RollbackRequest, MAX_JSON_BYTES)))

    @api.get("/models/<model>/latency")
    def latency(model: str) -> Response:
        try:
            by = msgspec.convert(list(dict.fromkeys(request.args.getlist("by"))), list[admin.Dimension])
        except msgspec.ValidationError as error:
            raise InputError(f"latency can be grouped by {', '.join(get_args(admin.Dimension))}: {error}") from error
        return json_response(sums.latency(registry, model, by))

    return api
