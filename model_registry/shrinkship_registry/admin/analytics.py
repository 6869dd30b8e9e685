"""Queries and rows of field figures. Shares run from 0 to 1, and `low` and `high` are the ends of a 95% interval."""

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
    """Which reports a view counts. A field that is None keeps all.

    Attributes:
        tier: A tier's name.
        variant: A variant's name.
        chip: A chip's name.
        since: The first UTC day.
        until: The last UTC day.
        days: Without `since`, this many days, up to `until` or yesterday.

    Raises:
        ValueError: If `since` is after `until`.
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
        """The first and the last day that are kept, with `date.min` or `date.max` for an open end."""
        if self.since or not self.days:
            return self.since or date.min, self.until or date.max
        last = min(self.until or date.max, today - timedelta(1))
        return date.fromordinal(max(last.toordinal() + 1 - self.days, 1)), self.until or date.max


class FieldQuery(Filters, frozen=True, kw_only=True):
    """The `Filters` of a view, with the dimensions to split its rows `by`, and one `release` to keep."""

    by: tuple[Dimension, ...] = ()
    release: Number | None = None


class CompareQuery(Filters, frozen=True, kw_only=True):
    """The `Filters` of a comparison of the release `candidate` with `base`, and the dimensions to split it `by`."""

    base: Number
    candidate: Number
    by: tuple[CompareDimension, ...] = ()


class FilterValues(Struct, frozen=True):
    """The values that have figures in closed days, each in order.

    Attributes:
        tiers: The tiers' names.
        variants: The variants' names.
        releases: The releases' numbers.
        chips: The chips' names.
        days: The days.
        withheld_trials: The days on which some trials may be withheld for privacy.
        withheld_usage: The days on which some usage reports may be.
    """

    tiers: tuple[str, ...]
    variants: tuple[str, ...]
    releases: tuple[int, ...]
    chips: tuple[str, ...]
    days: tuple[date, ...]
    withheld_trials: tuple[date, ...]
    withheld_usage: tuple[date, ...]


class Row(Struct, frozen=True, gc=False):
    """The fields that the rows of every view have. A dimension that the rows are not split by is None.

    Attributes:
        tier: The tier's name.
        variant: The variant's name.
        release: The release's number.
        chip: The chip's name, or "other" for the rare chips together.
        day: The UTC day.
        simulated: Whether some of its reports are of a simulated day.
        withheld: Whether it may lack reports, because some of its days had groups that were too small to show.
    """

    tier: str | None
    variant: str | None
    release: int | None
    chip: str | None
    day: date | None
    simulated: bool
    withheld: bool


class LatencyRow(Row, frozen=True):
    """Latency percentiles, in which each usage report counts once.

    `p50_ms`, `p95_ms`, `p99_ms` and `over_budget` each have a `low` and a `high` field. A percentile's high end is None
    where there are too few reports to give one.

    Attributes:
        reports: The number of usage reports.
        over_budget: The share of samples that missed their device's latency budget.
        stepped_down: The share of reports from devices that run a lower tier's variant.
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
    """One latency bucket that is not empty.

    Attributes:
        from_ms: The bucket's lower edge.
        to_ms: Its upper edge.
        samples: The timed calls in it.
        share: Their share of the samples in this histogram.
    """

    from_ms: float
    to_ms: float
    samples: int
    share: float


class AdoptionRow(Row, frozen=True):
    """How much a release is used.

    Attributes:
        reports: Its usage reports.
        share: Their share of the usage reports of all releases, within the row's tier, chip and day and the other
            filters.
    """

    reports: int
    share: float


class TrialRow(Row, frozen=True):
    """Counts of trials on devices, by verdict.

    Attributes:
        trials: All of them.
        passed: Those that passed.
        slow: Those that missed the latency budget.
        memory: Those that missed the memory budget.
        wrong_output: Those that gave a wrong output.
        load_failed: Those in which the file did not load.
        crashed: Those that crashed the app.
        failed: The share that did not pass, with its interval in `failed_low` and `failed_high`.
    """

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
    """How often an outcome that the app records was true.

    Attributes:
        outcome: The outcome's name.
        reports: The usage reports that recorded it.
        rate: The share of samples in which it was true, with its interval in `rate_low` and `rate_high`.
    """

    outcome: str
    reports: int
    rate: float
    rate_low: float
    rate_high: float


class SavingsRow(Row, frozen=True):
    """What devices fetched, against what they would have fetched without patches.

    Attributes:
        downloads: The trials that reported a download.
        downloaded_bytes: What they fetched: check-ins, manifests, patches and assets.
        full_bytes: The least that they would have fetched without patches.
        saved_bytes: The difference, which is negative if they fetched more.
        saved: That difference as a share of `full_bytes`.
    """

    downloads: int
    downloaded_bytes: int
    full_bytes: int
    saved_bytes: int
    saved: float


class LabRow(Row, frozen=True):
    """A variant's latency in the field, against that on the machine that made it.

    Attributes:
        reports: The number of usage reports.
        lab_p50_ms: The median when it was made.
        p50_ms: The median in the field.
        p50_ratio: The field's over the lab's, or None without a lab time.
        lab_p95_ms: The 95th percentile when it was made.
        p95_ms: The 95th percentile in the field.
        p95_ratio: The field's over the lab's, or None without a lab time.
    """

    reports: int
    lab_p50_ms: float
    p50_ms: float
    p50_ratio: float | None
    lab_p95_ms: float
    p95_ms: float
    p95_ratio: float | None


class CompareRow(Row, frozen=True):
    """Two releases' latency on the same mix of tiers and chips.

    `p50_ratio` and `p95_ratio` are the candidate's percentile over the base's. An end of their intervals is None where
    there are too few reports to give one.

    Attributes:
        change: Whether the candidate is "slower" or "faster", or that is "unclear". It is corrected for the number of
            rows, which the intervals are not.
        base_reports: The base release's usage reports.
        candidate_reports: The candidate's.
        matched: The share of the candidate's reports that come from named chips on which the base has reports too.
        cannot_compare: If not None, why the figures are of different devices. The ratios then say nothing about the
            releases, and `change` is "unclear".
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
