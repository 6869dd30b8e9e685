"""What `benchmarks.features` times: a registry with a past, large model files and a device list. All are simulated."""

import csv
import random
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from benchmarks.analytics import publish, usage_of
from shrinkship.family import Family
from shrinkship_registry import rollouts
from shrinkship_registry.admin.rollouts import ChangeRequest, RollOut
from shrinkship_registry.field import sums
from shrinkship_registry.field.cells import Cell, Tally
from shrinkship_registry.registry import Registry
from shrinkship_registry.tiers import Tier
from tests.families import Spec, make_family

MODEL = "past"
CHIPS, DAYS, REPORTS_A_CELL = 50, 14, 300
SPECS = (Spec("small", 32, 0.91, p95_ms=8), Spec("large", 128, 0.96, p95_ms=15))
_BYTES_A_UNIT = 4 * (64 + 10)  # of the hidden layer


class Size(NamedTuple):
    """Reports grow with the tiers, as every chip is in every tier."""

    model_mb: int = 2
    releases: int = 20
    tiers: int = 3
    phone_models: int = 2000

    def times(self, factor: int) -> "Size":
        return Size(*(factor * each for each in self))


def make_past(home: Path, size: Size) -> None:
    """Each release goes to 10% and then to every device, but the last stays a candidate. The last two have reports."""
    registry = Registry.open(home)
    tiers = [
        Tier(f"tier-{place}", 3000 * (place % 3), place // 3, min_metric=0.9 + 0.05 * place / size.tiers)
        for place in range(size.tiers)
    ]
    for number in range(1, size.releases + 1):
        publish(registry, MODEL, number, SPECS, tiers)
        for percent in (10, 100) if number < size.releases else (10,):
            rollouts.apply(registry, MODEL, ChangeRequest(RollOut(number, percent=percent)), "benchmark")
    for age in range(DAYS):
        sums.add_tallies(registry, list(_day(tiers, size.releases, trials=age == 0)))
        sums.close_simulated_day(registry, sums.today() - timedelta(DAYS - age))
    registry.close()


def _day(tiers: list[Tier], newest: int, trials: bool) -> Iterator[Tally]:
    passed = Counter({"reports": 50, "verdict:passed": 50, "bucket:90": 50})
    passed.update(downloads=50, full_bytes=50 * 30_000, downloaded_bytes=50 * 4000)
    for release in (newest - 1, newest):
        for place, tier in enumerate(tiers):
            for chip in range(CHIPS):
                cell = Cell(sums.today(), MODEL, "usage", release, SPECS[place % 2].name, tier.name, f"chip-{chip}")
                yield Tally(cell, usage_of(chip % 12, REPORTS_A_CELL))
                if trials:
                    yield Tally(cell._replace(kind="trial"), passed, place % 20)


def large_family(folder: Path, size: Size, version: int) -> Family:
    """One float32 variant, saved in `folder`. Every weight differs a little between versions, as after a fine-tune."""
    spec = Spec("only", size.model_mb * 10**6 // _BYTES_A_UNIT, 0.96, drift=0.001)
    family = make_family(folder.with_suffix(".files"), version, [spec])
    family.save(folder)
    return family


def write_export(path: Path, size: Size) -> Path:
    """A Play Console device export."""
    rng = random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        names = ["Brand", "Device", "Model Name", "Form Factor"]
        writer.writerow([*names, "RAM (TotalMem)", "System on Chip", "ABIs", "Android SDK Versions"])
        for index in range(size.phone_models):
            ram_mb, chip = rng.choice((1900, 2800, 3700, 5600, 7500)), rng.randrange(size.phone_models // 40)
            facts = [f"{ram_mb}MB", f"Maker C{chip}", "arm64-v8a", rng.randrange(28, 36)]
            writer.writerow(["brand", f"device{index}", f"Phone {index}", "Phone", *facts])
    return path
