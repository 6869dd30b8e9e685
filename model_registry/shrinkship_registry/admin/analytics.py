"""Field figures, on the wire. Shares run from 0 to 1, and `low` and `high` are the ends of a 95% interval."""

from datetime import date, timedelta
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from shrinkship_bridge.protocol.basics import Name, matching
from shrinkship_registry.admin.common import Number

Dimension = Literal["tier", "variant", "release", "chip", "day"]
DIMENSIONS: tuple[Dimension, ...] = get_args(Dimension)
CompareDimension = Literal["tier", "variant", "chip"]
_CHIP_RULE = "a chip's name such as sm8550: up to 64 ASCII letters, digits, '_' and '-'"
Chip = Annotated[str, matching(r"^[A-Za-z0-9_][A-Za-z0-9_-]{0,63}$(?!\n)", _CHIP_RULE)]
Change = Literal["slower", "faster", "unclear"]

WEIGHING = "Percentiles weigh devices equally, not calls: each daily report counts once."
WITHHOLDING = (
    "For privacy, a chip with under 20 reports for a day, release, variant and tier is counted as the chip 'other', "
    "and an 'other' with under 20 is in no figure."
)
SAVING = (
    "Downloaded bytes are all that devices fetched for a release: check-ins, manifests, patches and assets. "
    "The saving is against the least that they would have fetched without patches, and can be negative."
)
RARE_CHIPS = (
    "only rare chips ran both releases here. Those are counted together, as the chip 'other', "
    "and may be different chips for each release"
)


class Filters(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`since` and `until` are UTC days, both included. Without `since`, `days` keeps that many days, up to `until` or
    yesterday.
    """

    tier: Name | None = None
    variant: Name | None = None
    chip: Chip | None = None
    since: date | None = None
    until: date | None = None
    days: Annotated[int, Meta(ge=1, le=36_500)] | None = None

    def __post_init__(self) -> None:
        if self.since and self.until and self.since > self.until:
            raise ValueError(f"the range from {self.since} to {self.until} is empty: its first day is after its last")

    def period(self, today: date) -> tuple[date, date]:
        """The first and the last day."""
        if self.since or not self.days:
            return self.since or date.min, self.until or date.max
        last = min(self.until or date.max, today - timedelta(1))
        return date.fromordinal(max(last.toordinal() + 1 - self.days, 1)), self.until or date.max


class FieldQuery(Filters, frozen=True, kw_only=True):
    by: tuple[Dimension, ...] = ()
    release: Number | None = None


class CompareQuery(Filters, frozen=True, kw_only=True):
    base: Number
    candidate: Number
    by: tuple[CompareDimension, ...] = ()


class FilterValues(Struct, frozen=True):
    """What the closed days hold, in order, and the days on which some trials or usage reports may be withheld."""

    tiers: tuple[str, ...]
    variants: tuple[str, ...]
    releases: tuple[int, ...]
    chips: tuple[str, ...]
    days: tuple[date, ...]
    withheld_trials: tuple[date, ...]
    withheld_usage: tuple[date, ...]


class Row(Struct, frozen=True, gc=False):
    """A dimension that the rows are not split by is None. `simulated` says that some reports are of a simulated day.

    `withheld` says that the row may lack reports, as some of its days had groups that were too small to show.
    """

    tier: str | None
    variant: str | None
    release: int | None
    chip: str | None
    day: date | None
    simulated: bool
    withheld: bool


class LatencyRow(Row, frozen=True):
    """An upper end is None where there are too few reports to give one.

    `over_budget` is the share of samples that missed their device's latency budget, and `stepped_down` the share of
    reports from devices that run a lower tier's variant.
    """

    reports: int
    p50_ms: float
    p50_low_ms: float
    p50_high_ms: float | None
    p95_ms: float
    p95_low_ms: float
    p95_high_ms: float | None
    p99_ms: float
    p99_low_ms: float
    p99_high_ms: float | None
    over_budget: float
    over_budget_low: float
    over_budget_high: float
    stepped_down: float


class HistogramRow(Row, frozen=True):
    """One bucket that is not empty, and its share of the samples."""

    from_ms: float
    to_ms: float
    samples: int
    share: float


class AdoptionRow(Row, frozen=True):
    """`share` is of the usage reports with the same tier, chip and day. Only the release filter leaves that whole."""

    reports: int
    share: float


class TrialRow(Row, frozen=True):
    """Trials by verdict. `failed` is the share that did not pass."""

    trials: int
    passed: int
    slow: int
    memory: int
    wrong_output: int
    load_failed: int
    crashed: int
    failed: float
    failed_low: float
    failed_high: float


class OutcomeRow(Row, frozen=True):
    """How often an outcome that the app records was true."""

    outcome: str
    reports: int
    rate: float
    rate_low: float
    rate_high: float


class SavingsRow(Row, frozen=True):
    """What the variants' files cost, against what full downloads would have. `saved` is a share of `full_bytes`."""

    downloads: int
    downloaded_bytes: int
    full_bytes: int
    saved_bytes: int
    saved: float


class LabRow(Row, frozen=True):
    """A variant's timing when it was made, and in the field. A ratio is field over lab, and None without a lab time."""

    reports: int
    lab_p50_ms: float
    p50_ms: float
    p50_ratio: float | None
    lab_p95_ms: float
    p95_ms: float
    p95_ratio: float | None


class CompareRow(Row, frozen=True):
    """Two releases on the same mix of tiers and chips. A ratio is candidate over base.

    `matched` is the share of the candidate's reports that come from named chips on which the base has reports too.
    `change` allows for the number of rows, which the intervals do not. Where `cannot_compare` gives a reason, the
    figures are of different devices, so the ratios say nothing about the releases and `change` is "unclear".
    """

    change: Change
    base_reports: int
    candidate_reports: int
    matched: float
    base_p50_ms: float
    candidate_p50_ms: float
    p50_ratio: float
    p50_ratio_low: float | None
    p50_ratio_high: float | None
    base_p95_ms: float
    candidate_p95_ms: float
    p95_ratio: float
    p95_ratio_low: float | None
    p95_ratio_high: float | None
    cannot_compare: str | None


VIEWS: dict[str, type[Row]] = {
    "latency": LatencyRow,
    "histogram": HistogramRow,
    "adoption": AdoptionRow,
    "trials": TrialRow,
    "outcomes": OutcomeRow,
    "savings": SavingsRow,
    "lab": LabRow,
    "compare": CompareRow,
}
_ALWAYS_BY: dict[type[Row], tuple[Dimension, ...]] = {AdoptionRow: ("release",), LabRow: ("release", "variant")}


def split_by(kind: type[Row], query: FieldQuery | CompareQuery) -> tuple[Dimension, ...]:
    """The dimensions of a view's rows, in the order that they are sorted by."""
    return tuple(dict.fromkeys((*query.by, *_ALWAYS_BY.get(kind, ()))))


def columns_of(kind: type[Row], query: FieldQuery | CompareQuery) -> list[str]:
    """The fields that a table of the view shows."""
    return [*split_by(kind, query), *kind.__struct_fields__[len(Row.__struct_fields__) :], "simulated", "withheld"]
