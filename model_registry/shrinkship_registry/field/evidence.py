"""What the guard has seen of each release in each tier: verdicts and timings of trials, with no day and no chip."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, delete, select

from shrinkship_bridge.protocol.report import BUCKETS
from shrinkship_registry.admin.guard import TrialCounts
from shrinkship_registry.field.cells import BUCKET, Tally
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables
from shrinkship_registry.storage.database import add_counts

_VERDICT, _TIME = "verdict:", "time:"


@dataclass(frozen=True)
class Evidence:
    """`times` has, for each speed class, a histogram of the p95 of the trials that passed."""

    counts: TrialCounts
    times: dict[int, NDArray[np.int64]] = field(default_factory=dict)


def add_evidence(connection: Connection, tallies: Sequence[Tally]) -> None:
    """Called in the transaction that adds the reports."""
    added: Counter[tuple[str, int, str, str]] = Counter()
    # A device that keeps failing tries again for weeks. Counting its repeats would make a few devices look like many.
    for tally in (each for each in tallies if each.cell.kind == "trial" and not each.totals["repeats"]):
        key, totals = (tally.cell.model, tally.cell.release, tally.cell.tier), tally.totals
        added.update({(*key, name): total for name, total in totals.items() if name.startswith(_VERDICT)})
        # A device may fail several variants, but passes one: so each timing is one device, on what it goes on to run.
        if totals[f"{_VERDICT}passed"]:
            for name in (each for each in totals if each.startswith(BUCKET)):
                added[*key, f"{_TIME}{tally.speed or 0}:{name.removeprefix(BUCKET)}"] += totals[name]
    add_counts(connection, tables.evidence, added)


def forget_evidence(connection: Connection, model: str, release: int, tier: str) -> None:
    """Called when someone overrules the guard, so that it judges the release on new outcomes."""
    connection.execute(delete(tables.evidence).filter_by(model=model, release=release, tier=tier))


def read_evidence(registry: Registry, model: str, release: int, tier: str) -> Evidence:
    table = tables.evidence
    query = select(table.c.measure, table.c.total).filter_by(model=model, release=release, tier=tier)
    with registry.database.connect() as connection:
        return _parsed(release, ((row.measure, row.total) for row in connection.execute(query)))


def _parsed(release: int, rows: Iterable[tuple[str, int]]) -> Evidence:
    verdicts: Counter[str] = Counter()
    times: dict[int, NDArray[np.int64]] = defaultdict(lambda: np.zeros(BUCKETS, np.int64))
    for measure, total in rows:
        if measure.startswith(_TIME):
            speed, bucket = map(int, measure.removeprefix(_TIME).split(":"))
            times[speed][bucket] = total
        else:
            verdicts[measure.removeprefix(_VERDICT)] = total
    broken = verdicts["wrong_output"] + verdicts["load_failed"]
    return Evidence(
        TrialCounts(release, verdicts.total(), verdicts["passed"], verdicts["crashed"], broken), dict(times)
    )
