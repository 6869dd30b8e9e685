"""Publishing and reading releases."""

from flask import Response, request

from shrinkship_bridge.protocol.basics import Name, Sha256
from shrinkship_registry import publishing, releases
from shrinkship_registry.admin.access import TokenInfo
from shrinkship_registry.admin.common import Number
from shrinkship_registry.admin.releases import (
    AppInfo,
    Draft,
    Pin,
    PinQuery,
    Plan,
    Publication,
    ReleaseInfo,
    Signatures,
    TeacherInfo,
)
from shrinkship_registry.publishing import contracts
from shrinkship_server.api.routing import Api
from shrinkship_server.bodies import streamed_blob

MAX_UPLOAD_BYTES = 16 * 2**30
_RELEASE = "/models/<model>/releases/<number>"


def add_routes(api: Api) -> None:
    registry = api.registry

    @api.route("GET", "/app", "analyst")
    def app_info() -> AppInfo:
        """The app key, and each model with its live contract, or else its newest."""
        return AppInfo(registry.app_key, contracts.default_contracts(registry))

    @api.route("GET", "/models/<model>/pin", "analyst")
    def pin(model: Name, query: PinQuery) -> Pin:
        """The contract for a new app to pin: that of a release, or else the live one."""
        return contracts.pin(registry, model, query.release)

    @api.route("PUT", "/blobs/<sha256>", "publisher", upload=True)
    def upload(sha256: Sha256) -> None:
        """Store a file under its hash. No device can fetch it."""
        request.max_content_length = MAX_UPLOAD_BYTES
        registry.private.put(request.stream, sha256)

    @api.route("GET", "/blobs/<sha256>", "publisher")
    def download(sha256: Sha256) -> Response:
        """A file of a family: a variant, an asset, training state or a teacher. Or a release's manifest."""
        uploaded = registry.private.size(sha256) is not None
        return streamed_blob(registry.private if uploaded else registry.public, sha256)

    @api.route("GET", "/teachers", "analyst")
    def teachers() -> list[TeacherInfo]:
        """Every teacher, with the releases made from it."""
        return releases.read_teachers(registry)

    @api.route("POST", "/models/<model>/drafts", "publisher")
    def plan(model: Name, body: Draft) -> Plan:
        """Check a family, and learn its release number, its contract's meaning and which files to upload."""
        publishing.sweep(registry)
        return publishing.plan(registry, model, body)

    @api.route("POST", "/models/<model>/releases", "publisher", status=201)
    def publish(model: Name, body: Publication, actor: TokenInfo) -> ReleaseInfo:
        """Build a signed family's patches, and make it the model's next release. A retry gets the same release."""
        return publishing.publish(registry, model, body, actor.name)

    @api.route("GET", "/models/<model>/releases", "analyst")
    def list_releases(model: Name) -> list[ReleaseInfo]:
        """A model's releases, oldest first."""
        releases.require_model(registry, model)
        return releases.read_releases(registry, model)

    @api.route("GET", _RELEASE, "analyst")
    def release(model: Name, number: Number) -> ReleaseInfo:
        """One release."""
        return releases.read_release(registry, model, number)

    @api.route("PUT", f"{_RELEASE}/signatures", "publisher")
    def sign_again(model: Name, number: Number, body: Signatures, actor: TokenInfo) -> ReleaseInfo:
        """Replace the signatures around a release's manifest."""
        signed = publishing.replace_signatures(registry, model, number, body.manifest, actor.name)
        api.catalogue.refresh()
        return signed

    @api.route("PUT", f"{_RELEASE}/bundled", "publisher")
    def mark_bundled(model: Name, number: Number, actor: TokenInfo) -> ReleaseInfo:
        """Say that a release ships inside an app, so that later ones get a patch from it."""
        return publishing.mark_bundled(registry, model, number, actor.name)
