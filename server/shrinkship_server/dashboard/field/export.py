"""Every view as CSV."""

from flask import Response
from werkzeug.exceptions import NotFound

from shrinkship_bridge.protocol.basics import Name
from shrinkship_registry.admin.analytics import VIEWS, CompareQuery, FieldQuery, columns_of
from shrinkship_registry.display.spreadsheet import to_csv
from shrinkship_registry.field import analytics
from shrinkship_server.dashboard.forms import read_query
from shrinkship_server.dashboard.routing import Site


def add_pages(site: Site) -> None:
    registry = site.registry

    @site.page("/models/<model>/<view>.csv")
    def export(model: Name, view: str) -> Response:
        if view not in VIEWS:
            raise NotFound(f"there is no such view; the views are {', '.join(VIEWS)}")
        query = read_query(CompareQuery) if view == "compare" else read_query(FieldQuery)
        columns = columns_of(VIEWS[view], query)
        rows = ([getattr(row, name) for name in columns] for row in getattr(analytics, view)(registry, model, query))
        response = Response(to_csv(columns, rows), mimetype="text/csv")
        response.headers.set("Content-Disposition", "attachment", filename=f"{model}-{view}.csv")
        return response
