"""The Flask app."""

from collections.abc import Callable
from typing import Any

from flask import Flask, Response, request
from werkzeug.exceptions import HTTPException

from shrinkship_bridge.errors import ShrinkshipError
from shrinkship_registry.admin.common import Problem
from shrinkship_registry.errors import status_of
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage.database import DatabaseFailure
from shrinkship_server.api import admin_api
from shrinkship_server.bodies import json_response
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.dashboard import add_dashboard
from shrinkship_server.devices.manifests import PACKED_ROUTE, manifests_api
from shrinkship_server.devices.routes import DEVICE_ROUTES, Devices, device_api
from shrinkship_server.http_server.admission import kind_of
from shrinkship_server.http_server.answers import RETRY_AFTER
from shrinkship_server.monitoring.logs import log_request
from shrinkship_server.openapi import document
from shrinkship_server.probes import probes

MAX_BODY_BYTES = 64 * 2**10  # unless a route sets its own
DEVICES = "shrinkship.devices"  # its key in `Flask.extensions`


class _App(Flask):
    def log_exception(self, *context: Any) -> None:
        """Log the route's pattern. Flask would log the path, which may hold a device's profile."""
        self.logger.error("%s failed", request.url_rule or kind_of(request.method, request.path), exc_info=context[-1])


def create_app(registry: Registry, catalogue: Catalogue, draining: Callable[[], bool] = lambda: False) -> Flask:
    app = _App(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.extensions[DEVICES] = devices = Devices(registry, catalogue)
    app.register_blueprint(probes(catalogue, draining))
    app.register_blueprint(device_api(devices, registry.public))
    app.register_blueprint(manifests_api(registry.public))
    api = admin_api(registry, catalogue)
    app.register_blueprint(api.blueprint)
    add_dashboard(app, registry, catalogue)
    for for_people in ("admin", "dashboard"):
        app.after_request_funcs[for_people].append(log_request)

    @app.get("/v1/openapi.json")
    def openapi() -> Response:
        return json_response(document([*DEVICE_ROUTES, PACKED_ROUTE, *api.routes]))

    @app.after_request
    def say_when_to_retry(response: Response) -> Response:
        if response.status_code == 503:
            response.headers.set(*RETRY_AFTER)
        return response

    @app.errorhandler(ShrinkshipError)
    def refuse(error: ShrinkshipError) -> Response:
        response = json_response(Problem(str(error)), status_of(error))
        if response.status_code == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    @app.errorhandler(OSError)
    @app.errorhandler(DatabaseFailure)
    def storage_failed(error: OSError | DatabaseFailure) -> Response:
        app.logger.error("the storage failed: %s", error)
        # Devices get this answer too, so it has no path and no SQL.
        cause = error.strerror if isinstance(error, OSError) else "a database error"
        return json_response(Problem(f"the server's storage failed ({cause}); its log has more"), 503)

    @app.errorhandler(HTTPException)
    def refuse_request(error: HTTPException) -> Response:
        response = json_response(Problem(error.description or error.name), error.code or 500)
        response.headers.extend(header for header in error.get_headers() if header[0] != "Content-Type")
        return response

    return app
