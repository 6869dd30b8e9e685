"""A family's figures as people read them, for the report and the dashboard. Every string here is plain text."""

from collections.abc import Sequence
from typing import NamedTuple

from shrinkship_registry.records import FamilyRecord, Score, Stage, VariantRecord

MISSING = "-"
STAGE_COLUMNS = ("File", "Download", "Memory", "p50", "p95", "Parameters", "MACs", "Delegated")


class StageRow(NamedTuple):
    """`cells` follow STAGE_COLUMNS."""

    name: str
    detail: str
    metric: str
    interval: str
    cells: tuple[str, ...]


def stage_rows(record: FamilyRecord, variant: VariantRecord) -> list[StageRow]:
    """The teacher, if the family has one, and then each stage of the variant."""
    return [_row(stage) for stage in (*([record.teacher.stage] if record.teacher else []), *variant.stages)]


def score_of(variant: VariantRecord) -> Score:
    """The variant's metric on `val`, with the interval of its last stage."""
    value = variant.signed.metric
    last = variant.stages[-1].score if variant.stages else Score(value, value, value)
    return Score(value, min(last.low, value), max(last.high, value))


def metric(value: float | None) -> str:
    return MISSING if value is None else f"{value:.4f}"


def interval(score: Score) -> str:
    return f"{metric(score.low)} to {metric(score.high)}"


def size(value: float | None) -> str:
    return _scaled(value, (" B", " kB", " MB", " GB"))


def count(value: float | None) -> str:
    return _scaled(value, ("", " k", " M", " G"))


def milliseconds(value: float | None) -> str:
    return MISSING if value is None else f"{_rounded(value):,g} ms"


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{_rounded(100 * share):,g}%"


def _scaled(value: float | None, units: Sequence[str]) -> str:
    if value is None:
        return MISSING
    value = _rounded(value)
    power = sum(abs(value) >= 1000**each for each in range(1, len(units)))
    return f"{value / 1000**power:,g}{units[power]}"


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _row(stage: Stage) -> StageRow:
    cells = (
        *map(size, (stage.size_bytes, stage.download_bytes, stage.peak_memory_bytes)),
        *map(milliseconds, (stage.p50_ms, stage.p95_ms)),
        *map(count, (stage.parameters, stage.macs)),
        MISSING if stage.delegated is None else f"{stage.delegated:.0%}",
    )
    return StageRow(stage.name, stage.detail, metric(stage.score.value), interval(stage.score), cells)
