"""The Flask app."""

from flask import Flask, Response
from werkzeug.exceptions import HTTPException

from shrinkship_bridge.errors import ShrinkshipError
from shrinkship_registry.admin.common import Problem
from shrinkship_registry.database import DatabaseFailure
from shrinkship_registry.errors import STATUSES
from shrinkship_registry.registry import Registry
from shrinkship_server.api import admin_api
from shrinkship_server.bodies import json_response
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.dashboard import add_dashboard
from shrinkship_server.device_api import DEVICE_ROUTES, device_api
from shrinkship_server.intake import Intake
from shrinkship_server.openapi import document


def create_app(registry: Registry, catalogue: Catalogue) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.register_blueprint(device_api(registry.public, catalogue, Intake(registry, catalogue)))
    api = admin_api(registry, catalogue)
    app.register_blueprint(api.blueprint)
    add_dashboard(app, registry, catalogue)

    @app.get("/v1/openapi.json")
    def openapi() -> Response:
        return json_response(document([*DEVICE_ROUTES, *api.routes]))

    @app.get("/health")
    def health() -> Response:
        return json_response({"status": "ok"})

    @app.errorhandler(ShrinkshipError)
    def refuse(error: ShrinkshipError) -> Response:
        response = json_response(Problem(str(error)), STATUSES.get(type(error), 400))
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
