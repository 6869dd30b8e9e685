"""The views of field figures. Each adds up whole cells of closed days, and reads nothing else that devices sent."""

from collections.abc import Collection
from datetime import date
from itertools import repeat
from typing import Any, get_args

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.report import OUTCOME_SAMPLES, SAMPLES, Verdict, bucket_ms
from shrinkship_registry.admin.analytics import (
    DIMENSIONS,
    RARE_CHIPS,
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
    SavingsRow,
    TrialRow,
    split_by,
)
from shrinkship_registry.field.cells import BUCKET, DRAWN, PAIRS, SQUARES, TRUE, bucket_measure
from shrinkship_registry.field.comparison import PERCENTS, match
from shrinkship_registry.field.intervals import Curves, Estimate, buckets_of, ratio_of, share_of
from shrinkship_registry.field.packed_cells import Sums
from shrinkship_registry.field.reading import R, chips_a_day_at_a_time, read, read_withheld
from shrinkship_registry.field.rollups import read_chips
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import read_numbered, read_release

MAX_HISTOGRAMS = 1000


def filter_values(registry: Registry, model: str) -> FilterValues:
    """The values that each filter can take."""
    by: tuple[Dimension, ...] = ("tier", "variant", "release", "day")
    found = [read(registry, model, kind, Filters(), by) for kind in ("usage", "trial")]
    tiers, variants, releases, days = (
        tuple(sorted({value for sums in found for value in sums.labels(name)})) for name in by
    )
    with registry.database.connect() as connection:
        chips = tuple(read_chips(connection, model))
    withheld = (tuple(sorted(read_withheld(registry, model, kind, FieldQuery()))) for kind in ("trial", "usage"))
    return FilterValues(tiers, variants, releases, chips, days, *withheld)


@chips_a_day_at_a_time("usage")
def latency(registry: Registry, model: str, query: FieldQuery) -> list[LatencyRow]:
    """Percentiles, and the shares over budget and stepped down. Devices weigh equally, not calls."""
    measures = (BUCKET, PAIRS, "over_budget", "stepped_down")
    sums = read(registry, model, "usage", query, split_by(LatencyRow, query), measures)
    if not sums.keys:
        return []
    curves, reports = Curves.of(sums), sums["reports"]
    columns = _ends("over_budget", share_of(sums["over_budget"], sums["over_budget_squares"], reports, SAMPLES))
    for percent in (50, 95, 99):
        columns |= _ends(f"p{percent}", curves.percentile(percent), "_ms")
    withheld = read_withheld(registry, model, "usage", query)
    return _rows(LatencyRow, sums, withheld, reports=reports, stepped_down=sums["stepped_down"] / reports, **columns)


@chips_a_day_at_a_time("usage")
def histogram(registry: Registry, model: str, query: FieldQuery) -> list[HistogramRow]:
    """The distribution of latency, bucket by bucket."""
    sums = read(registry, model, "usage", query, split_by(HistogramRow, query), (BUCKET,))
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
    columns = {"from_ms": edges[places], "to_ms": edges[places + 1], "samples": samples, "share": share}
    return _rows(HistogramRow, keys, read_withheld(registry, model, "usage", query), **columns)


@chips_a_day_at_a_time("usage")
def adoption(registry: Registry, model: str, query: FieldQuery) -> list[AdoptionRow]:
    """Each release's share of the usage reports."""
    by = split_by(AdoptionRow, query)
    sums = read(registry, model, "usage", replace(query, release=None), by)
    _, group = sums.groups([name for name in by if name not in ("release", "variant")])
    share = sums["reports"] / np.bincount(group, sums["reports"])[group]
    withheld = read_withheld(registry, model, "usage", query)
    rows = _rows(AdoptionRow, sums, withheld, reports=sums["reports"], share=share)
    return [row for row in rows if query.release in (None, row.release)]


@chips_a_day_at_a_time("trial")
def trials(registry: Registry, model: str, query: FieldQuery) -> list[TrialRow]:
    """Trials on devices, by verdict."""
    sums = read(registry, model, "trial", query, split_by(TrialRow, query), ("verdict:",))
    verdicts = {verdict: sums[f"verdict:{verdict}"] for verdict in get_args(Verdict)}
    failed = sums["reports"] - verdicts["passed"]
    columns = verdicts | _ends("failed", share_of(failed, failed, sums["reports"], 1))
    return _rows(TrialRow, sums, read_withheld(registry, model, "trial", query), trials=sums["reports"], **columns)


