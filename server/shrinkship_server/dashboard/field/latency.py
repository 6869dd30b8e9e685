"""Latency in the field: percentiles, their trends and the distribution."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from shrinkship_bridge.protocol.basics import Name
from shrinkship_registry.admin.analytics import FieldQuery, LatencyRow
from shrinkship_registry.display import figures
from shrinkship_registry.field import analytics
from shrinkship_registry.field.reading import read_withheld
from shrinkship_server.dashboard import charts
from shrinkship_server.dashboard.charts import MAX_SERIES, Chart, Point
from shrinkship_server.dashboard.field.parts import by_day, distribution_of, label, render_figures, simulated_days
from shrinkship_server.dashboard.routing import Site


def add_pages(site: Site) -> None:
    registry = site.registry

    @site.page("/models/<model>/latency")
    def latency(model: Name, query: FieldQuery | None) -> str:
        values = analytics.filter_values(registry, model)
        if query is None:
            return render_figures("latency.html", None, values)
        by = tuple(name for name in query.by if name != "day") or ("tier",)
        query = replace(query, by=by)
        rows = analytics.latency(registry, model, query)
        if len(rows) > MAX_SERIES:
            rows.sort(key=lambda row: -row.reports)
        groups = {
            label(row, by): replace(query, by=(), **{name: getattr(row, name) for name in by})
            for row in rows[:MAX_SERIES]
        }
        daily = {name: analytics.latency(registry, model, by_day(each, values)) for name, each in groups.items()}
        return render_figures(
            "latency.html",
            query,
            values,
            rows=rows,
            totals=analytics.latency(registry, model, replace(query, by=())),
            distribution=distribution_of(registry, model, groups),
            trends={percent: _latency_trend(daily, percent) for percent in (50, 95)},
            withheld={"usage reports": read_withheld(registry, model, "usage", query)},
        )


def _latency_trend(daily: Mapping[str, Sequence[LatencyRow]], percent: int) -> Chart | None:
    columns = [f"p{percent}{end}_ms" for end in ("", "_low", "_high")]
    lines = {
        name: [Point(row.day, *(getattr(row, column) for column in columns)) for row in rows if row.day]
        for name, rows in daily.items()
    }
    simulated = simulated_days([row for rows in daily.values() for row in rows])
    return charts.trend(lines, figures.milliseconds, simulated) if any(lines.values()) else None
