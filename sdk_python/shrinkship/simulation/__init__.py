"""Rehearse a rollout: real bridges on a real server, with simulated phones, users, time and faults."""

import heapq
import math
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import Struct

from shrinkship.client import Client
from shrinkship.fleet import Phone
from shrinkship.simulation.faults import Fault, SimulatedApp
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.config import DeviceConfig
from shrinkship_bridge.runtimes.speed import measure_speed, slowdown
from shrinkship_registry.admin.guard import TierGuard
from shrinkship_registry.admin.rollouts import RollOut
from shrinkship_registry.errors import ServerError
from shrinkship_registry.tiers import Tier

HOUR_S = 3600
# A user launches the app at random. The mean gap is log-normal over users, with this median and sigma.
LAUNCH_GAP_H, LAUNCH_GAP_SIGMA = 4, 0.8
MAX_DEVICES, MAX_HOURS = 20_000, 24 * 90
_GUARD_WAIT_S = 2  # real seconds, for the server's guard to judge the last reports
_STOPPED = ("paused", "withdrawn")


@dataclass(frozen=True)
class Scenario:
    """What `simulate` rehearses: a release, its faults, and the size of the fleet.

    Attributes:
        model: The model's name.
        release: The number of the release to watch.
        devices: How many phones, up to 20,000. They are shared equally between the tiers.
        hours: The simulated time, up to 90 days.
        crash: The share of devices on which the release crashes, from 0 to 1.
        slowdown: Multiplies the release's timings on every device: 1.3 is 30% slower.
        percent: If given, the devices first install what is live, and the release is then really rolled out to this
            share, above 0 and under 100. Otherwise the rollout is left as it is.
        tier: Simulate, and roll out to, this tier only.
        seed: Decides the phones, their places in the rollout, the faults and the launches.

    Raises:
        InputError: A number is out of its range.
    """

    model: str
    release: int
    devices: int = 200
    hours: float = 48
    crash: float = 0
    slowdown: float = 1
    percent: float | None = None
    tier: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, low, high in (
            ("devices", 1, MAX_DEVICES),
            ("hours", 0, MAX_HOURS),
            ("crash", 0, 1),
            ("slowdown", 0.01, 1000),
            ("seed", 0, 2**64),
        ):
            if not low <= getattr(self, name) <= high:
                raise InputError(f"{name} must be from {low:,} to {high:,}, not {getattr(self, name)}")
        if self.percent is not None and not 0 < self.percent < 100:
            raise InputError(f"percent must be above 0 and under 100, where the guard acts, not {self.percent}")


class TierResult(Struct):
    """What happened in one tier of a simulation.

    Attributes:
        tier: The tier's name.
        devices: The simulated devices in it.
        outcomes: The reports of the release's trials that the server received.
        exposed: The devices that tried the release.
        running: The devices that run it at the end.
        status: The guard's status at the end, as in `Client.guard`.
        summary: The guard's account of that, in a sentence.
        stopped_after_hours: The simulated time until the guard paused or withdrew the release, or None if it did not.
        stopped_after_outcomes: `outcomes` at that moment.
        exposed_at_stop: `exposed` at that moment.
    """

    tier: str
    devices: int = 0
    outcomes: int = 0
    exposed: int = 0
    running: int = 0
    status: str = ""
    summary: str = ""
    stopped_after_hours: float | None = None
    stopped_after_outcomes: int | None = None
    exposed_at_stop: int | None = None


class SimulationResult(Struct):
    """What `simulate` returns.

    Attributes:
        hours: The simulated time that passed.
        tiers: What happened in each tier.
        check_ins: All the devices' check-ins.
        failed_check_ins: Those that ended in an error.
        returns: Those that took a device from the release back to an earlier one.
        return_bytes: What those downloaded.
    """

    hours: float
    tiers: list[TierResult]
    check_ins: int = 0
    failed_check_ins: int = 0
    returns: int = 0
    return_bytes: int = 0


