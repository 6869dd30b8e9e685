"""Figures from the field: latency, the fleet's health, two releases side by side, and each as CSV."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any

from flask import Response, render_template, request
from msgspec.structs import replace
from werkzeug.exceptions import NotFound

from shrinkship_bridge.wire import Name
from shrinkship_registry import figures
from shrinkship_registry.admin.analytics import (
    VIEWS,
    WEIGHING,
    CompareQuery,
    FieldQuery,
    Filters,
    FilterValues,
    LatencyRow,
    Row,
    columns_of,
)
from shrinkship_registry.field import analytics
from shrinkship_registry.registry import Registry
from shrinkship_registry.spreadsheet import to_csv
from shrinkship_server.bodies import read_query
from shrinkship_server.dashboard import charts
from shrinkship_server.dashboard.charts import MAX_SERIES, Bar, Chart, Point
from shrinkship_server.dashboard.routing import Answer, Site, go_to

TREND_DAYS = 180


def add_pages(site: Site) -> None:
    registry = site.registry

    @site.page("/models/<model>/latency")
    def latency(model: Name, query: FieldQuery) -> str:
        values = analytics.filter_values(registry, model)
        by = tuple(name for name in query.by if name != "day") or ("tier",)
        query = replace(query, by=by)
        rows = analytics.latency(registry, model, query)
        if len(rows) > MAX_SERIES:
            rows.sort(key=lambda row: -row.reports)
        groups = {
            _label(row, by): replace(query, by=(), **{name: getattr(row, name) for name in by})
            for row in rows[:MAX_SERIES]
        }
        daily = {name: analytics.latency(registry, model, _by_day(each, values)) for name, each in groups.items()}
        return _page(
            "latency.html",
            query,
            values,
            rows=rows,
            totals=analytics.latency(registry, model, replace(query, by=())),
            distribution=_distribution(registry, model, groups),
            trends={percent: _latency_trend(daily, percent) for percent in (50, 95)},
        )

    @site.page("/models/<model>/fleet")
    def fleet(model: Name, query: FieldQuery) -> str:
        values = analytics.filter_values(registry, model)
        split = replace(query, by=tuple(dict.fromkeys(("release", *query.by))))
        whole = replace(query, by=())
        return _page(
            "fleet.html",
            query,
            values,
            by=split.by,
            adoption=_adoption(registry, model, _by_day(query, values)),
            all_trials=analytics.trials(registry, model, whole),
            all_savings=analytics.savings(registry, model, whole),
            trials=analytics.trials(registry, model, split),
            outcomes=analytics.outcomes(registry, model, split),
            savings=analytics.savings(registry, model, split),
            lab=analytics.lab(registry, model, split),
        )

    @site.page("/models/<model>/compare")
    def compare(model: Name) -> Answer:
        values = analytics.filter_values(registry, model)
        if not request.args:
            if len(values.releases) < 2:
                return _page("compare.html", None, values)
            return go_to("compare", model=model, base=values.releases[-2], candidate=values.releases[-1], by="tier")
        query = read_query(CompareQuery)
        if query.base == query.candidate:
            return _page("compare.html", query, values, problem="choose two different releases"), 400
        filters = {name: getattr(query, name) for name in Filters.__struct_fields__}
        pair = {f"Release {number}": FieldQuery(release=number, **filters) for number in (query.base, query.candidate)}
        return _page(
            "compare.html",
            query,
            values,
            totals=analytics.compare(registry, model, replace(query, by=())),
            rows=analytics.compare(registry, model, query),
            distribution=_distribution(registry, model, pair),
        )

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


def _page(template: str, query: Filters | None, values: FilterValues, **shown: Any) -> str:
    return render_template(template, query=query, values=values, weighing=WEIGHING, **shown)


def _label(row: Row, by: Sequence[str]) -> str:
    return ", ".join(f"Release {row.release}" if name == "release" else str(getattr(row, name)) for name in by)


def _by_day(query: FieldQuery, values: FilterValues) -> FieldQuery:
    """The last days of the range that have figures, as many as a chart can show."""
    last = max((day for day in values.days if day <= (query.until or date.max)), default=None)
    return replace(query, by=("day",), since=last and max(query.since or date.min, last - timedelta(TREND_DAYS - 1)))


def _distribution(registry: Registry, model: str, groups: Mapping[str, FieldQuery]) -> Chart | None:
    bars = {
        name: [Bar(row.from_ms, row.to_ms, row.share) for row in analytics.histogram(registry, model, query)]
        for name, query in groups.items()
    }
    return charts.distribution(bars, figures.milliseconds, figures.percent) if any(bars.values()) else None


def _latency_trend(daily: Mapping[str, Sequence[LatencyRow]], percent: int) -> Chart | None:
    columns = [f"p{percent}{end}_ms" for end in ("", "_low", "_high")]
    lines = {
        name: [Point(row.day, *(getattr(row, column) for column in columns)) for row in rows if row.day]
        for name, rows in daily.items()
    }
    simulated = _simulated([row for rows in daily.values() for row in rows])
    return charts.trend(lines, figures.milliseconds, simulated) if any(lines.values()) else None


def _adoption(registry: Registry, model: str, query: FieldQuery) -> Chart | None:
    """The newest releases."""
    rows = analytics.adoption(registry, model, query)
    lines = {
        f"Release {number}": [Point(row.day, row.share) for row in rows if row.release == number and row.day]
        for number in sorted({row.release for row in rows if row.release}, reverse=True)[:MAX_SERIES]
    }
    return charts.trend(lines, figures.percent, _simulated(rows)) if lines else None


def _simulated(rows: Sequence[Row]) -> set[date]:
    return {row.day for row in rows if row.simulated and row.day}
