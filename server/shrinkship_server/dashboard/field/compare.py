"""Two releases' latency, side by side."""

from collections.abc import Sequence
from itertools import combinations

from flask import request
from msgspec.structs import asdict, replace

from shrinkship_bridge.protocol.basics import Name
from shrinkship_registry.admin.analytics import CompareDimension, CompareQuery, CompareRow, FieldQuery, Filters, Row
from shrinkship_registry.admin.common import Number
from shrinkship_registry.errors import NotFoundError
from shrinkship_registry.field import analytics
from shrinkship_registry.field.reading import read_withheld
from shrinkship_registry.registry import Registry
from shrinkship_server.dashboard.field.parts import distribution_of, label, render_figures
from shrinkship_server.dashboard.forms import FormError
from shrinkship_server.dashboard.routing import Answer, Site, go_to


class PageQuery(Filters, frozen=True, kw_only=True):
    """A `CompareQuery` in which either release may be left out, for the page to choose."""

    base: Number | None = None
    candidate: Number | None = None
    by: tuple[CompareDimension, ...] = ()


def add_pages(site: Site) -> None:
    registry = site.registry

    @site.page("/models/<model>/compare")
    def compare(model: Name, query: PageQuery | None) -> Answer:
        values = analytics.filter_values(registry, model)
        if query is None:
            return render_figures("compare.html", None, values)
        if query.base and query.candidate:
            chosen = CompareQuery(**asdict(query))
            return render_figures("compare.html", chosen, values, **_figures(registry, model, chosen))
        if pair := _newest_pair(registry, model, query):
            by = query.by if "by" in request.args else "tier"
            return go_to("compare", model=model, **asdict(query) | pair | {"by": by})
        withheld = {"usage reports": values.withheld_usage}
        return render_figures("compare.html", None, values, unpaired=True, withheld=withheld)


def _newest_pair(registry: Registry, model: str, query: PageQuery) -> dict[str, int] | None:
    """Of the releases with latency figures, the newest two that share a tier, or else the newest two."""
    tiers: dict[int, set[str | None]] = {}
    for row in analytics.adoption(registry, model, FieldQuery(by=("tier",))):
        tiers.setdefault(row.release or 0, set()).add(row.tier)
    newest = sorted(tiers, reverse=True)
    if query.candidate:
        earlier_first = sorted(newest, key=query.candidate.__lt__)
        pairs = [(query.candidate, each) for each in earlier_first if each != query.candidate]
    elif query.base:
        pairs = [(each, query.base) for each in newest if each != query.base]
    else:
        pairs = list(combinations(newest, 2))
    sharing = [(new, old) for new, old in pairs if tiers.get(new, set()) & tiers.get(old, set())]
    return next(({"base": old, "candidate": new} for new, old in sharing or pairs), None)


def _figures(registry: Registry, model: str, query: CompareQuery) -> dict[str, object]:
    if query.base == query.candidate:
        raise FormError("choose two different releases")
    try:
        rows = analytics.compare(registry, model, query)
    except NotFoundError as error:
        raise FormError(str(error)) from error
    filters = FieldQuery(by=query.by, **{name: getattr(query, name) for name in Filters.__struct_fields__})
    pair = (query.base, query.candidate)
    reported = [row for row in analytics.adoption(registry, model, filters) if row.release in pair]
    groups = {f"Release {number}": replace(filters, by=(), release=number) for number in pair}
    return {
        "rows": rows,
        "totals": analytics.compare(registry, model, replace(query, by=())),
        "untimed": [number for number in pair if all(row.release != number for row in reported)],
        "left_out": _left_out(reported, rows, query.by),
        "distribution": distribution_of(registry, model, groups),
        "withheld": {"usage reports": read_withheld(registry, model, "usage", query)},
    }


def _left_out(reported: Sequence[Row], compared: Sequence[CompareRow], by: Sequence[str]) -> list[str]:
    """The groups that have figures and no row."""
    return sorted({label(row, by) for row in reported} - {label(row, by) for row in compared})
