"""Who gets which variant."""

from shrinkship_bridge.protocol.basics import Name
from shrinkship_registry.admin.selection import CoverageRequest, ExplainRequest, Explanation, Placements
from shrinkship_registry.releases import require_model
from shrinkship_server.api.routing import Api
from shrinkship_server.selection.coverage import place
from shrinkship_server.selection.explain import Live, explain


def add_routes(api: Api) -> None:
    def live(model: str) -> Live:
        require_model(api.registry, model)
        return api.catalogue.fresh().live

    @api.route("POST", "/models/<model>/explain", "analyst")
    def explain_offer(model: Name, body: ExplainRequest) -> Explanation:
        """Which variant a device gets, and why each other one lost. Nothing changes."""
        return explain(live(model), model, body)

    @api.route("POST", "/models/<model>/coverage", "analyst")
    def place_hardware(model: Name, body: CoverageRequest) -> Placements:
        """The tier and first choice for each kind of hardware in a list. Nothing changes."""
        return place(live(model), model, body)
