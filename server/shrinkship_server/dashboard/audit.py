"""The audit log."""

from flask import render_template
from msgspec import structs

from shrinkship_registry.admin.access import AuditQuery
from shrinkship_registry.audit import read_audit
from shrinkship_registry.releases import newest_contracts
from shrinkship_server.dashboard.routing import Site


def add_pages(site: Site) -> None:
    @site.page("/audit")
    def audit(query: AuditQuery | None) -> str:
        models = newest_contracts(site.registry)
        if query is None:
            return render_template("audit.html", query=None, models=models)
        entries = read_audit(site.registry, structs.replace(query, limit=query.limit + 1))
        more = len(entries) > query.limit
        return render_template("audit.html", query=query, models=models, entries=entries[: query.limit], more=more)
