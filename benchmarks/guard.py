"""How soon the guard stops a bad candidate, how rarely a good one, and what a withdrawal takes. All simulated.

    python -m benchmarks.guard model [--runs 1000] [--seed 1]
    python -m benchmarks.guard bridges [--devices 400] [--seed 1]

`model` puts reports from a statistical model of a fleet through the guard's own decision. `bridges` rolls releases out
to real bridges from a real server. The guard's parameters were chosen on seed 999.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from benchmarks.rollout_model import CRASHED, World, roll_out
from shrinkship.simulation import Scenario, simulate
from shrinkship_bridge.bridge import read_config
from shrinkship_server.guard.checks import find_harm
from tests.families import make_family
from tests.servers import serving

TARGET = 500


class Case(NamedTuple):
    """`canaries` get the candidate, and `before` devices got stable. A large case takes a `share` of the runs.

    Stable crashes on the share `shared` of its devices, if that is above the world's own.
    """

    name: str
    fault: dict
    canaries: int = 1000
    before: int = 10_000
    share: float = 1
    shared: float = 0


CRASH, SLOW = {"crash": 0.05}, {"slowdown": 1.3}
CASES = (
    Case("crashes on 5%", CRASH),
    Case("crashes on 5%", CRASH, canaries=10_000),
    Case("crashes on 5%", CRASH, before=1000),
    Case("crashes on 5%", CRASH, before=100),
    Case("crashes on 5%", CRASH, before=0),
    Case("crashes on 5%, nobody relaunches early", CRASH | {"relaunch": 0}),
    Case("30% slower", SLOW),
    Case("30% slower", SLOW, canaries=10_000),
    Case("30% slower", SLOW, before=1000),
    *(Case("as good", {}, canaries=10_000, before=before) for before in (10_000, 1000, 100, 0)),
    *(
        Case(f"as good, both crash on {shared:.0%}", {"crash": shared}, 10_000, before, shared=shared)
        for shared in (0.02, 0.03)
        for before in (1000, 300, 100)
    ),
    Case("2% slower", {"slowdown": 1.02}, canaries=1_000_000, before=1_000_000, share=0.01),
)
# The name, the fault, the share of the devices, and the simulated hours.
END_TO_END = (
    ("crashes on 5%", CRASH, 1, 24),
    ("30% slower", SLOW, 1, 24),
    ("as good", {}, 1, 24),
    ("crashes on 30%", {"crash": 0.3}, 0.25, 72),
)


def watch(case, rng):
    """The outcomes received, the hours passed and the devices exposed when the guard stops it, or else infinities."""
    world = World.draw(rng)
    stable = roll_out(rng, world, case.before, crash=case.shared).evidence(1) if case.before else None
    reports = roll_out(rng, world, case.canaries, **case.fault)
    # After every tenth report at first, then at each 5% more, and after each early crash or broken trial.
    looks = {*range(10, TARGET + 1, 10), *(TARGET * 1.05 ** np.arange(200)).astype(int), len(reports.hours)}
    looks |= set(np.flatnonzero(reports.verdicts[: 2 * TARGET] >= CRASHED) + 1)
    for count in sorted(each for each in looks if each <= len(reports.hours)):
        if find_harm(reports.evidence(2, count), stable):
            hour = reports.hours[count - 1]
            # A device that has downloaded it tries it at its next launch, before it can hear of the stop.
            return count, hour, np.count_nonzero(reports.downloaded <= hour)
    return np.inf, np.inf, np.inf


def run_model(runs, seed):
    print("| Candidate | Canaries | Stable's devices | Rollouts | Within 500 | Ever | Outcomes | Hours | Exposed |")
    print("|---" * 9 + "|")
    for number, case in enumerate(CASES):
        count = max(round(runs * case.share), 1)
        found = np.array([watch(case, np.random.default_rng([seed, number, run])) for run in range(count)])
        stopped = found[np.isfinite(found[:, 0])]
        spreads = ["-"] * 3
        if len(stopped) > count / 2:
            spreads = [f"{middle:,.0f} / {high:,.0f}" for middle, high in np.percentile(stopped, [50, 95], axis=0).T]
        shares = f"{np.mean(found[:, 0] <= TARGET):.1%}", f"{len(stopped) / count:.1%}"
        sizes = (f"{each:,}" for each in (case.canaries, case.before, count))
        print("|", " | ".join((case.name, *sizes, *shares, *spreads)), "|", flush=True)


def run_bridges(devices, seed):
    print(
        "| Candidate | Guard | Outcomes | Hours | Exposed at the stop | Exposed in all | Went back | Bytes for that |"
    )
    print("|---" * 8 + "|")
    with TemporaryDirectory() as name, serving(folder := Path(name)) as server:
        for number, (case, fault, share, hours) in enumerate(END_TO_END):
            model = f"model-{number}"
            server.ship(model, make_family(folder / "files"))
            release = server.publish(model, make_family(folder / "files", version=2))
            config = read_config(server.device_json(folder / "device.json", model))
            scenario = Scenario(
                model, release, round(devices * share), hours, percent=90, tier="entry", seed=seed, **fault
            )
            result = simulate(server.client, config, scenario)
            [tier] = result.tiers
            at_stop = tier.stopped_after_outcomes or tier.outcomes, tier.stopped_after_hours, tier.exposed_at_stop
            row = case, tier.status, *at_stop, tier.exposed, result.returns, result.return_bytes
            print("|", " | ".join("-" if each is None else str(each) for each in row), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["model", "bridges"])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--devices", type=int, default=400)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.part == "model":
        run_model(options.runs, options.seed)
    else:
        run_bridges(options.devices, options.seed)
