"""Staging and withdrawing releases, tier rules and denials."""

from shrinkship_bridge.protocol.basics import Name
from shrinkship_registry import releases, rollouts
from shrinkship_registry.admin.access import TokenInfo
from shrinkship_registry.admin.rollouts import ChangeRequest, Preview, Rollout
from shrinkship_server.api.routing import Api
from shrinkship_server.selection import previews


def add_routes(api: Api) -> None:
    registry = api.registry

    @api.route("GET", "/models/<model>/rollouts", "analyst")
    def list_rollouts(model: Name) -> list[Rollout]:
        """The state of each tier, and the denials, for each contract that has been rolled out."""
        releases.require_model(registry, model)
        return rollouts.read_rollouts(registry, model)

    @api.route("POST", "/models/<model>/previews", "analyst")
    def preview_change(model: Name, body: ChangeRequest, actor: TokenInfo) -> Preview:
        """What a change would do, with warnings of harm. Nothing is saved."""
        return previews.preview(registry, model, body, actor)

    @api.route("POST", "/models/<model>/changes", "operator")
    def make_change(model: Name, body: ChangeRequest, actor: TokenInfo) -> Rollout:
        """Take a step of a rollout, edit the tier rules, or deny or allow a variant."""
        rollout = rollouts.apply(registry, model, body, actor.name)
        api.catalogue.refresh()
        return rollout
