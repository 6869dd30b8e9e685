"""Field figures, as DataFrames."""

import re
from collections.abc import Sequence
from datetime import date, datetime
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import msgspec
from msgspec.structs import replace

from shrinkship.client.base import Calls, model_path, release_number
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import cause_of
from shrinkship_registry.admin.analytics import DIMENSIONS, VIEWS, CompareQuery, FieldQuery, FilterValues, columns_of

if TYPE_CHECKING:
    from pandas import DataFrame

By = str | Sequence[str]


class Where(TypedDict, total=False):
    """`since` and `until` are UTC days, both included. Without `since`, `days` keeps that many days, up to `until` or
    yesterday.
    """

    tier: str | None
    variant: str | None
    release: int | None
    chip: str | None
    since: date | str | None
    until: date | str | None
    days: int | None


class AnalyticsCalls(Calls):
    """Every view covers closed days, and splits by any of tier, variant, release, chip and day.

    The column `withheld` marks rows that may lack reports, as some of their days had groups too small to show.
    """

    def latency(self, model: str, by: By = ("tier", "variant"), **where: Unpack[Where]) -> "DataFrame":
        """p50, p95 and p99 with 95% intervals, and the shares over budget and stepped down.

        Percentiles weigh devices equally, not calls.
        """
        return self._frame("latency", model, by, **where)

    def histogram(self, model: str, by: By = (), **where: Unpack[Where]) -> "DataFrame":
        """The distribution of latency, bucket by bucket."""
        return self._frame("histogram", model, by, **where)

    def adoption(self, model: str, by: By = "day", **where: Unpack[Where]) -> "DataFrame":
        """Each release's share of the usage reports."""
        return self._frame("adoption", model, by, **where)

    def trials(self, model: str, by: By = ("release", "variant"), **where: Unpack[Where]) -> "DataFrame":
        """Trials on devices, by verdict."""
        return self._frame("trials", model, by, **where)

    def outcomes(self, model: str, by: By = "release", **where: Unpack[Where]) -> "DataFrame":
        """How often each outcome that the app records was true."""
        return self._frame("outcomes", model, by, **where)

    def savings(self, model: str, by: By = "release", **where: Unpack[Where]) -> "DataFrame":
        """What devices fetched, against full downloads. The saving is negative if they fetched more."""
        return self._frame("savings", model, by, **where)

    def lab(self, model: str, by: By = "tier", **where: Unpack[Where]) -> "DataFrame":
        """Each variant's timing in the lab, against the field."""
        return self._frame("lab", model, by, **where)

    def compare(self, model: str, base: int, candidate: int, by: By = (), **where: Unpack[Where]) -> "DataFrame":
        """Two releases' latency on the same mix of tiers and chips, by any of tier, variant and chip."""
        return self._frame("compare", model, by, base=base, candidate=candidate, **where)

    def filter_values(self, model: str) -> FilterValues:
        """The tiers, variants, releases, chips and days that have figures, and the days with withheld reports."""
        return self._server.call("GET", f"{model_path(model)}/filters", FilterValues)

    def view(self, name: str, model: str, by: By = (), **where: Any) -> tuple[list[str], list[list[Any]]]:
        """The columns and rows of the view of that name, without pandas."""
        if name not in VIEWS:
            raise InputError(f"there is no view {name!r}: choose among {', '.join(VIEWS)}")
        query, kind = _query(name, by, where), VIEWS[name]
        columns, path = columns_of(kind, query), f"{model_path(model)}/{name}"
        parts = [query]
        if {"chip", "day"} <= set(query.by) and not query.chip:  # the server limits the rows of several days
            _, days = self.view("trials" if name in ("trials", "savings") else "adoption", model, "day", **where)
            parts = [replace(query, since=day, until=day, days=None) for day in sorted({row[0] for row in days})]
        rows = [row for part in parts for row in self._server.call("GET", path, list[kind], query=part)]  # type: ignore[valid-type]
        if len(parts) > 1:
            rows.sort(key=lambda row: [getattr(row, each) for each in query.by])
        return columns, [[getattr(row, column) for column in columns] for row in rows]

    def _frame(self, name: str, model: str, by: By, **where: Any) -> "DataFrame":
        import pandas as pd

        columns, rows = self.view(name, model, by, **where)
        numbers = {field.name for field in msgspec.structs.fields(VIEWS[name]) if field.type == float | None}
        return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(numbers, float))


def _query(view: str, by: By, where: dict[str, Any]) -> FieldQuery | CompareQuery:
    names = [name.strip().lower() for each in ([by] if isinstance(by, str) else by) for name in str(each).split(",")]
    allowed = ("tier", "variant", "chip") if view == "compare" else DIMENSIONS
    if unknown := [name for name in names if name and name not in allowed]:
        raise InputError(f"cannot split by {unknown[0]!r}: choose among {', '.join(allowed)}")
    fields: dict[str, Any] = {"by": [name for name in names if name]}
    for name, value in where.items():
        if value is not None:  # through its text, so that a DataFrame's own values pass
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
