"""A model with a past: simulated days of reports, and a third release that the guard has stopped in one tier."""

import time
from collections import Counter
from datetime import timedelta

import numpy as np

from shrinkship_bridge.protocol.report import SAMPLES, UsageReport, bucket_of
from shrinkship_registry.field import sums
from shrinkship_registry.field.cells import Cell, Tally, usage_totals
from shrinkship_registry.registry import Registry
from shrinkship_registry.tiers import Tier
from tests.families import CONTRACT, Spec, make_family

TIERS = (
    Tier("entry", min_metric=0.9),
    Tier("mid", min_ram_mb=3000, min_metric=0.93),
    Tier("flagship", min_ram_mb=6000, min_metric=0.95),
)
SPECS = (Spec("small", 32, 0.91, p95_ms=3), Spec("medium", 64, 0.94, p95_ms=4), Spec("large", 128, 0.96, p95_ms=6))
MEDIAN_MS = {"entry": 21, "mid": 13, "flagship": 7}
SECOND_RELEASE_TAKES = 0.75  # of the first one's time


def make_history(server, folder, model, days=8, devices=60):
    """`devices` report each day for each of three chips in each tier. Release 2 takes over from the middle day."""
    rng, registry = np.random.default_rng(0), Registry.open(server.location)

    def cell(kind, release, place, chip):
        return Cell(sums.today(), model, kind, release, SPECS[place].name, TIERS[place].name, f"chip-{place}{chip}")

    def trials(release, place, count, crashed=0):
        for index in range(count):
            verdict = "crashed" if index < crashed else "passed"
            totals = Counter({"reports": 1, f"verdict:{verdict}": 1, "downloads": 1, "full_bytes": 200_000})
            totals["downloaded_bytes"] = 200_000 if release == 1 else 20_000
            yield Tally(cell("trial", release, place, "abc"[index % 3]), totals, speed=10)

    def usage(release, place, chip, count):
        median = MEDIAN_MS[TIERS[place].name] * (SECOND_RELEASE_TAKES if release == 2 else 1)
        for calls in median * rng.lognormal(0, 0.2, (count, 1)) * rng.lognormal(0, 0.2, (count, SAMPLES)):
            about = {"model": model, "contract": CONTRACT.hash, "release": release, "variant": "any", "profile": ""}
            samples, over = tuple(map(bucket_of, calls.tolist())), int((calls > 35).sum())
            report = UsageReport(**about, samples=samples, over_budget=over, outcomes={"accepted": 3})
            yield Tally(cell("usage", release, place, chip), usage_totals(report, CONTRACT.outcomes))

    for age in range(days):
        if age in (0, days // 2):
            family = make_family(folder / f"family-{age}", 1 + bool(age), SPECS, TIERS)
            release = int(server.ship(model, family))
            sums.add_tallies(registry, [each for place in range(3) for each in trials(release, place, 3 * devices)])
        moved = min(devices, max(0, age + 1 - days // 2) * 20)
        counts = {1: devices - moved, 2: moved}
        groups = [(number, place, chip, counts[number]) for number in counts for place in range(3) for chip in "abc"]
        sums.add_tallies(registry, [tally for group in groups for tally in usage(*group)])
        sums.close_simulated_day(registry, sums.today() - timedelta(days - age))

    third = server.publish(model, make_family(folder / "family-last", 3, SPECS, TIERS))
    server.client.rollout(model, third, percent=10, reason="Retrained on this month's data")
    sums.add_tallies(registry, [*trials(3, 0, 90, crashed=21), *trials(3, 1, 140), *trials(3, 2, 210)])
    registry.close()
    deadline = time.monotonic() + 60
    while not server.client.rollouts(model)[0].tiers[0].stopped:
        assert time.monotonic() < deadline, "the guard did not stop a release that crashes"
        time.sleep(0.1)
