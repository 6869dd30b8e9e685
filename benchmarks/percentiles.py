"""How close percentiles come to the truth, and how often their intervals hold it, on simulated fleets.

    python -m benchmarks.percentiles [--runs 400] [--reports 1000]

Each device's calls go through the bridge's sampling and report building, the registry's measures and sums, and the
views' estimator. Only the database is left out. The truth is the percentile of two million devices' calls.
"""

import argparse
from collections import Counter
from collections.abc import Callable

import numpy as np

from shrinkship_bridge.protocol.report import SAMPLES, UsageReport
from shrinkship_bridge.rules import journal
from shrinkship_bridge.rules.journal import Draws, Subject, Usage, usage_report
from shrinkship_registry.field.cells import Totals, usage_totals
from shrinkship_registry.field.comparison import match
from shrinkship_registry.field.intervals import Curves, ratio_of
from shrinkship_registry.field.packed_cells import Sums, add_up

CALLS = 40  # a day
SUBJECT = Subject("0" * 64, 1, "small", False)
Fleet = Callable[[np.random.Generator, int, int], np.ndarray]


def lognormal(between: float, within: float) -> Fleet:
    return lambda rng, devices, calls: (
        rng.lognormal(2.3, between, (devices, 1)) * rng.lognormal(0, within, (devices, calls))
    )


def three_chips(rng, devices, calls):
    return rng.choice([1, 1.4, 2.2], (devices, 1), p=[0.3, 0.45, 0.25]) * lognormal(0.12, 0.12)(rng, devices, calls)


def stalls(rng, devices, calls):
    stalled = rng.random((devices, calls)) < 0.03
    return lognormal(0.2, 0.1)(rng, devices, calls) * (1 + stalled * rng.exponential(3, (devices, calls)))


FLEETS: dict[str, Fleet] = {
    "one tier": lognormal(0.2, 0.15),
    "three chips": three_chips,
    "3% of calls stall": stalls,
    "identical devices": lognormal(0, 0.3),
    "steady devices": lognormal(0.2, 0.01),
    "within one or two buckets": lognormal(0.02, 0.02),
    "all tiers together": lognormal(0.5, 0.2),
}


def seeded(seed: int) -> np.random.Generator:
    journal._random.seed(seed)  # the bridge draws its samples with a generator of its own
    return np.random.default_rng(seed)


def report_of(calls_ms: list[float], budget_ms: float | None = None) -> UsageReport:
    return usage_report(Usage(SUBJECT, 0, Draws.of(calls_ms, SAMPLES)), "m", "", budget_ms)


def cell_of(devices_ms: np.ndarray) -> Totals:
    totals = Counter(days=1)
    for calls in devices_ms.tolist():
        totals.update(usage_totals(report_of(calls), ()))
    return totals


def curves_of(fleet: Fleet, rng: np.random.Generator, runs: int, reports: int) -> Curves:
    """One row a run."""
    cells = {(run,): cell_of(fleet(rng, reports, CALLS)) for run in range(runs)}
    return Curves.of(add_up([Sums.of(["release"], cells).pack()], ["release"]))


def measure(fleet: Fleet, runs: int, reports: int, seed: int = 0) -> dict[int, dict[str, float]]:
    """`width` is the mean interval, over the range in which 95% of the estimates fell."""
    rng = seeded(seed)
    truths = np.percentile(fleet(rng, 2_000_000, 1), [50, 95, 99])
    curves, found = curves_of(fleet, rng, runs, reports), {}
    for percent, truth in zip((50, 95, 99), truths, strict=True):
        value, low, high = curves.percentile(percent)
        error = np.abs(value / truth - 1)
        found[percent] = {
            "error": float(np.percentile(error, 95)),
            "within": float(np.mean(error <= 0.03)),
            "covered": float(np.mean((low <= truth) & (truth <= high))),
            "width": float(np.mean(high - low) / (3.92 * value.std())),
        }
    return found


def compare(runs: int, slowdown: float, seed: int = 0) -> dict[str, float]:
    """Two releases of 200 reports each. A slower chip has a fifth of the base's, and four fifths of the candidate's."""
    rng, found = seeded(seed), Counter()
    sizes = {(1, "fast", 1): 160, (1, "slow", 1.4): 40, (2, "fast", slowdown): 40, (2, "slow", 1.4 * slowdown): 160}
    for _ in range(runs):
        cells = {
            (release, "small", "entry", chip): cell_of(factor * FLEETS["one tier"](rng, size, CALLS))
            for (release, chip, factor), size in sizes.items()
        }
        both = match(Sums.of(["release", "variant", "tier", "chip"], cells), 1, 2, [])
        found.update(both.changes())
        for percent in (50, 95):
            _, low, high = ratio_of(both.candidate.percentile(percent), both.base.percentile(percent))
            found[f"p{percent}"] += bool(low <= slowdown <= high)
    return {name: found[name] / runs for name in ("slower", "faster", "p50", "p95")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--reports", type=int, default=1000)
    arguments = parser.parse_args()
    print("| Fleet (simulated) | Percentile | Error that 95% of runs stay under | Runs within 3% | Covered | Width |")
    print("|---|---|---|---|---|---|")
    for name, fleet in FLEETS.items():
        for percent, each in measure(fleet, arguments.runs, arguments.reports).items():
            figures = f"{each['error']:.1%} | {each['within']:.1%} | {each['covered']:.1%} | {each['width']:.2f}"
            print(f"| {name} | p{percent} | {figures} |", flush=True)
    print("\n| Candidate (simulated) | Called slower | Called faster | p50 ratio covered | p95 ratio covered |")
    print("|---|---|---|---|---|")
    for slowdown in (1, 1.15):
        figures = " | ".join(f"{each:.1%}" for each in compare(arguments.runs, slowdown).values())
        print(f"| {slowdown} times the base | {figures} |")


if __name__ == "__main__":
    main()
