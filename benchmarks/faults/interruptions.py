"""Faults that interrupt an ordinary update. The app must keep a whole model, and a clean update end on the new one."""

import contextlib
import itertools
import random
import signal
import time
from functools import partial

import psutil

from benchmarks.faults import launches
from benchmarks.faults.launches import FORKS, STRUCK, Device, Outcome, Strike, launch, send
from shrinkship_bridge.protocol.basics import File
from tests.bridge.proxy import flipped
from tests.families import Spec

BAD_REPLIES = ("cut", "stalled", "dripping headers", "corrupted", "replayed")
FAULTS = (
    "killed at any call",
    "killed at I/O",
    "killed twice in a trial",
    "closed in trials",
    "cancelled",
    "suspended sibling",
    "forked during a call",
    "full disk",
    *BAD_REPLIES,
)
STARTS = ("downloaded", "bundled", "empty")
SPECS = [Spec("small", 256, 0.96)]
OLD, NEW = 1, 2


class Interruptions:
    def __init__(self, app, proxy):
        self.app, self.proxy = app, proxy
        app.publish(specs=SPECS)
        options = {start: {} for start in STARTS} | {"bundled": {"bundled": app.bundle(OLD)}}
        self.devices = {each: Device(app.config(), app.cache, app.folder / each, {}, options[each]) for each in STARTS}
        for start, device in self.devices.items():
            app.cache.mkdir(parents=True)
            if start != "empty":
                with device.open() as model:
                    model.update()
            app.cache.rename(device.saved)
        app.publish(specs=SPECS)
        self.calls = {
            (start, among): launches.count_calls(device, among)
            for (start, device), among in itertools.product(self.devices.items(), ("all", "io", "trial"))
        }
        self.replies = {start: self._replies(start) for start in STARTS}
        self.recorded = [each for each in proxy.exchanges if each.body]

    def run(self, fault, number, rng):
        start = STARTS[number % len(STARTS)]
        device = self.devices[start].reset()
        statuses, struck = self._interrupt(fault, start, rng)
        if not set(statuses) <= {0, STRUCK}:
            return Outcome(None, struck, f"from {start}, the app ended with {statuses}")
        # Two unexplained deaths may be crashes, so a device that has another model stays on it for a day.
        is_blocked = fault == "killed twice in a trial" and start != "empty"
        if is_blocked:
            device.open().close()
        with device.open(days_later=int(is_blocked)) as model:
            release, wrong = model.release, self._wrong(model, start)
        failures = [each["verdict"] for each in self._trial_reports() if each["verdict"] != "passed"]
        if failures and not is_blocked:
            wrong = f"a good model was reported as {failures}"
        return Outcome(release, struck, wrong and f"from {start}, {wrong}")

    def _interrupt(self, fault, start, rng):
        """The exit statuses, less those that a signal of ours explains, and whether the fault was set off."""
        device = self.devices[start]

        def strike(among, act):
            return Strike(among, rng.randrange(self.calls[start, among]), act)

        def signalled(among, numbers):
            ends = [(launch(device, strike(among, partial(send, each))), -each) for each in numbers]
            return [status for status, ours in ends if status != ours], any(status for status, _ in ends)

        match fault:
            case "killed at any call" | "killed at I/O":
                return signalled("all" if fault == "killed at any call" else "io", [signal.SIGKILL])
            case "killed twice in a trial":
                return signalled("trial", [signal.SIGKILL] * 2)
            case "closed in trials":
                numbers = rng.choices([signal.SIGTERM, signal.SIGINT, signal.SIGHUP], k=rng.randint(2, 4))
                return signalled("trial", numbers)
            case "cancelled":
                status = launch(device, strike("all", launches.cancel))
                return [status], status == STRUCK
            case "suspended sibling":
                return self._beside_suspended(device, strike("io", partial(send, signal.SIGSTOP)))
            case "forked during a call":
                statuses = [launch(device)]
                child = FORKS.Process(target=launches.fork_during_run, args=(device, rng.random() / 100))
                child.start()
                return [*statuses, launches.status_of(child)], True
            case "full disk":
                limit = int(self.app.variant(NEW).file.size ** rng.random()) - 1
                status = launch(device, strike("io", partial(launches.fill_disk, limit)))
                return [status], status == STRUCK
        spoiled = []
        self.proxy.spoil = self._spoiler(fault, rng.randrange(self.replies[start]), rng, spoiled)
        status = launch(device, timeout_s=0.25 if fault in ("stalled", "dripping headers") else 20)
        self.proxy.spoil = None
        return [status], bool(spoiled)

    def _beside_suspended(self, device, stop):
        """One app is suspended, perhaps with a lock. Another on the same cache must get to its end meanwhile."""
        sibling = launches.start(device, stop)
        try:
            process = psutil.Process(sibling.pid)
            while process.status() != psutil.STATUS_STOPPED:
                time.sleep(0.005)
        except psutil.NoSuchProcess:
            return [launches.status_of(sibling)], False
        status = launch(device, timeout_s=0.25)
        with contextlib.suppress(psutil.NoSuchProcess):  # its exit status then says whether it ended well
            process.resume()
        return [status, launches.status_of(sibling)], True

    def _wrong(self, model, start):
        if not model.ready and start != "empty":
            return f"no model: {model.reason}"
        if model.ready and not self.app.gives_output_of(model, model.release):
            return "the model gives another output than its release"
        result = model.update()
        if result.error or not model.reload() or not self.app.gives_output_of(model, NEW):
            return f"the clean update gave {result}"
        if any(File.of(path).sha256 != path.name for path in self.app.cache.glob("*/*")):
            return "the clean update left a stray file"
        return None

    def _trial_reports(self):
        self.proxy.exchanges = [each for each in self.proxy.exchanges if each.status == 204]
        return self.proxy.reports("trial")

    def _spoiler(self, fault, first, rng, spoiled):
        """Spoil one reply, a few in a row, or all from there on."""
        numbers, how_many, rng = itertools.count(), rng.choice([1, 3, 1000]), random.Random(rng.random())

        def spoil(exchange):
            if exchange.body and first <= next(numbers) < first + how_many:
                spoiled.append(exchange)
                at = rng.randrange(len(exchange.body))
                if fault == "corrupted":
                    exchange.body = flipped(exchange.body, at)
                elif fault == "replayed":
                    alike = [each.body for each in self.recorded if each.is_offer == exchange.is_offer]
                    exchange.body = rng.choice(sorted(set(alike) - {exchange.body}))
                elif fault == "dripping headers":
                    exchange.drip = True
                else:
                    exchange.cut_at, exchange.stall = at, fault == "stalled"

        return spoil

    def _replies(self, start):
        before = len(self.proxy.exchanges)
        launch(self.devices[start].reset())
        return sum(bool(each.body) for each in self.proxy.exchanges[before:])