@chips_a_day_at_a_time("usage")
def outcomes(registry: Registry, model: str, query: FieldQuery) -> list[OutcomeRow]:
    """How often each outcome that the app records was true."""
    every = read(registry, model, "usage", query, split_by(OutcomeRow, query), (TRUE, DRAWN, SQUARES))
    rows, withheld = [], read_withheld(registry, model, "outcome", query)
    for name in [each.removeprefix(DRAWN) for each in every.measures if each.startswith(DRAWN)]:
        sums = every.take(np.flatnonzero(every[DRAWN + name]))
        reports = sums[DRAWN + name] // OUTCOME_SAMPLES
        rate = share_of(sums[TRUE + name], sums[SQUARES + name], reports, OUTCOME_SAMPLES)
        columns = {"outcome": np.full(len(reports), name), "reports": reports, **_ends("rate", rate)}
        rows += _rows(OutcomeRow, sums, withheld, **columns)
    return rows


@chips_a_day_at_a_time("trial")
def savings(registry: Registry, model: str, query: FieldQuery) -> list[SavingsRow]:
    """What devices fetched, against full downloads. The saving is negative if they fetched more."""
    measures = ("downloads", "downloaded_bytes", "full_bytes")
    sums = read(registry, model, "trial", query, split_by(SavingsRow, query), measures)
    sums = sums.take(np.flatnonzero(sums["full_bytes"]))
    saved = sums["full_bytes"] - sums["downloaded_bytes"]
    columns = {name: sums[name] for name in measures} | {"saved_bytes": saved, "saved": saved / sums["full_bytes"]}
    return _rows(SavingsRow, sums, read_withheld(registry, model, "trial", query), **columns)


@chips_a_day_at_a_time("usage")
def lab(registry: Registry, model: str, query: FieldQuery) -> list[LabRow]:
    """Each variant's timing in the lab, against the field."""
    sums = read(registry, model, "usage", query, split_by(LabRow, query), (BUCKET, PAIRS))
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
    return _rows(LabRow, sums, read_withheld(registry, model, "usage", query), reports=sums["reports"], **columns)


def compare(registry: Registry, model: str, query: CompareQuery) -> list[CompareRow]:
    """Two releases' latency on the same mix of tiers and chips.

    Rows that are slower come first, and those that cannot be compared last. Then the largest rise in p50 or p95 leads.
    """
    if query.base == query.candidate:
        raise InputError(f"give two different releases to compare, not {query.base} twice")
    for number in (query.base, query.candidate):
        read_release(registry, model, number)
    cells = read(registry, model, "usage", query, ("release", "variant", "tier", "chip"), (BUCKET, PAIRS, "days"))
    found = match(cells, query.base, query.candidate, split_by(CompareRow, query)) if cells.keys else None
    if found is None:
        return []
    columns: dict[str, NDArray[Any]] = {
        "change": np.array(found.changes()),
        "base_reports": found.base_reports.astype(np.int64),
        "candidate_reports": found.candidate_reports.astype(np.int64),
        "matched": found.matched,
        "cannot_compare": np.array([None if share else RARE_CHIPS for share in found.matched]),
    }
    for percent in PERCENTS:
        base, candidate = found.base.percentile(percent), found.candidate.percentile(percent)
        ratio = ratio_of(candidate, base)
        columns |= {f"base_p{percent}_ms": base.value, f"candidate_p{percent}_ms": candidate.value}
        columns |= _ends(f"p{percent}_ratio", ratio._replace(low=np.where(ratio.low > 0, ratio.low, np.nan)))
    rows = _rows(CompareRow, found.groups, read_withheld(registry, model, "usage", query), **columns)
    return sorted(
        rows, key=lambda row: (row.change != "slower", bool(row.cannot_compare), -max(row.p50_ratio, row.p95_ratio))
    )


def _ends(name: str, estimate: Estimate, unit: str = "") -> dict[str, NDArray[Any]]:
    return dict(zip((f"{name}{unit}", f"{name}_low{unit}", f"{name}_high{unit}"), estimate, strict=True))


def _rows(kind: type[R], sums: Sums, withheld: Collection[date], **columns: NDArray[Any]) -> list[R]:
    fields: dict[str, Any] = {name: sums.labels(name) if name in sums.by else repeat(None) for name in DIMENSIONS}
    fields["withheld"] = [day in withheld for day in fields["day"]] if "day" in sums.by else repeat(bool(withheld))
    for name, column in (columns | {"simulated": sums["simulated"] > 0}).items():
        if column.dtype.kind == "f":
            column = np.where(np.isfinite(column), column.round(6).astype(object), np.array(None))
        fields[name] = column.tolist()
    return list(map(kind, *(fields[name] for name in kind.__struct_fields__)))
