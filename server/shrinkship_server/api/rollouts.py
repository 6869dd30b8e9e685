"""Staging and withdrawing releases."""

from shrinkship_bridge.wire import Name
from shrinkship_registry import releases, rollouts
from shrinkship_registry.admin.rollouts import RollbackRequest, Rollout, RolloutRequest
from shrinkship_server.api.routing import Api


def add_routes(api: Api) -> None:
    registry = api.registry

    @api.route("GET", "/models/<model>/rollouts", "analyst")
    def list_rollouts(model: Name) -> list[Rollout]:
        """The state of each tier, for each contract that has been rolled out."""
        releases.require_model(registry, model)
        return rollouts.read_rollouts(registry, model)

    @api.route("POST", "/models/<model>/rollouts", "operator")
    def roll_out(model: Name, body: RolloutRequest) -> Rollout:
        """Offer a release to a share of a tier."""
        rollout = rollouts.roll_out(registry, model, body)
        api.catalogue.refresh()
        return rollout

    @api.route("POST", "/models/<model>/rollbacks", "operator")
    def roll_back(model: Name, body: RollbackRequest) -> Rollout:
        """Withdraw a release."""
        rollout = rollouts.roll_back(registry, model, body)
        api.catalogue.refresh()
        return rollout
