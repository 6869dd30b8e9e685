"""A statistical model of one tier's devices during a rollout, for the guard's benchmark. All of it is simulated.

It follows the bridge: a download waits for the next launch to be tried, a crash takes two dead launches to be
recorded, a device that fails a variant goes on to the next, blocked files are retried, and reports wait for a check-in.
"""

from dataclasses import dataclass

import numpy as np

from shrinkship.simulation import LAUNCH_GAP_H, LAUNCH_GAP_SIGMA
from shrinkship_bridge.protocol.report import BUCKETS, PER_OCTAVE
from shrinkship_bridge.rules.state import MAX_DEATHS
from shrinkship_registry.admin.guard import TrialCounts
from shrinkship_registry.field.evidence import Evidence
from shrinkship_server.selection.offers import CHECK_AFTER_S, CHECK_SOON_S

PASSED, SLOW, CRASHED, BROKEN = range(4)
SPEEDS, CHIPS, VARIANTS, DAYS = 6, 40, 2, 14
SOON_H, USUAL_H = CHECK_SOON_S / 3600, CHECK_AFTER_S / 3600


@dataclass(frozen=True)
class World:
    """What both releases share. Times are in octaves: the binary logarithm of a trial's p95."""

    chip_shares: np.ndarray
    chip_speeds: np.ndarray
    chip_times: np.ndarray
    budget: float
    crash: float
    broken: float

    @classmethod
    def draw(cls, rng):
        speeds = rng.integers(SPEEDS, size=CHIPS)
        times = 14 - speeds / 2 + rng.normal(0, 0.3, CHIPS)  # a speed class misses its chips' timing by about 20%
        budget = np.quantile(times, 0.95) + rng.uniform(0, 1)
        shares = 1 / np.arange(1, CHIPS + 1)
        return cls(shares / shares.sum(), speeds, times, budget, rng.uniform(0.001, 0.005), rng.uniform(0, 0.003))


@dataclass(frozen=True)
class Reports:
    """Trial reports in order of arrival, and the hour at which each device downloaded the release."""

    hours: np.ndarray
    verdicts: np.ndarray
    speeds: np.ndarray
    buckets: np.ndarray
    counted: np.ndarray
    downloaded: np.ndarray

    def evidence(self, release, count=None):
        kept = np.flatnonzero(self.counted[:count])
        verdicts, speeds, buckets = self.verdicts[kept], self.speeds[kept], self.buckets[kept]
        totals, passed = np.bincount(verdicts, minlength=4).tolist(), verdicts == PASSED
        times = np.bincount(speeds[passed] * BUCKETS + buckets[passed], minlength=SPEEDS * BUCKETS)
        counts = TrialCounts(release, len(verdicts), totals[PASSED], totals[CRASHED], totals[BROKEN])
        return Evidence(counts, {speed: row for speed, row in enumerate(times.reshape(SPEEDS, -1)) if row.any()})


def roll_out(rng, world, devices, crash=0.0, slowdown=1.0, relaunch=0.5):
    """`crash` is the share of devices that crash on every variant, if it is above the world's own.

    After a crash, a share `relaunch` of the users open the app again within minutes, and the rest at their usual time.
    """
    chips = rng.choice(CHIPS, devices, p=world.chip_shares)
    speeds = world.chip_speeds[chips]
    # Owners of faster phones launch the app more often, so the first reports are not a fair sample.
    gaps = rng.lognormal(np.log(LAUNCH_GAP_H) - 0.15 * (speeds - (SPEEDS - 1) / 2), LAUNCH_GAP_SIGMA)
    times = world.chip_times[chips] + rng.normal(0, 0.2, devices) + np.log2(slowdown)
    crashes, broken = rng.random(devices) < max(crash, world.crash), rng.random(devices) < world.broken
    after_crash = np.where(rng.random(devices) < relaunch, 0.05, gaps)

    who = np.arange(devices)
    check_in = rng.uniform(0, 1.25 * USUAL_H, devices) + rng.exponential(gaps)
    reports, downloaded = [], check_in
    for attempt in range(4 * VARIANTS):
        launch = check_in + rng.exponential(gaps[who])
        launch = launch + crashes[who] * rng.gamma(MAX_DEATHS, after_crash[who])
        due = check_in + SOON_H * rng.uniform(1, 1.5, len(who))
        check_in = np.where(launch >= due, launch, due + rng.exponential(gaps[who]))
        p95 = times[who] - attempt % VARIANTS + rng.normal(0, 0.2, len(who))  # the next variant takes half the time
        verdicts = np.select([crashes[who], broken[who], p95 > world.budget], [CRASHED, BROKEN, SLOW], PASSED)
        counted = (verdicts == PASSED) | (attempt == 0)
        reports.append((check_in, verdicts, speeds[who], (PER_OCTAVE * p95).astype(int), counted))
        who, check_in = who[verdicts != PASSED], check_in[verdicts != PASSED]
        if attempt % VARIANTS == VARIANTS - 1:  # every variant is blocked: for a day, then twice as long each time
            check_in = check_in + 24 * 2 ** (attempt // VARIANTS)
    hours, *rest = map(np.concatenate, zip(*reports, strict=True))
    order = np.argsort(hours)[: np.count_nonzero(hours < 24 * DAYS)]
    return Reports(hours[order], *(each[order] for each in rest), downloaded)
