"""The views of field figures. Each adds up whole cells of closed days, and reads nothing else that devices sent."""

from collections.abc import Sequence
from datetime import date
from functools import partial
from itertools import repeat
from typing import Any, TypeVar, get_args

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.report import OUTCOME_SAMPLES, SAMPLES, Verdict, bucket_ms
from shrinkship_registry.admin.analytics import (
    DIMENSIONS,
    AdoptionRow,
    CompareQuery,
    CompareRow,
    Dimension,
    FieldQuery,
    Filters,
    FilterValues,
    HistogramRow,
    LabRow,
    LatencyRow,
    OutcomeRow,
    Row,
    SavingsRow,
    TrialRow,
    split_by,
)
from shrinkship_registry.field.cells import BUCKET, DRAWN, PAIRS, SQUARES, TRUE, bucket_measure
from shrinkship_registry.field.comparison import PERCENTS, match
from shrinkship_registry.field.intervals import Curves, Estimate, buckets_of, ratio_of, share_of
from shrinkship_registry.field.rollups import read_chips, read_sums
from shrinkship_registry.field.sheets import Sums
from shrinkship_registry.field.sums import close_days, today
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import read_numbered, read_release, require_model

R = TypeVar("R", bound=Row)
MAX_HISTOGRAMS = 1000
_ANY_CASE: tuple[Dimension, ...] = ("tier", "variant")


def filter_values(registry: Registry, model: str) -> FilterValues:
    """The values that each filter can take."""
    by: tuple[Dimension, ...] = ("tier", "variant", "release", "day")
    found = [_read(registry, model, kind, Filters(), by) for kind in ("usage", "trial")]
    tiers, variants, releases, days = (
        tuple(sorted({value for sums in found for value in sums.labels(name)})) for name in by
    )
    with registry.database.connect() as connection:
        return FilterValues(tiers, variants, releases, tuple(read_chips(connection, model)), days)


def latency(registry: Registry, model: str, query: FieldQuery) -> list[LatencyRow]:
    """Percentiles, and the shares over budget and stepped down. Devices weigh equally, not calls."""
    measures = (BUCKET, PAIRS, "over_budget", "stepped_down")
    sums = _read(registry, model, "usage", query, split_by(LatencyRow, query), measures)
    if not sums.keys:
        return []
    curves, reports = Curves.of(sums), sums["reports"]
    columns = _ends("over_budget", share_of(sums["over_budget"], sums["over_budget_squares"], reports, SAMPLES))
    for percent in (50, 95, 99):
        columns |= _ends(f"p{percent}", curves.percentile(percent), "_ms")
    return _rows(LatencyRow, sums, reports=reports, stepped_down=sums["stepped_down"] / reports, **columns)


def histogram(registry: Registry, model: str, query: FieldQuery) -> list[HistogramRow]:
    """The distribution of latency, bucket by bucket."""
    sums = _read(registry, model, "usage", query, split_by(HistogramRow, query), (BUCKET,))
    if not sums.keys:
        return []
    if len(sums.keys) > MAX_HISTOGRAMS:
        raise InputError(f"this is over {MAX_HISTOGRAMS:,} histograms: split by less, or add a filter")
    buckets = buckets_of(sums)
    counts = np.column_stack([sums[bucket_measure(bucket)] for bucket in buckets])
    edges = np.array([bucket_ms(edge) for edge in range(buckets.start, buckets.stop + 1)])
    rows, places = np.nonzero(counts)
    samples = counts[rows, places]
    share = samples / counts.sum(axis=1)[rows]
    keys = Sums(sums.by, sums.keys, ["simulated"], sums["simulated"][:, None]).take(rows)
    return _rows(HistogramRow, keys, from_ms=edges[places], to_ms=edges[places + 1], samples=samples, share=share)


def adoption(registry: Registry, model: str, query: FieldQuery) -> list[AdoptionRow]:
    """Each release's share of the usage reports."""
    by = split_by(AdoptionRow, query)
    sums = _read(registry, model, "usage", replace(query, release=None), by)
    _, group = sums.groups([name for name in by if name not in ("release", "variant")])
    share = sums["reports"] / np.bincount(group, sums["reports"])[group]
    rows = _rows(AdoptionRow, sums, reports=sums["reports"], share=share)
    return [row for row in rows if query.release in (None, row.release)]


def trials(registry: Registry, model: str, query: FieldQuery) -> list[TrialRow]:
    """Trials on devices, by verdict."""
    sums = _read(registry, model, "trial", query, split_by(TrialRow, query), ("verdict:",))
    verdicts = {verdict: sums[f"verdict:{verdict}"] for verdict in get_args(Verdict)}
    failed = sums["reports"] - verdicts["passed"]
    columns = verdicts | _ends("failed", share_of(failed, failed, sums["reports"], 1))
    return _rows(TrialRow, sums, trials=sums["reports"], **columns)


def outcomes(registry: Registry, model: str, query: FieldQuery) -> list[OutcomeRow]:
    """How often each outcome that the app records was true."""
    every = _read(registry, model, "usage", query, split_by(OutcomeRow, query), (TRUE, DRAWN, SQUARES))
    rows = []
    for name in [each.removeprefix(DRAWN) for each in every.measures if each.startswith(DRAWN)]:
        sums = every.take(np.flatnonzero(every[DRAWN + name]))
        reports = sums[DRAWN + name] // OUTCOME_SAMPLES
        rate = share_of(sums[TRUE + name], sums[SQUARES + name], reports, OUTCOME_SAMPLES)
        rows += _rows(OutcomeRow, sums, outcome=np.full(len(reports), name), reports=reports, **_ends("rate", rate))
    return rows


