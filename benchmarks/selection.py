"""Replay the HELP phone measurements through selection. The figures are simulated from real measurements.

    python -m benchmarks.selection --data DIR [--fit]

docs/measurements/selection.md defines each figure.
"""

import csv
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import click
import numpy as np
from msgspec.structs import replace

from shrinkship_bridge.protocol.basics import DAY_S, EMPTY, File
from shrinkship_bridge.protocol.contract import Contract
from shrinkship_bridge.protocol.manifest import Manifest, Sample, SignedVariant
from shrinkship_bridge.protocol.offer import Choice
from shrinkship_bridge.protocol.profile import BUDGET_STEPS, Profile, Runtime
from shrinkship_bridge.protocol.report import TrialReport, Verdict, bucket_of
from shrinkship_bridge.rules.state import ModelSet, State
from shrinkship_bridge.rules.transitions import after_activation, after_day, after_download, after_failure, after_use
from shrinkship_bridge.rules.variants import conditions, judge_trial, runtime_stamp, shortlist, should_report
from shrinkship_bridge.runtimes.trial import MAX_RUNS, p95_at_most, sample_times
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.field.batches import BATCH, WAITING, as_waiting
from shrinkship_registry.field.cells import Totals
from shrinkship_registry.records import FamilyRecord, VariantRecord
from shrinkship_registry.tiers import Tier
from shrinkship_server.devices.tallies import tally
from shrinkship_server.selection.class_estimates import TUNING, Tuning, estimate_classes, lab_guess_ms
from shrinkship_server.selection.ranking import select

LAB = "silver_4114"
FIT_PHONES, TEST_PHONES = ("pixel2", "samsung_s7"), ("samsung_a50", "essential_ph_1")
CALL_NOISE, DEVICE_NOISE = 0.10, 0.05  # standard deviations of the logarithm of time
TAIL = math.exp(1.645 * CALL_NOISE)  # p95 over p50
VARIANTS, DEVICES, DAYS, CALLS_A_DAY, WARM_TRIALS, PROBE_RUNS = 5, 100, 14, 16, 20, 7
CONTRACT, NOW = Contract((), ()), datetime(2025, 1, 1, tzinfo=UTC)
GRID = ((1, 1.15), (1.15, 1.3, 1.5), (5, 10), (50,))  # for each field of Tuning

Latencies = dict[str, dict[int, float]]
Networks = dict[int, tuple[int, int]]


@dataclass(frozen=True)
class Case:
    """A family on one model of phone. `p95_ms` is the truth for its typical unit, smallest variant first."""

    release: ReleaseInfo
    manifest: Manifest
    phone: str
    probe_ms: float
    p95_ms: dict[str, float]
    budget: float

    def ideal(self, factor: float) -> str | None:
        return next((name for name, ms in self.p95_ms.items() if ms * factor <= self.budget), None)


