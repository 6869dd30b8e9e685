"""Field figures, over closed days."""

from shrinkship_bridge.protocol.basics import Name
from shrinkship_registry.admin.analytics import (
    AdoptionRow,
    CompareQuery,
    CompareRow,
    FieldQuery,
    FilterValues,
    HistogramRow,
    LabRow,
    LatencyRow,
    OutcomeRow,
    SavingsRow,
    TrialRow,
)
from shrinkship_registry.field import analytics
from shrinkship_server.api.routing import Api


def add_routes(api: Api) -> None:
    registry = api.registry

    @api.route("GET", "/models/<model>/filters", "analyst")
    def filter_values(model: Name) -> FilterValues:
        """The tiers, variants, releases, chips and days that have figures, and the days with withheld reports."""
        return analytics.filter_values(registry, model)

    @api.route("GET", "/models/<model>/latency", "analyst")
    def latency(model: Name, query: FieldQuery) -> list[LatencyRow]:
        """Percentiles with 95% intervals. They weigh devices equally, not calls."""
        return analytics.latency(registry, model, query)

    @api.route("GET", "/models/<model>/histogram", "analyst")
    def histogram(model: Name, query: FieldQuery) -> list[HistogramRow]:
        """The distribution of latency, bucket by bucket."""
        return analytics.histogram(registry, model, query)

    @api.route("GET", "/models/<model>/adoption", "analyst")
    def adoption(model: Name, query: FieldQuery) -> list[AdoptionRow]:
        """Each release's share of the usage reports."""
        return analytics.adoption(registry, model, query)

    @api.route("GET", "/models/<model>/trials", "analyst")
    def trials(model: Name, query: FieldQuery) -> list[TrialRow]:
        """Trials on devices, by verdict."""
        return analytics.trials(registry, model, query)

    @api.route("GET", "/models/<model>/outcomes", "analyst")
    def outcomes(model: Name, query: FieldQuery) -> list[OutcomeRow]:
        """How often each outcome that the app records was true."""
        return analytics.outcomes(registry, model, query)

    @api.route("GET", "/models/<model>/savings", "analyst")
    def savings(model: Name, query: FieldQuery) -> list[SavingsRow]:
        """What devices fetched, against full downloads. The saving is negative if they fetched more."""
        return analytics.savings(registry, model, query)

    @api.route("GET", "/models/<model>/lab", "analyst")
    def lab(model: Name, query: FieldQuery) -> list[LabRow]:
        """Each variant's timing in the lab, against the field."""
        return analytics.lab(registry, model, query)

    @api.route("GET", "/models/<model>/compare", "analyst")
    def compare(model: Name, query: CompareQuery) -> list[CompareRow]:
        """Two releases' latency on the same mix of tiers and chips."""
        return analytics.compare(registry, model, query)
