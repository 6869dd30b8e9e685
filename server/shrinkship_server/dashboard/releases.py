"""A model's releases, and the families and teachers behind them."""

from flask import render_template
from msgspec import Struct

from shrinkship_bridge.protocol.basics import Name
from shrinkship_registry.admin.common import Number
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.admin.rollouts import Denial, Rollout
from shrinkship_registry.releases import Listed, list_releases, read_numbered, read_release
from shrinkship_registry.rollouts import read_rollouts
from shrinkship_registry.tiers import Tier
from shrinkship_server.dashboard.routing import Site
from shrinkship_server.selection.tier_offers import ASSUMPTIONS, tier_offers

PAGE = 50


class Older(Struct, frozen=True, forbid_unknown_fields=True):
    before: Number | None = None


def add_pages(site: Site) -> None:
    registry = site.registry

    def render(template: str, model: str, listed: list[Listed], **shown: object) -> str:
        tiers = [tier for rollout in read_rollouts(registry, model) for tier in rollout.tiers]
        first_of_family = {family: each.number for each in listed for family in each.families}
        return render_template(template, listed=listed, first_of_family=first_of_family, tiers=tiers, **shown)

    @site.page("/models/<model>/releases")
    def releases(model: Name, query: Older) -> str:
        listed = list_releases(registry, model)
        numbers = [each.number for each in listed if not query.before or each.number < query.before]
        shown = read_numbered(registry, model, numbers[:PAGE])[::-1]
        older = numbers[PAGE - 1] if len(numbers) > PAGE else None
        return render("releases.html", model, listed, releases=shown, query=query, older=older)

    @site.page("/models/<model>/releases/<number>")
    def release(model: Name, number: Number) -> str:
        found = read_release(registry, model, number)
        rules, denials = _rules_for(found, read_rollouts(registry, model))
        offers = tier_offers(found.family, rules, denials)
        shown = {"offers": offers, "assumptions": ASSUMPTIONS, "own_rules": not rules}
        return render("release.html", model, list_releases(registry, model), release=found, **shown)


def _rules_for(release: ReleaseInfo, rollouts: list[Rollout]) -> tuple[list[Tier], list[Denial]]:
    """The tier rules and denials for a release. No rules means its own, which would replace the rollout's."""
    rollout = next((each for each in rollouts if each.contract == release.contract), None)
    if rollout is None:
        return [], []
    rules = rollout.rules if rollout.edited or release.number in rollout.offered else []
    return rules, [each for each in rollout.denials if each.release in (None, release.number)]
