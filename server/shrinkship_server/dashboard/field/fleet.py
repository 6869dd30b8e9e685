"""The fleet's health: adoption, trials, outcomes, downloads, and the lab against the field."""

from collections.abc import Sequence

from msgspec.structs import replace

from shrinkship_bridge.protocol.basics import Name
from shrinkship_registry.admin.analytics import AdoptionRow, FieldQuery
from shrinkship_registry.admin.rollouts import Rollout, TierRollout
from shrinkship_registry.display import figures
from shrinkship_registry.field import analytics
from shrinkship_registry.field.reading import read_withheld
from shrinkship_registry.rollouts import read_rollouts
from shrinkship_server.dashboard import charts
from shrinkship_server.dashboard.charts import MAX_SERIES, Chart, Point
from shrinkship_server.dashboard.field.parts import by_day, label, render_figures, simulated_days
from shrinkship_server.dashboard.routing import Site


def add_pages(site: Site) -> None:
    registry = site.registry

    @site.page("/models/<model>/fleet")
    def fleet(model: Name, query: FieldQuery | None) -> str:
        values = analytics.filter_values(registry, model)
        if query is None:
            return render_figures("fleet.html", None, values)
        split = replace(query, by=tuple(dict.fromkeys(("release", *query.by))))
        whole = replace(query, by=())
        daily = analytics.adoption(registry, model, by_day(query, values))
        last_day = max((row.day for row in daily if row.day), default=None)
        latest = analytics.adoption(registry, model, replace(split, since=last_day, until=last_day)) if daily else []
        return render_figures(
            "fleet.html",
            query,
            values,
            by=split.by,
            adoption=analytics.adoption(registry, model, split),
            adoption_trend=_adoption_trend(daily),
            last_day=last_day,
            latest={label(row, split.by): row for row in latest},
            stopped=_stopped(read_rollouts(registry, model), query),
            all_trials=analytics.trials(registry, model, whole),
            all_savings=analytics.savings(registry, model, whole),
            trials=analytics.trials(registry, model, split),
            outcomes=analytics.outcomes(registry, model, split),
            savings=analytics.savings(registry, model, split),
            lab=analytics.lab(registry, model, split),
            withheld={
                "trials": read_withheld(registry, model, "trial", query),
                "usage reports": read_withheld(registry, model, "usage", query),
            },
        )


def _stopped(rollouts: Sequence[Rollout], query: FieldQuery) -> list[TierRollout]:
    """The tiers in which the guard has stopped a release that the query covers."""
    tiers = (tier for rollout in rollouts for tier in rollout.tiers if tier.stopped)
    return [each for each in tiers if query.release in (None, each.stopped_release)]


def _adoption_trend(rows: Sequence[AdoptionRow]) -> Chart | None:
    """The chart of each release's share by day, for as many of the newest releases as there are colours."""
    lines = {
        f"Release {number}": [Point(row.day, row.share) for row in rows if row.release == number and row.day]
        for number in sorted({row.release for row in rows if row.release}, reverse=True)[:MAX_SERIES]
    }
    return charts.trend(lines, figures.percent, simulated_days(rows)) if lines else None
