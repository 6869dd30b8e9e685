"""The models, and each one's rollouts and rules."""

from flask import render_template

from shrinkship_bridge.protocol.basics import Name
from shrinkship_registry.admin.access import AuditQuery
from shrinkship_registry.audit import read_audit
from shrinkship_registry.releases import list_releases, newest_contracts, read_release
from shrinkship_registry.rollouts import read_rollouts
from shrinkship_server.dashboard.routing import Site, user
from shrinkship_server.guard import read_guard

RECENT_ENTRIES = 6


def add_pages(site: Site) -> None:
    registry = site.registry

    @site.page("/")
    def models() -> str:
        return render_template(
            "models.html",
            models=newest_contracts(registry),
            rollouts=read_rollouts(registry),
            entries=read_audit(registry, AuditQuery(limit=RECENT_ENTRIES)),
        )

    @site.page("/models/<model>")
    def rollouts(model: Name) -> str:
        guards = read_guard(registry, model) if user().may("operator") else []  # it counts the open day
        return render_template(
            "rollouts.html",
            rollouts=read_rollouts(registry, model),
            newest=read_release(registry, model, list_releases(registry, model)[0].number),
            guards={(each.contract, each.tier): each for each in guards},
            entries=read_audit(registry, AuditQuery(model=model, limit=RECENT_ENTRIES)),
        )

    @site.page("/models/<model>/rules")
    def rules(model: Name) -> str:
        return render_template("rules.html", rollouts=read_rollouts(registry, model))