def simulate(client: Client, config: DeviceConfig, scenario: Scenario) -> SimulationResult:
    """Rehearse a rollout on a real server with simulated phones, to see whether and when the guard stops it.

    The server takes the phones' reports for real ones: they stay in its figures, and can make its guard stop a rollout.
    So use a server that no real device does. The run ends early once the guard has withdrawn the release in every tier,
    and no device holds it.

    Example:
        config = client.device_config("digits", trusted_keys="signing.pem")
        result = simulate(client, config, Scenario("digits", 2, percent=50, crash=0.05, devices=600))

    Args:
        client: A client for the server, with the operator role.
        config: The phones' `device.json`, as `Client.device_config` returns it.
        scenario: The release, its faults and the fleet.

    Returns:
        The guard's status and the devices' counts in each tier.

    Raises:
        InputError: `config` is for another server or contract, there is no such tier, or the release is not on offer
            and the scenario has no `percent`.
        ServerError: A phone could not make its first update.
    """
    if config.app_key != client.app_key():
        raise InputError(f"the device config, for {config.server}, is not that of the server that was given")
    info = client.release(scenario.model, scenario.release)
    if config.contracts.get(scenario.model) != info.contract:
        raise InputError(f"the device config does not pin the contract of {scenario.model!r} release {info.number}")
    rollouts = (each for each in client.rollouts(scenario.model) if each.contract == info.contract)
    states = [state for rollout in rollouts for state in rollout.tiers]
    rules = [state.rule for state in states] or list(info.family.tiers)
    if scenario.tier not in (None, *(rule.name for rule in rules)):
        raise InputError(f"there is no tier {scenario.tier!r}; the tiers are {', '.join(each.name for each in rules)}")
    chosen = [rule for rule in rules if scenario.tier in (None, rule.name)]
    offered = any(info.number in (state.stable, state.candidate) for state in states if state.rule in chosen)
    if scenario.percent is None and not offered:
        raise InputError(f"release {info.number} is not on offer, so no device would try it; give a percent")
    # A token of the wrong role, or a rollout that cannot be made, is refused before any report is sent.
    client.guard(scenario.model)
    change = scenario.percent and RollOut(info.number, scenario.tier, scenario.percent)
    if change:
        client.preview(scenario.model, change)
    files = {each.signed.name: each.signed.file for each in info.family.variants}
    rng = np.random.default_rng(scenario.seed)
    phones = _phones(chosen, scenario.devices, rng)
    crashing = rng.permutation(scenario.devices) < round(scenario.crash * scenario.devices)
    faults = [Fault(info.number, files, bool(each), scenario.slowdown) for each in crashing]
    with tempfile.TemporaryDirectory(prefix="shrinkship-fleet-") as folder:
        simulation = _Simulation(client, scenario, info.contract, rng)
        simulation.install(config, Path(folder), phones, faults if offered else None)
        for app, fault in zip(simulation.apps, faults, strict=True):
            app.fault = fault
        if change:
            client.change(scenario.model, change, reason="a simulation")
        return simulation.run()


def _phones(rules: Sequence[Tier], count: int, rng: np.random.Generator) -> list[Phone]:
    """Equally many phones for each tier, in this machine's speed class or one of the two below, with random timings."""
    own = round(measure_speed())
    phones = []
    for index in range(count):
        rule = rules[index % len(rules)]
        speed = max(own - int(rng.integers(3)), rule.min_speed)
        profile = {"chip": f"simulated-{speed}", "ram_mb": rule.min_ram_mb, "speed": speed}
        phones.append(Phone(profile, slowdown(speed, own) * rng.lognormal(0, 0.15)))
    return phones


