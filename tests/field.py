"""Simulated devices' reports, added to a registry as the server would add them."""

from collections import Counter
from datetime import timedelta

import numpy as np

from shrinkship_bridge.protocol.report import SAMPLES, UsageReport, bucket_of
from shrinkship_registry.field import sums
from shrinkship_registry.field.cells import Cell, Tally, usage_totals
from tests.families import CONTRACT


def cell(*, model="m", kind="usage", days_ago=1, release=1, variant="small", tier="entry", chip="common"):
    return Cell(sums.today() - timedelta(days_ago), model, kind, release, variant, tier, chip)


def timings(rng, devices, ms):
    """One row a device. Devices differ by more than their calls do."""
    return ms * rng.lognormal(0, 0.2, (devices, 1)) * rng.lognormal(0, 0.1, (devices, SAMPLES))


def totals_of(samples_ms, **fields):
    about = {"model": "m", "contract": CONTRACT.hash, "release": 1, "variant": "small", "profile": ""}
    report = UsageReport(samples=tuple(map(bucket_of, samples_ms)), **about, **fields)
    return usage_totals(report, CONTRACT.outcomes)


def add_usage(registry, times, where=None, **fields):
    """`times` is a number of devices that take 10 ms, or what `timings` gives."""
    rows = np.full((times, SAMPLES), 10) if isinstance(times, int) else times
    sums.add_tallies(registry, [Tally(where or cell(), totals_of(row, **fields)) for row in rows.tolist()])


def add_trials(registry, count, where, verdict="passed"):
    totals = Counter({"reports": 1, f"verdict:{verdict}": 1})
    sums.add_tallies(registry, [Tally(where._replace(kind="trial"), totals, 10)] * count)
