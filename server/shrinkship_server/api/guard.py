"""What the guard sees."""

from shrinkship_bridge.protocol.basics import Name
from shrinkship_registry.admin.guard import TierGuard
from shrinkship_server.api.routing import Api
from shrinkship_server.guard import read_guard


def add_routes(api: Api) -> None:
    @api.route("GET", "/models/<model>/guard", "operator")
    def guard_state(model: Name) -> list[TierGuard]:
        """What the guard makes of each tier, with counts of trials that include the open day."""
        return read_guard(api.registry, model)
