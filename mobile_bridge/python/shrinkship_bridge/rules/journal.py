"""`reports.json`: the samples and trial outcomes that wait to be sent, and how they become reports. No I/O."""

import random
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace

from shrinkship_bridge.protocol.basics import FORMAT, Count, Name, Sha256
from shrinkship_bridge.protocol.report import OUTCOME_SAMPLES, SAMPLES, TrialReport, UsageReport, bucket_of
from shrinkship_bridge.rules.state import ModelSet

MAX_WAITING = 16
_BUFFERED = 1024
_random = random.Random()  # not the shared one, whose sequence an app may have seeded and rely on


class Subject(Struct, frozen=True):
    """What a report is about."""

    contract: Sha256
    release: Count
    variant: Name
    stepped_down: bool

    @classmethod
    def of(cls, held: ModelSet) -> "Subject":
        return cls(held.contract, held.release, held.variant, held.stepped_down is not None)


class Draws(Struct, frozen=True):
    """Each value is an independent, uniform draw from the same `count` events."""

    count: Count = 0
    values: tuple[float, ...] = ()

    @classmethod
    def of(cls, events: Sequence[float], size: int) -> "Draws":
        return cls(len(events), tuple(_random.choices(events, k=size)) if events else ())

    def above(self, limit: float | None) -> int:
        return 0 if limit is None else sum(each > limit for each in self.values)

    def merge(self, other: "Draws") -> "Draws":
        if not self.count or len(self.values) != len(other.values):
            return other if other.count else self
        count = self.count + other.count
        pairs = zip(self.values, other.values, strict=True)
        return Draws(count, tuple(mine if _random.random() * count < self.count else its for mine, its in pairs))


class Usage(Struct, frozen=True):
    """One variant's use since `day`, by the device's clock."""

    subject: Subject
    day: int
    times_ms: Draws = Draws()
    outcomes: dict[Name, Draws] = {}

    def merge(self, other: "Usage") -> "Usage":
        merged = {name: self.outcomes.get(name, Draws()).merge(draws) for name, draws in other.outcomes.items()}
        return replace(self, times_ms=self.times_ms.merge(other.times_ms), outcomes=self.outcomes | merged)


class Journal(Struct, frozen=True):
    """A trial's `profile` is filled in when it is sent. `reported_day` is the last day on which usage was sent."""

    trials: tuple[TrialReport, ...] = ()
    usage: tuple[Usage, ...] = ()
    reported_day: int | None = None
    format: int = FORMAT


class Meter:
    """Samples a loaded model's calls in fixed memory. Not thread-safe."""

    def __init__(self, subject: Subject, day: int, ms_per_second: float) -> None:
        self._usage = Usage(subject, day)
        self._ms_per_second = ms_per_second
        self._seconds: list[float] = []

    def add_call(self, seconds: float) -> None:
        self._seconds.append(seconds)
        if len(self._seconds) >= _BUFFERED:
            self.usage()

    def add_outcome(self, name: str, value: bool) -> None:
        self._usage = self._usage.merge(replace(self._usage, times_ms=Draws(), outcomes={name: _outcome(value)}))

    def usage(self) -> Usage:
        drawn = Draws.of(self._seconds, SAMPLES)
        self._seconds.clear()
        times_ms = Draws(drawn.count, tuple(each * self._ms_per_second for each in drawn.values))
        self._usage = replace(self._usage, times_ms=self._usage.times_ms.merge(times_ms))
        return self._usage


def with_trial(journal: Journal, trial: TrialReport) -> Journal:
    return replace(journal, trials=(*journal.trials, trial)[-MAX_WAITING:])


def with_usage(journal: Journal, usage: Usage, today: int) -> Journal:
    """A variant has one running total, so that it gets at most one report a day however many processes use it."""
    if earlier := next((each for each in journal.usage if each.subject == usage.subject), None):
        usage = earlier.merge(usage)
    elif journal.reported_day == today:
        usage = replace(usage, day=today)
    others = (each for each in journal.usage if each is not earlier)
    return replace(journal, usage=(*others, usage)[-MAX_WAITING:])


def with_unsent(journal: Journal, unsent: Journal) -> Journal:
    """Put back what the server did not take. Newer use joins its variant's total, which stays one report."""
    totals = {each.subject: each for each in unsent.usage}
    for each in journal.usage:
        totals[each.subject] = totals[each.subject].merge(each) if each.subject in totals else each
    trials = (*unsent.trials, *journal.trials)
    return replace(journal, trials=trials[-MAX_WAITING:], usage=tuple(totals.values())[-MAX_WAITING:])


def close_days(journal: Journal, today: int) -> tuple[Journal, list[Usage]]:
    """Take out the usage that began on another day than today."""
    closed = [each for each in journal.usage if each.day != today]
    if not closed:
        return journal, []
    journal = replace(journal, usage=tuple(each for each in journal.usage if each.day == today), reported_day=today)
    return journal, [each for each in closed if len(each.times_ms.values) == SAMPLES]


def usage_report(usage: Usage, model: str, profile: str, max_p95_ms: float | None) -> UsageReport:
    return UsageReport(
        **asdict(usage.subject),
        model=model,
        profile=profile,
        samples=tuple(sorted(map(bucket_of, usage.times_ms.values))),
        over_budget=usage.times_ms.above(max_p95_ms),
        outcomes={name: int(sum(draws.values)) for name, draws in sorted(usage.outcomes.items())},
    )


def _outcome(value: bool) -> Draws:
    return Draws.of([float(bool(value))], OUTCOME_SAMPLES)
