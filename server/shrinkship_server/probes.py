"""What a load balancer and a monitor ask. None of it touches the database."""

from collections.abc import Callable

from flask import Blueprint, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from shrinkship_registry.errors import BusyError
from shrinkship_server.bodies import json_response
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.monitoring.metrics import exposition


def probes(catalogue: Catalogue, draining: Callable[[], bool]) -> Blueprint:
    blueprint = Blueprint("probes", __name__)

    @blueprint.get("/health")
    def health() -> Response:
        return json_response({"status": "ok"})

    @blueprint.get("/ready")
    def ready() -> Response:
        """Ready even if the database is down: that would take every replica out of service, and end check-ins too."""
        catalogue.current()
        if draining():
            raise BusyError("the server is stopping")
        return json_response({"status": "ready"})

    @blueprint.get("/metrics")
    def metrics() -> Response:
        return Response(exposition(), content_type=CONTENT_TYPE_PLAIN_0_0_4)

    return blueprint
