"""Field figures, as DataFrames."""

import re
from collections.abc import Sequence
from datetime import date, datetime
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import msgspec
from msgspec.structs import replace

from shrinkship.client.base import ClientBase, model_path, release_number
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import cause_of
from shrinkship_registry.admin.analytics import DIMENSIONS, VIEWS, CompareQuery, FieldQuery, FilterValues, columns_of

if TYPE_CHECKING:
    from pandas import DataFrame

By = str | Sequence[str]


class Filters(TypedDict, total=False):
    """The filters that every view of the field figures takes. `Client.latency` describes them."""

    tier: str | None
    variant: str | None
    release: int | None
    chip: str | None
    since: date | str | None
    until: date | str | None
    days: int | None


class AnalyticsCalls(ClientBase):
    """The methods of `Client` for field figures, which are made from the devices' reports."""

    def latency(self, model: str, by: By = ("tier", "variant"), **filters: Unpack[Filters]) -> "DataFrame":
        """Latency in the field: p50, p95 and p99, with 95% intervals.

        Percentiles weigh devices equally, not calls. Like every view of the field figures, this covers only UTC days
        that have ended, and leaves out groups of under 20 reports, for privacy.

        Args:
            model: The model's name.
            by: What to split the rows by: any of "tier", "variant", "release", "chip" and "day".
            **filters: `tier`, `variant`, `release` and `chip` each keep one value. `since` and `until` are UTC days, as
                dates or YYYY-MM-DD, both included. Without `since`, `days` keeps that many days, up to `until` or
                yesterday.

        Returns:
            A row for each group, with `reports`, and `p50_ms`, `p50_low_ms`, `p50_high_ms` and the like. `over_budget`
            is the share of samples over their device's latency budget, and `stepped_down` the share of reports from
            devices that run a lower tier's variant. Every view also has `withheld`, for rows that may lack reports, and
            `simulated`, for rows with reports of a simulated day.
        """
        return self._frame("latency", model, by, **filters)

    def histogram(self, model: str, by: By = (), **filters: Unpack[Filters]) -> "DataFrame":
        """The distribution of latency in the field.

        Args:
            model: The model's name.
            by: What to split the rows by, as in `latency`.
            **filters: Any of tier, variant, release, chip, since, until and days, as in `latency`.

        Returns:
            A row for each bucket that is not empty, with `from_ms`, `to_ms`, `samples` and `share`.
        """
        return self._frame("histogram", model, by, **filters)

    def adoption(self, model: str, by: By = "day", **filters: Unpack[Filters]) -> "DataFrame":
        """Each release's share of the devices' daily usage reports.

        Args:
            model: The model's name.
            by: What to split the rows by, as in `latency`.
            **filters: Any of tier, variant, release, chip, since, until and days, as in `latency`.

        Returns:
            A row for each group and release, with `reports` and `share`.
        """
        return self._frame("adoption", model, by, **filters)

    def trials(self, model: str, by: By = ("release", "variant"), **filters: Unpack[Filters]) -> "DataFrame":
        """The verdicts of trials: the checks that a device makes of a new variant before it uses it.

        Args:
            model: The model's name.
            by: What to split the rows by, as in `latency`.
            **filters: Any of tier, variant, release, chip, since, until and days, as in `latency`.

        Returns:
            A row for each group, with the counts `trials`, `passed`, `slow`, `memory`, `wrong_output`, `load_failed`
            and `crashed`. `failed` is the share that did not pass, with its 95% interval.
        """
        return self._frame("trials", model, by, **filters)

    def outcomes(self, model: str, by: By = "release", **filters: Unpack[Filters]) -> "DataFrame":
        """How often each outcome that the app records with `Model.record_outcome` was true.

        Args:
            model: The model's name.
            by: What to split the rows by, as in `latency`.
            **filters: Any of tier, variant, release, chip, since, until and days, as in `latency`.

        Returns:
            A row for each group and `outcome`, with `reports`, and `rate` with its 95% interval.
        """
        return self._frame("outcomes", model, by, **filters)

    def savings(self, model: str, by: By = "release", **filters: Unpack[Filters]) -> "DataFrame":
        """The bytes that devices downloaded, against what they would have downloaded without patches.

        Args:
            model: The model's name.
            by: What to split the rows by, as in `latency`.
            **filters: Any of tier, variant, release, chip, since, until and days, as in `latency`.

        Returns:
            A row for each group, with `downloads`, `downloaded_bytes`, `full_bytes`, `saved_bytes` and the share
            `saved`. The saving is negative if devices downloaded more.
        """
        return self._frame("savings", model, by, **filters)

    def lab(self, model: str, by: By = "tier", **filters: Unpack[Filters]) -> "DataFrame":
        """Each variant's latency on the publisher's machine (the lab), against its latency in the field.

        Args:
            model: The model's name.
            by: What to split the rows by, as in `latency`.
            **filters: Any of tier, variant, release, chip, since, until and days, as in `latency`.

        Returns:
            A row for each group, release and variant, with `lab_p50_ms`, `p50_ms` and `p50_ratio`, and the same for
            p95. A ratio is field over lab.
        """
        return self._frame("lab", model, by, **filters)

    def compare(self, model: str, base: int, candidate: int, by: By = (), **filters: Unpack[Filters]) -> "DataFrame":
        """Compare two releases' latency on the same mix of tiers and chips.

        Args:
            model: The model's name.
            base: The number of the release to compare with.
            candidate: The number of the release to judge.
            by: What to split the rows by: any of "tier", "variant" and "chip".
            **filters: Any of tier, variant, chip, since, until and days, as in `latency`.

        Returns:
            A row for each group. `change` is "slower", "faster" or "unclear". `p50_ratio` and `p95_ratio` are candidate
            over base, with 95% intervals. Where `cannot_compare` gives a reason, the ratios are of different devices,
            and say nothing about the releases.
        """
        return self._frame("compare", model, by, base=base, candidate=candidate, **filters)

    def filter_values(self, model: str) -> FilterValues:
        """The tiers, variants, releases, chips and days that have figures, and the days with withheld reports.

        Args:
            model: The model's name.
        """
        return self._server.call("GET", f"{model_path(model)}/filters", FilterValues)

    def view(self, name: str, model: str, by: By = (), **filters: Any) -> tuple[list[str], list[list[Any]]]:
        """Any view of the field figures as plain lists, without importing pandas.

        Args:
            name: "latency", "histogram", "adoption", "trials", "outcomes", "savings", "lab" or "compare".
            model: The model's name.
            by: What to split the rows by, as in `latency`.
            **filters: As in `latency`. "compare" also needs `base` and `candidate`.

        Returns:
            The names of the columns, and the rows.
        """
        if name not in VIEWS:
            raise InputError(f"there is no view {name!r}: choose among {', '.join(VIEWS)}")
        query, kind = _query(name, by, filters), VIEWS[name]
        columns, path = columns_of(kind, query), f"{model_path(model)}/{name}"
        parts = [query]
        if {"chip", "day"} <= set(query.by) and not query.chip:  # too many rows for one answer, so ask day by day
            _, days = self.view("trials" if name in ("trials", "savings") else "adoption", model, "day", **filters)
            parts = [replace(query, since=day, until=day, days=None) for day in sorted({row[0] for row in days})]
        rows = [row for part in parts for row in self._server.call("GET", path, list[kind], query=part)]  # type: ignore[valid-type]
        if len(parts) > 1:
            rows.sort(key=lambda row: [getattr(row, each) for each in query.by])
        return columns, [[getattr(row, column) for column in columns] for row in rows]

    def _frame(self, name: str, model: str, by: By, **filters: Any) -> "DataFrame":
        import pandas as pd

        columns, rows = self.view(name, model, by, **filters)
        numbers = {field.name for field in msgspec.structs.fields(VIEWS[name]) if field.type == float | None}
        return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(numbers, float))


def _query(view: str, by: By, filters: dict[str, Any]) -> FieldQuery | CompareQuery:
    names = [name.strip().lower() for each in ([by] if isinstance(by, str) else by) for name in str(each).split(",")]
    allowed = ("tier", "variant", "chip") if view == "compare" else DIMENSIONS
    if unknown := [name for name in names if name and name not in allowed]:
        raise InputError(f"cannot split by {unknown[0]!r}: choose among {', '.join(allowed)}")
    fields: dict[str, Any] = {"by": [name for name in names if name]}
    for name, value in filters.items():
        if value is not None:  # converted from text, so that a DataFrame's NumPy values and timestamps pass
            text = str(value.date() if isinstance(value, datetime) else value).strip()
            if name in ("since", "until") and not re.fullmatch(r"\d{4}-\d\d-\d\d", text):
                raise InputError(f"give {name} as YYYY-MM-DD, not {text!r}")
            fields[name] = release_number(value) if name in ("release", "base", "candidate") else text
    try:
        if view == "compare":
            return msgspec.convert(fields, CompareQuery, strict=False)
        return msgspec.convert(fields, FieldQuery, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the filters are not valid: {cause_of(error)}") from error
