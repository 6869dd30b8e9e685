"""How long the analysts' views and a batch of reports take, with the sums of a large simulated fleet.

    python -m benchmarks.analytics [--home DIR] [--devices 1000000] [--days 90]

A home that is already filled is used as it is. Views are timed through the Flask app, with their JSON.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from functools import cache
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.percentiles import report_of
from shrinkship_bridge.protocol.signatures import sign
from shrinkship_registry import publishing
from shrinkship_registry.admin.releases import Draft, Publication
from shrinkship_registry.field import sums
from shrinkship_registry.field.cells import Cell, Tally, Totals, usage_totals
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import newest_contracts
from shrinkship_registry.tiers import Tier
from shrinkship_registry.tokens import adopt_admin_token
from shrinkship_server.app import create_app
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.processes.admin_token import admin_token
from tests.families import Spec, make_family

MODEL = "fleet"
CHIPS, RELEASE_DAYS = 500, 14
TIERS = (
    Tier("entry", min_metric=0.9),
    Tier("mid", min_ram_mb=4000, min_metric=0.93),
    Tier("flagship", min_ram_mb=8000, min_metric=0.95),
)
SPECS = (Spec("small", 32, 0.91, p95_ms=8), Spec("medium", 64, 0.94, p95_ms=11), Spec("large", 128, 0.96, p95_ms=15))
POOL = 200


def publish(registry: Registry, model: str, number: int, specs: Sequence[Spec], tiers: Sequence[Tier]) -> None:
    """A release of tiny files, signed with a key that nobody keeps."""
    with tempfile.TemporaryDirectory() as folder:
        family = make_family(Path(folder), number, specs, tiers)
        for path in family.paths.values():
            registry.private.put_bytes(path.read_bytes())
    manifest = sign(family.record.manifest(model, number, 0), [ec.generate_private_key(ec.SECP256R1())])
    publishing.publish(registry, model, Publication(Draft(family.record, new_key=True), manifest), "benchmark")


def fill(registry: Registry, devices: int = 1_000_000, days: int = 90) -> None:
    """Publish a release of `MODEL` every two weeks, and file the fleet's daily sums up to yesterday.

    Every chip is in every tier. Each day goes through the open day's tables and is closed as a simulated one.
    """
    for number in range(1, math.ceil(days / RELEASE_DAYS) + 1):
        publish(registry, MODEL, number, SPECS, TIERS)
    for age in range(days):
        sums.add_tallies(registry, list(_day(sums.today(), age, devices)))
        sums.close_simulated_day(registry, sums.today() - timedelta(days - age))


def _adopted(release: int, age: int) -> float:
    """The share of devices on this release or a later one. Stragglers keep three releases in use."""
    return 1.0 if release == 1 else max(0.0, 1 - math.exp(-(age + 1 - (release - 1) * RELEASE_DAYS) / 5))


def _day(day: date, age: int, devices: int) -> Iterator[Tally]:
    popularity = 1 / np.sqrt(np.arange(1, CHIPS + 1))
    for release in range(1, age // RELEASE_DAYS + 2):
        using = _adopted(release, age) - _adopted(release + 1, age)
        trying = _adopted(release, age) - _adopted(release, age - 1)
        for chip, size in enumerate((devices * popularity / popularity.sum() / len(TIERS)).tolist()):
            for place, (tier, spec) in enumerate(zip(TIERS, SPECS, strict=True)):
                cell = Cell(day, MODEL, "usage", release, spec.name, tier.name, f"chip-{chip:03}")
                if reports := round(size * using):
                    yield Tally(cell, usage_of(chip % 12 + 3 * place + release % 2, reports))
                if trials := round(size * trying):
                    slow = trials // 50
                    totals = Counter({"reports": trials, "verdict:passed": trials - slow, "verdict:slow": slow})
                    totals.update(downloads=trials, full_bytes=trials * 30_000, downloaded_bytes=trials * 4_000)
                    yield Tally(cell._replace(kind="trial"), totals)


@cache
def _pool(slowness: int) -> list[Totals]:
    rng = np.random.default_rng(slowness)
    calls = rng.lognormal(1.5 + slowness / 10, 0.25, (POOL, 1)) * rng.lognormal(0, 0.25, (POOL, 40))
    totals = [usage_totals(report_of(each, 40), ()) for each in calls.tolist()]
    for each, true in zip(totals, rng.binomial(4, 0.8, POOL).tolist(), strict=True):
        each.update({"true:accepted": true, "drawn:accepted": 4, "squares:accepted": true**2})
    return totals


@cache
def usage_of(slowness: int, reports: int) -> Totals:
    """The sums of that many reports, taken in turn from a pool of real ones."""
    rounds, rest = divmod(reports, POOL)
    if rounds and reports != POOL:
        whole = Counter({name: total * rounds for name, total in usage_of(slowness, POOL).items()})
        return whole + usage_of(slowness, rest)
    return usage_of(slowness, reports - 1) + _pool(slowness)[reports - 1] if reports else Counter()


def queries(days: int) -> list[str]:
    last = math.ceil(days / RELEASE_DAYS)
    return [
        "filters",
        "latency?by=tier&by=variant",
        "latency?by=day&by=release&by=tier&by=variant",
        "latency?by=day&chip=chip-007",
        "latency?by=chip",
        f"latency?by=chip&tier=mid&release={last}&days=45",
        "latency?by=chip&by=release&by=tier&by=variant",
        "latency?by=chip&by=day&by=release&by=tier&by=variant&days=5",
        "histogram?by=release",
        "histogram?by=chip",
        "adoption?by=day&by=tier",
        "trials?by=chip",
        "outcomes?by=chip",
        "savings?by=release",
        "lab?by=chip",
        f"compare?base={last - 1}&candidate={last}",
        f"compare?base={last - 1}&candidate={last}&by=chip",
    ]


def time_views(registry: Registry, token: str, days: int) -> None:
    http = create_app(registry, Catalogue(registry)).test_client()
    headers = {"Authorization": f"Bearer {token}"}
    print("| Query | Rows | Median of 7, ms | CPU, ms |\n|---|---|---|---|")
    for query in queries(days):
        times = []
        for _ in range(7):
            start, used = time.perf_counter(), time.thread_time()
            response = http.get(f"/v1/admin/models/{MODEL}/{query}", headers=headers, buffered=True)
            times.append((time.perf_counter() - start, time.thread_time() - used))
        assert response.status_code == 200, response.text
        wall, cpu = (1000 * statistics.median(each) for each in zip(*times, strict=True))
        print(f"| `{query}` | {len(response.json)} | {wall:.0f} | {cpu:.0f} |", flush=True)


def time_batches(registry: Registry, devices: int, size: int = 300) -> None:
    """Into an open day that is already full, with nearly every report in a cell of its own. Then that day is closed."""
    day, rng = sums.today(), np.random.default_rng(0)
    full = [each for each in _day(day, 2 * RELEASE_DAYS + 3, devices) if each.cell.kind == "usage"]
    sums.add_tallies(registry, full)
    times = []
    for _ in range(21):
        batch = [Tally(full[each].cell, _pool(each % 12)[each % POOL]) for each in rng.integers(len(full), size=size)]
        start = time.perf_counter()
        sums.add_tallies(registry, batch)
        times.append(time.perf_counter() - start)
    median = statistics.median(times)
    print(f"\nA durable batch of {size} reports: {1000 * median:.1f} ms ({size / median:,.0f} reports a second)")
    start = time.perf_counter()
    sums.close_simulated_day(registry)
    print(f"Closing a day: {time.perf_counter() - start:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path)
    parser.add_argument("--devices", type=int, default=1_000_000)
    parser.add_argument("--days", type=int, default=90)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        home = arguments.home or Path(folder, "views")
        registry = Registry.open(home)
        if MODEL not in newest_contracts(registry):
            fill(registry, arguments.devices, arguments.days)
        adopt_admin_token(registry, admin_token(home))
        print(f"The database has {(home / 'registry.db').stat().st_size / 1e6:.0f} MB\n")
        time_views(registry, admin_token(home), arguments.days)
        time_batches(Registry.open(Path(folder, "batches")), arguments.devices)


if __name__ == "__main__":
    main()
