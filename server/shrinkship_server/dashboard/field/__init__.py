"""The pages of figures from the field."""

from shrinkship_server.dashboard.field import compare, export, fleet, latency
from shrinkship_server.dashboard.routing import Site


def add_pages(site: Site) -> None:
    for page in (latency, fleet, compare, export):
        page.add_pages(site)
