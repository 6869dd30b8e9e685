"""A model's releases, and the families and teachers behind them."""

from flask import render_template
from msgspec import Struct

from shrinkship_bridge.wire import Name
from shrinkship_registry.admin.common import Number
from shrinkship_registry.releases import Listed, list_releases, read_numbered, read_release
from shrinkship_registry.rollouts import read_rollouts
from shrinkship_server.dashboard.routing import Site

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
        return render("release.html", model, list_releases(registry, model), release=found)