def read(folder: Path) -> tuple[Latencies, Networks]:
    latencies: Latencies = defaultdict(dict)
    with (folder / "help_fbnet_latency.csv").open(encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            latencies[row["device"]][int(row["network_id"])] = float(row["latency_ms"])
    with (folder / "help_fbnet_networks.csv").open(encoding="utf-8-sig") as file:
        networks = {int(row["network_id"]): (int(row["params"]), int(row["macs"])) for row in csv.DictReader(file)}
    return latencies, networks


def speed_of(probe_ms: float) -> float:
    return 2 * math.log2(2000 / probe_ms)


def make_variant(number: int, params: int, macs: int, lab_ms: float, lab_speed: float) -> VariantRecord:
    file = File(f"{number:064x}", params)
    signed = SignedVariant(
        f"n{number}", file, "onnxruntime", "1.20", (), macs, params, lab_ms, lab_ms * TAIL, lab_speed, Sample(0, (), ())
    )
    return VariantRecord(signed, params, macs, ())


def make_cases(data: tuple[Latencies, Networks], fitting: bool, families: int) -> Iterator[Case]:
    """Multiply-adds stand in for quality, and the floor is that of one of the family's three weakest variants."""
    latencies, networks = data
    pool = np.array_split(np.random.default_rng(0).permutation(sorted(networks)), 2)[fitting]
    rng = np.random.default_rng([1, fitting])
    for _, phone in itertools.product(range(families), FIT_PHONES if fitting else TEST_PHONES):
        probe, *members = rng.choice(pool, VARIANTS + 1, replace=False).tolist()
        members.sort(key=networks.__getitem__)
        lab_speed = speed_of(latencies[LAB][probe])
        variants = tuple(make_variant(each, *networks[each], latencies[LAB][each], lab_speed) for each in members)
        floor = sorted(each.signed.metric for each in variants)[rng.integers(3)]
        p95_ms = {f"n{each}": latencies[phone][each] * TAIL for each in members if networks[each][1] >= floor}
        steps = [step for step in BUDGET_STEPS if step >= min(p95_ms.values())]
        roomy = next(index for index, step in enumerate(steps) if step >= max(p95_ms.values()))
        family = FamilyRecord(
            contract=CONTRACT, metric="macs", tiers=(Tier("all"),), floors={"all": floor}, variants=variants
        )
        release = ReleaseInfo("m", 1, CONTRACT.hash, 0, EMPTY, False, NOW, family, ())
        budget = steps[rng.integers(roomy + 1)]
        yield Case(release, family.manifest("m", 1, 0), phone, latencies[phone][probe], p95_ms, budget)


class Phone:
    """One device. The bridge's own functions decide, on simulated timings."""

    def __init__(self, case: Case, seed: list[int]) -> None:
        self.case, self.rng = case, np.random.default_rng(seed)
        self.factor = math.exp(self.rng.normal(0, DEVICE_NOISE))
        speed = round(speed_of(self.calls(case.probe_ms, PROBE_RUNS).min()))
        runtimes = (Runtime("onnxruntime", "1.20"),)
        self.profile = Profile(
            chip=case.phone,
            ram_mb=4096,
            os="android",
            abi="x86",
            runtimes=runtimes,
            speed=speed,
            max_p95_ms=case.budget,
        )
        self.variants = {each.signed.name: each.signed for each in case.release.family.variants}
        self.state = State(secret=EMPTY.sha256)
        self.reports: list[TrialReport] = []

    def calls(self, p50_ms: float, count: int) -> np.ndarray:
        return p50_ms * self.factor * self.rng.lognormal(0, CALL_NOISE, count)

    def live(self, choices: tuple[Choice, ...]) -> str | None:
        """Update and use the model once a day. Returns the variant held at the end."""
        for day in range(DAYS):
            self.state = after_day(self.state, day)
            self._update(choices, day * DAY_S)
            if held := self.state.active:
                times = self.calls(self.case.p95_ms[held.variant] / TAIL, CALLS_A_DAY)
                slow = int(np.count_nonzero(times > self.case.budget))
                self.state = after_use(self.state, 1, held.variant, day, CALLS_A_DAY, slow)
        return self.state.active.variant if self.state.active else None

    def _update(self, choices: tuple[Choice, ...], now: float) -> None:
        """A device that has a model tries one variant an update. One without goes down the list."""
        manifest, profile, held = self.case.manifest, self.profile, self.state.active
        tries = shortlist(choices, manifest, self.state, profile, held, now).tries
        for _, variant in tries[: 1 if held else None]:
            self.state = after_download(
                self.state, ModelSet(manifest.contract_hash, 1, variant.name, EMPTY), profile, now
            )
            tried = self.state.pending
            verdict, reason, p95_ms = self._trial(tried, variant, just_slow=False)
            if verdict == "slow":
                verdict, reason, p95_ms = self._trial(tried, variant, just_slow=True)
            about = {"model": "m", "contract": tried.contract, "release": 1, "variant": variant.name}
            report = TrialReport(**about, profile=profile.to_segment(), verdict=verdict, p95=bucket_of(p95_ms))
            if should_report(self.state, tried, verdict):
                self.reports.append(report)
            if verdict == "passed":
                passed = replace(tried, passed_on=runtime_stamp(variant, profile), p95_ms=p95_ms)
                self.state = after_activation(self.state, passed, variant)
                return
            under = conditions(self.state, variant, profile)
            self.state = after_failure(self.state, tried, variant.file, under, verdict, reason, now)

    def _trial(self, tried: ModelSet, variant: SignedVariant, just_slow: bool) -> tuple[Verdict, str, float]:
        calls = iter(self.calls(self.case.p95_ms[variant.name] / TAIL, MAX_RUNS).tolist())
        times = sample_times(calls.__next__, self.case.budget)
        measured = variant.peak_memory_bytes, p95_at_most(times)
        judged = judge_trial(tried, self.state, self.profile, True, *measured, just_slow)
        return *judged, float(np.percentile(times, 95))


def score(totals: Totals, phone: Phone, first: str | None, held: str | None, downloads: int, warm: bool) -> None:
    ideal = phone.case.ideal(phone.factor)
    load = phone.case.p95_ms[held] * phone.factor / phone.case.budget if held else 0
    totals.update(devices=1, downloads=downloads, over=int(load > 1), far_over=int(load > 1.05))
    totals.update(stranded=int(bool(ideal and not held)), judged=int(bool(warm and ideal)))
    totals.update(ideal=int(bool(warm and ideal and first == ideal)), hopeless_over=int(load > 1 and not ideal))


def add_trial(totals: Totals, added: Totals) -> None:
    """As the registry does in its table."""
    totals.update({as_waiting(measure): total for measure, total in added.items()})
    waiting = [measure for measure in totals if measure.startswith(WAITING)]
    if sum(totals[measure] for measure in waiting) >= BATCH:
        totals.update({measure.removeprefix(WAITING): totals.pop(measure) for measure in waiting})


def replay(cases: list[Case], tuning: Tuning) -> dict[str, Totals]:
    results: dict[str, Totals] = defaultdict(Counter)
    for number, case in enumerate(cases):
        family = case.release.family
        trials: dict[tuple[str, int], dict[str, Totals]] = defaultdict(lambda: defaultdict(Counter))
        for device in range(DEVICES):
            phone = Phone(case, [2, number, device])
            key = (phone.profile.chip, phone.profile.speed)
            warm = sum(totals["reports"] for totals in trials[key].values()) >= WARM_TRIALS
            estimates = estimate_classes(family, {key: trials[key]}, tuning)
            choices = select(family, family.tiers[0], phone.profile, estimates, tuning=tuning).choices
            held = phone.live(choices)
            for report in phone.reports:
                if added := tally(report, case.release, None, NOW.date()):
                    add_trial(trials[key][report.variant], added.totals)
            downloads = len({report.variant for report in phone.reports})
            outcomes = {"Shrinkship": (choices[0].variant if choices else None, held, downloads)}
            guesses = {name: lab_guess_ms(phone.variants[name], phone.profile.speed) for name in case.p95_ms}
            for name, pick in {
                "Static RAM tiers": next(iter(case.p95_ms)),
                "Server-timing guess": next((name for name, ms in guesses.items() if ms <= case.budget), None),
                "Told the phone's true timings": case.ideal(1),
            }.items():
                outcomes[name] = pick, pick, int(pick is not None)
            for name, outcome in outcomes.items():
                score(results[name], phone, *outcome, warm)
                if case.ideal(1) != next(iter(case.p95_ms)):
                    score(results[f"{name}, where the smallest is too slow"], phone, *outcome, warm)
    return results


def row(name: str, totals: Totals) -> str:
    over, far_over, stranded = (f"{totals[each] / totals['devices']:.2%}" for each in ("over", "far_over", "stranded"))
    ideal, downloads = totals["ideal"] / totals["judged"], totals["downloads"] / totals["devices"]
    return f"| {name} | {over} | {far_over} | {ideal:.1%} | {downloads:.3f} | {stranded} |"


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, file_okay=False, path_type=Path), required=True)
@click.option("--families", type=click.IntRange(1), default=200, show_default=True, help="For each phone.")
@click.option("--fit", is_flag=True, help="Try a grid of tunings on the fitting phones and networks instead.")
def main(data: Path, families: int, fit: bool) -> None:
    cases = list(make_cases(read(data), fit, families))
    print(f"Simulated from real measurements: {len(cases) * DEVICES:,} devices, {len(cases)} families.\n")
    print("| Method | Over budget | By over 5% | Ideal first offers | Downloads a device | Stranded |")
    print("|---|---|---|---|---|---|")
    if fit:
        for tuning in itertools.starmap(Tuning, itertools.product(*GRID)):
            print(row(str(tuning), replay(cases, tuning)["Shrinkship"]), flush=True)
    else:
        results = replay(cases, TUNING)
        for name, totals in results.items():
            print(row(f"{name} ({totals['devices']:,})", totals))
        ours = results["Shrinkship"]
        print(f"\nOf the {ours['over']:,} devices over budget, {ours['hopeless_over']:,} had no variant that fits.")


if __name__ == "__main__":
    main()
