"""From a query to the sums of the closed days that it keeps."""

from collections.abc import Callable, Sequence
from datetime import date
from functools import partial, wraps
from operator import attrgetter
from typing import Any, TypeVar

from msgspec.structs import replace

from shrinkship_bridge.errors import InputError
from shrinkship_registry.admin.analytics import CompareQuery, Dimension, FieldQuery, Filters, Row
from shrinkship_registry.field.packed_cells import Sums
from shrinkship_registry.field.rollups import days_of, read_sums
from shrinkship_registry.field.sums import close_days, today
from shrinkship_registry.field.withheld import Subject, withheld_days
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import require_model

R = TypeVar("R", bound=Row)
View = Callable[[Registry, str, FieldQuery], list[R]]
MAX_ROWS = 100_000  # of a view by both chip and day
_ANY_CASE: tuple[Dimension, ...] = ("tier", "variant")


def read(
    registry: Registry, model: str, kind: str, query: Filters, by: Sequence[Dimension], measures: tuple[str, ...] = ()
) -> Sums:
    """The sums that a query keeps, split by `by`. `measures` are the prefixes of the measures that the view needs."""
    days = _closed_period(registry, model, query)
    given = {"tier": query.tier, "variant": query.variant, "chip": query.chip and query.chip.lower()}
    where: dict[str, Sequence[Any]] = {name: [value] for name, value in given.items() if value}
    if isinstance(query, CompareQuery):
        where["release"] = [query.base, query.candidate]
    elif isinstance(query, FieldQuery) and query.release:
        where["release"] = [query.release]
    starts = ("reports", "simulated", *measures)
    with registry.database.connect() as connection:
        in_period = partial(read_sums, connection, model, kind, days)
        sums = in_period(by, where, lambda name: name.startswith(starts))
        if not sums.keys and (names := [name for name in _ANY_CASE if name in where]):
            known = in_period(names, {}, lambda name: name == "reports")
            where |= {name: _as_spelled(where[name][0], set(known.labels(name))) for name in names}
            sums = in_period(by, where, lambda name: name.startswith(starts))
        return sums


def read_withheld(registry: Registry, model: str, subject: Subject, query: FieldQuery | CompareQuery) -> set[date]:
    """The query's days on which its figures may lack reports. The caller has read sums, which closes ended days."""
    with registry.database.connect() as connection:
        return withheld_days(connection, model, subject, query.period(today()), bool(query.chip or "chip" in query.by))


def chips_a_day_at_a_time(kind: str) -> Callable[[View[R]], View[R]]:
    """Run a view by both chip and day once for each day. A large fleet's sums for all of them would fill the memory."""

    def split(view: View[R]) -> View[R]:
        @wraps(view)
        def run(registry: Registry, model: str, query: FieldQuery) -> list[R]:
            if query.chip or not {"chip", "day"} <= set(query.by):
                return view(registry, model, query)
            period = _closed_period(registry, model, query)
            with registry.database.connect() as connection:
                days = days_of(connection, model, kind, period)
            rows: list[R] = []
            for day in days:
                rows += view(registry, model, replace(query, since=day, until=day))
                if len(rows) > MAX_ROWS and len(days) > 1:
                    raise InputError(
                        f"by both chip and day, this is over {MAX_ROWS:,} rows: ask for one chip or fewer days, "
                        "or use the command line, which has no such limit"
                    )
            return sorted(rows, key=attrgetter(*query.by))

        return run

    return split


def _closed_period(registry: Registry, model: str, query: Filters) -> tuple[date, date]:
    require_model(registry, model)
    close_days(registry, today())
    return query.period(today())


def _as_spelled(wanted: str, known: set[str]) -> list[str]:
    """The known name that differs from `wanted` only in case, if there is just one, or else `wanted`."""
    alike = [each for each in known if each.lower() == wanted.lower()]
    return alike if len(alike) == 1 else [wanted]
