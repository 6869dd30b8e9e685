"""A model's releases, and the families and teachers behind them."""

from flask import render_template

from shrinkship_bridge.wire import Name
from shrinkship_registry.admin.common import Number
from shrinkship_registry.releases import read_release, read_releases
from shrinkship_registry.rollouts import read_rollouts
from shrinkship_server.dashboard.routing import Site


def add_pages(site: Site) -> None:
    def context(model: str) -> dict[str, object]:
        every = read_releases(site.registry, model)
        return {
            "releases": every[::-1],
            "first_of_family": {each.family.hash: each.number for each in reversed(every)},
            "tiers": [tier for rollout in read_rollouts(site.registry, model) for tier in rollout.tiers],
        }

    @site.page("/models/<model>/releases")
    def releases(model: Name) -> str:
        return render_template("releases.html", **context(model))

    @site.page("/models/<model>/releases/<number>")
    def release(model: Name, number: Number) -> str:
        return render_template("release.html", release=read_release(site.registry, model, number), **context(model))