def savings(registry: Registry, model: str, query: FieldQuery) -> list[SavingsRow]:
    """The bytes that patches saved."""
    measures = ("downloads", "downloaded_bytes", "full_bytes")
    sums = _read(registry, model, "trial", query, split_by(SavingsRow, query), measures)
    sums = sums.take(np.flatnonzero(sums["full_bytes"]))
    saved = sums["full_bytes"] - sums["downloaded_bytes"]
    columns = {name: sums[name] for name in measures}
    return _rows(SavingsRow, sums, saved_bytes=saved, saved=saved / sums["full_bytes"], **columns)


def lab(registry: Registry, model: str, query: FieldQuery) -> list[LabRow]:
    """Each variant's timing in the lab, against the field."""
    sums = _read(registry, model, "usage", query, split_by(LabRow, query), (BUCKET, PAIRS))
    if not sums.keys:
        return []
    signed = {
        (release.number, variant.signed.name): variant.signed
        for release in read_numbered(registry, model, sums.labels("release"))
        for variant in release.family.variants
    }
    variants = [signed[key] for key in zip(sums.labels("release"), sums.labels("variant"), strict=True)]
    curves = Curves.of(sums)
    columns: dict[str, NDArray[Any]] = {}
    for percent, timings in ((50, [each.p50_ms for each in variants]), (95, [each.p95_ms for each in variants])):
        field, timed = curves.percentile(percent).value, np.array(timings, np.float64)
        ratio = field / np.where(timed > 0, timed, np.nan)
        columns |= {f"lab_p{percent}_ms": timed, f"p{percent}_ms": field, f"p{percent}_ratio": ratio}
    return _rows(LabRow, sums, reports=sums["reports"], **columns)


def compare(registry: Registry, model: str, query: CompareQuery) -> list[CompareRow]:
    """Two releases' latency on the same mix of tiers and chips, with the largest rise in p50 first."""
    if query.base == query.candidate:
        raise InputError(f"give two different releases to compare, not {query.base} twice")
    for number in (query.base, query.candidate):
        read_release(registry, model, number)
    cells = _read(registry, model, "usage", query, ("release", "variant", "tier", "chip"), (BUCKET, PAIRS, "days"))
    found = match(cells, query.base, query.candidate, split_by(CompareRow, query)) if cells.keys else None
    if found is None:
        return []
    columns: dict[str, NDArray[Any]] = {
        "change": np.array(found.changes()),
        "base_reports": found.base_reports.astype(np.int64),
        "candidate_reports": found.candidate_reports.astype(np.int64),
        "matched": found.matched,
    }
    for percent in PERCENTS:
        base, candidate = found.base.percentile(percent), found.candidate.percentile(percent)
        ratio = ratio_of(candidate, base)
        columns |= {f"base_p{percent}_ms": base.value, f"candidate_p{percent}_ms": candidate.value}
        columns |= _ends(f"p{percent}_ratio", ratio._replace(low=np.where(ratio.low > 0, ratio.low, np.nan)))
    return sorted(_rows(CompareRow, found.groups, **columns), key=lambda row: -row.p50_ratio)


def _read(
    registry: Registry, model: str, kind: str, query: Filters, by: Sequence[Dimension], measures: tuple[str, ...] = ()
) -> Sums:
    """`measures` are the starts of the names that the view needs."""
    require_model(registry, model)
    close_days(registry, today())
    first, last = query.since or date.min, query.until or date.max
    if query.days:
        end = min(last.toordinal() + 1, today().toordinal())
        first = max(first, date.fromordinal(max(end - query.days, 1)))
    given = {"tier": query.tier, "variant": query.variant, "chip": query.chip and query.chip.lower()}
    where: dict[str, Sequence[Any]] = {name: [value] for name, value in given.items() if value}
    if isinstance(query, CompareQuery):
        where["release"] = [query.base, query.candidate]
    elif isinstance(query, FieldQuery) and query.release:
        where["release"] = [query.release]
    starts = ("reports", "simulated", *measures)
    with registry.database.connect() as connection:
        read = partial(read_sums, connection, model, kind, (first, last))
        sums = read(by, where, lambda name: name.startswith(starts))
        if not sums.keys and (names := [name for name in _ANY_CASE if name in where]):
            known = read(names, {}, lambda name: name == "reports")
            where |= {name: _as_spelled(where[name][0], set(known.labels(name))) for name in names}
            sums = read(by, where, lambda name: name.startswith(starts))
        return sums


def _as_spelled(wanted: str, known: set[str]) -> list[str]:
    alike = [each for each in known if each.lower() == wanted.lower()]
    return alike if len(alike) == 1 else [wanted]


def _ends(name: str, estimate: Estimate, unit: str = "") -> dict[str, NDArray[Any]]:
    return dict(zip((f"{name}{unit}", f"{name}_low{unit}", f"{name}_high{unit}"), estimate, strict=True))


def _rows(kind: type[R], sums: Sums, **columns: NDArray[Any]) -> list[R]:
    fields: dict[str, Any] = {name: sums.labels(name) if name in sums.by else repeat(None) for name in DIMENSIONS}
    for name, column in (columns | {"simulated": sums["simulated"] > 0}).items():
        if column.dtype.kind == "f":
            column = np.where(np.isfinite(column), column.round(6).astype(object), np.array(None))
        fields[name] = column.tolist()
    return list(map(kind, *(fields[name] for name in kind.__struct_fields__)))