class _Simulation:
    def __init__(self, client: Client, scenario: Scenario, contract: str, rng: np.random.Generator) -> None:
        self.apps: list[SimulatedApp] = []
        self._client, self._scenario, self._contract, self._rng = client, scenario, contract, rng
        self._now = self._start = time.time()
        self._tiers: list[str | None] = []
        self._results: dict[str, TierResult] = {}
        self._counts: Counter[str] = Counter()
        self._trials_before = {name: self._trials(guard) for name, guard in self._guards().items()}

    def install(
        self, config: DeviceConfig, folder: Path, phones: Sequence[Phone], faults: Sequence[Fault] | None
    ) -> None:
        """Each device takes what is on offer. Their next check-ins are spread out, as those of a real fleet are."""
        for index, phone in enumerate(phones):
            secret = self._rng.bytes(32).hex()
            app = SimulatedApp(config, self._scenario.model, folder / str(index), phone, secret, lambda: self._now)
            app.fault = faults[index] if faults else None
            result = app.launch()
            if result and result.error:
                raise ServerError(f"a simulated device could not update from {config.server}: {result.error}")
            app.next_check_in = self._now + (app.next_check_in - self._now) * self._rng.random()
            self._counts["check_ins"] += 1
            self.apps.append(app)
            self._tiers.append(result.tier if result else None)
        self._results = {name: TierResult(name, count) for name, count in Counter(self._tiers).items() if name}

    def run(self) -> SimulationResult:
        """Until the time is up, or the guard has withdrawn the release everywhere and no device holds it."""
        gaps = self._rng.lognormal(math.log(LAUNCH_GAP_H * HOUR_S), LAUNCH_GAP_SIGMA, len(self.apps))
        queue = sorted((self._now + self._rng.exponential(gap), index) for index, gap in enumerate(gaps))
        end = self._start + self._scenario.hours * HOUR_S
        while queue[0][0] <= end and not self._is_withdrawn_everywhere():
            self._now, index = queue[0]
            heapq.heapreplace(queue, (self._now + self._rng.exponential(gaps[index]), index))
            self._launch(self.apps[index])
        if not self._is_withdrawn_everywhere():
            self._now = end
            time.sleep(_GUARD_WAIT_S)
        self._update_results()
        return SimulationResult(self._hours(), list(self._results.values()), **self._counts)

    def _launch(self, app: SimulatedApp) -> None:
        before = app.release
        if result := app.launch():
            self._counts.update(check_ins=1, failed_check_ins=int(result.error is not None))
            if before == self._scenario.release and (app.release or 0) < before:
                self._counts.update(returns=1, return_bytes=result.downloaded_bytes)
            if app.exposed:
                self._update_results()

    def _update_results(self) -> None:
        exposed = Counter(tier for tier, app in zip(self._tiers, self.apps, strict=True) if app.exposed)
        release = self._scenario.release
        running = Counter(tier for tier, app in zip(self._tiers, self.apps, strict=True) if app.release == release)
        for name, guard in self._guards().items():
            if result := self._results.get(name):
                result.outcomes = max(result.outcomes, self._trials(guard) - self._trials_before.get(name, 0))
                result.exposed, result.running = exposed[name], running[name]
                result.status, result.summary = guard.status, guard.summary
                if guard.status in _STOPPED and result.stopped_after_hours is None:
                    result.stopped_after_hours = self._hours()
                    result.stopped_after_outcomes, result.exposed_at_stop = result.outcomes, result.exposed

    def _is_withdrawn_everywhere(self) -> bool:
        withdrawn = all(each.status == "withdrawn" and not each.running for each in self._results.values())
        return withdrawn and not any(app.holds(self._scenario.release) for app in self.apps)

    def _guards(self) -> dict[str, TierGuard]:
        return {each.tier: each for each in self._client.guard(self._scenario.model) if each.contract == self._contract}

    def _trials(self, guard: TierGuard) -> int:
        return guard.watched.trials if guard.watched and guard.watched.release == self._scenario.release else 0

    def _hours(self) -> float:
        return round((self._now - self._start) / HOUR_S, 2)
