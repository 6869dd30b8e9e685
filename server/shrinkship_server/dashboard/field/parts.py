"""What the pages of field figures share."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any

from flask import render_template
from msgspec.structs import replace

from shrinkship_registry.admin.analytics import SAVING, WEIGHING, WITHHOLDING, FieldQuery, Filters, FilterValues, Row
from shrinkship_registry.display import figures
from shrinkship_registry.field import analytics
from shrinkship_registry.field.sums import today
from shrinkship_registry.registry import Registry
from shrinkship_server.dashboard import charts
from shrinkship_server.dashboard.charts import Bar, Chart

TREND_DAYS = 180


def render_figures(template: str, query: Filters | None, values: FilterValues, **shown: Any) -> str:
    """Render a page of figures. A `days` filter is shown as a first date, since the form has no field for it."""
    since = query.period(today())[0] if query and (query.days or query.since) else None
    words = {"weighing": WEIGHING, "withholding": WITHHOLDING, "saving": SAVING}
    return render_template(template, query=query, since=since, values=values, label=label, **words, **shown)


def label(row: Row, by: Sequence[str]) -> str:
    return ", ".join(f"Release {row.release}" if name == "release" else str(getattr(row, name)) for name in by)


def by_day(query: FieldQuery, values: FilterValues) -> FieldQuery:
    """The query split by day, and cut to the last `TREND_DAYS` days of its range that have figures."""
    first, last = query.period(today())
    latest = max((day for day in values.days if first <= day <= last), default=None)
    return replace(query, by=("day",), since=max(first, latest - timedelta(TREND_DAYS - 1)) if latest else query.since)


def distribution_of(registry: Registry, model: str, groups: Mapping[str, FieldQuery]) -> Chart | None:
    bars = {
        name: [Bar(row.from_ms, row.to_ms, row.share) for row in analytics.histogram(registry, model, query)]
        for name, query in groups.items()
    }
    return charts.distribution(bars, figures.milliseconds, figures.percent) if any(bars.values()) else None


def simulated_days(rows: Sequence[Row]) -> set[date]:
    return {row.day for row in rows if row.simulated and row.day}
