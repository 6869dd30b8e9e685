"""Field figures."""

from shrinkship_bridge.wire import Name
from shrinkship_registry import sums
from shrinkship_registry.admin.analytics import LatencyQuery, LatencyRow
from shrinkship_server.api.routing import Api


def add_routes(api: Api) -> None:
    @api.route("GET", "/models/<model>/latency", "analyst")
    def latency(model: Name, query: LatencyQuery) -> list[LatencyRow]:
        """Percentiles over closed days."""
        return sums.latency(api.registry, model, list(dict.fromkeys(query.by)))
