"""A family's record as one HTML page, with no script and nothing to fetch."""

from pathlib import Path

import jinja2

from shrinkship_registry.display import figures, plot
from shrinkship_registry.records import FamilyRecord
from shrinkship_server.selection.tier_offers import ASSUMPTIONS, tier_offers

_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(record: FamilyRecord, path: Path, unmet: str = "") -> None:
    """`unmet` explains the tiers that were asked for and are not in the record."""
    page = _PAGES.get_template("page.html.jinja").render(
        record=record, unmet=unmet, offers=tier_offers(record), assumptions=ASSUMPTIONS, figures=figures, plot=plot
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, "utf-8")
