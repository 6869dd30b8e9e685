"""Real bridge processes that meet a fault in the middle of an update, against a real server.

    python -m benchmarks.faults [--runs 1000] [--seed 0]

After each run another process opens the same cache. It must find the old model or the new one, bit for bit, and its
next update must end on the new one. The exit status is 1 if any run falls short.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from shrinkship_bridge import Bridge
from shrinkship_bridge.wire import File
from tests.bridge.app import PROFILE, App, X
from tests.bridge.proxy import flipped, proxying
from tests.families import Spec
from tests.servers import serving

FAULTS = ("killed at any call", "killed at I/O", "cut", "stalled", "corrupted", "replayed", "full disk")
STARTS = ("downloaded", "bundled", "empty")
IO_CALLS = {"open", "write", "flush", "sendfile", "fsync", "replace", "unlink", "close", "flock", "sendall"}
SPECS = [Spec("small", 256, 0.96)]
OLD, NEW = 1, 2
WRITE_REFUSED = 100  # the exit status of an app that ended well after a write had failed

# Children fork from a parent that has imported all this and has no threads, so a run costs no start-up.
FORKS = multiprocessing.get_context("forkserver")
BRIDGE_IMPORTS = ["filelock", "onnxruntime", "shrinkship_bridge.trial", "shrinkship_bridge.updater"]
FORKS.set_forkserver_preload([*BRIDGE_IMPORTS, "tests.bridge.app", "tests.bridge.proxy", "tests.servers"])


@dataclass(frozen=True)
class Device:
    folder: Path
    name: str
    bundle: Path | None

    def open(self, timeout_s=20):
        bridge = Bridge.from_config(
            self.folder / "device.json", self.folder / "cache", profile=PROFILE, timeout_s=timeout_s
        )
        return bridge.model(self.name, bundled=self.bundle)


def live(device, timeout_s, only_io, strike_at, max_file_bytes, counted):
    """One life of an app. At call number `strike_at` it is killed, or files stop growing past `max_file_bytes`."""
    calls, refused = itertools.count(), []
    signal.signal(signal.SIGXFSZ, lambda *_: refused.append(True))

    def watch(_frame, event, function):
        if event == "c_call" and (not only_io or function.__name__ in IO_CALLS) and next(calls) == strike_at:
            if max_file_bytes is None:
                os.kill(os.getpid(), signal.SIGKILL)
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    sys.setprofile(watch if strike_at is not None else None)
    with device.open(timeout_s) as model:
        model.update()
        if model.reload():
            model.run(X)
    sys.setprofile(None)
    if counted:
        counted.send(next(calls))
    sys.exit(WRITE_REFUSED if refused else 0)


def in_child(device, timeout_s=20, only_io=False, strike_at=None, max_file_bytes=None, counted=None):
    child = FORKS.Process(target=live, args=(device, timeout_s, only_io, strike_at, max_file_bytes, counted))
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode


class Experiment:
    def __init__(self, server, proxy, folder):
        self.proxy = proxy
        self.app = app = App(server, proxy.url, "model", folder)
        app.publish(specs=SPECS)
        app.config()
        self.devices = {
            start: Device(folder, app.name, app.bundle(OLD) if start == "bundled" else None) for start in STARTS
        }
        for start, device in self.devices.items():
            app.cache.mkdir(parents=True)
            if start != "empty":
                with device.open() as model:
                    model.update()
            app.cache.rename(folder / start)
        app.publish(specs=SPECS)
        self.lengths = {(start, only_io): self._calls(start, only_io) for start in STARTS for only_io in (False, True)}
        self.replies = {start: self._replies(start) for start in STARTS}
        self.recorded = [each for each in proxy.exchanges if each.body]

    def run(self, fault, start, rng):
        """The release that the next open finds (None for none), whether the fault was set off, and what is wrong."""
        device = self._reset(start)
        only_io = fault != "killed at any call"
        strike_at = rng.randrange(self.lengths[start, only_io])
        if fault.startswith("killed"):
            code = in_child(device, only_io=only_io, strike_at=strike_at)
            struck = code == -signal.SIGKILL
        elif fault == "full disk":
            limit = int(self.app.variant(NEW).file.size ** rng.random()) - 1
            code = in_child(device, only_io=True, strike_at=strike_at, max_file_bytes=limit)
            struck = code == WRITE_REFUSED
        else:
            spoiled = []
            self.proxy.spoil = self._spoiler(fault, rng.randrange(self.replies[start]), rng, spoiled)
            code = in_child(device, timeout_s=0.25 if fault == "stalled" else 20)
            self.proxy.spoil, struck = None, bool(spoiled)
        if code not in (0, WRITE_REFUSED) and not (fault.startswith("killed") and struck):
            return None, struck, f"the app ended with status {code}"
        with device.open() as model:
            return model.release, struck, self._wrong(model, start)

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
                else:
                    exchange.cut_at, exchange.stall = at, fault == "stalled"

        return spoil

    def _reset(self, start):
        shutil.rmtree(self.app.cache, ignore_errors=True)
        shutil.copytree(self.app.folder / start, self.app.cache)
        return self.devices[start]

    def _calls(self, start, only_io):
        ours, theirs = FORKS.Pipe()
        if code := in_child(self._reset(start), only_io=only_io, strike_at=-1, counted=theirs):
            sys.exit(f"an update with no fault ended with status {code}")
        return ours.recv()

    def _replies(self, start):
        before = len(self.proxy.exchanges)
        in_child(self._reset(start))
        return sum(bool(each.body) for each in self.proxy.exchanges[before:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    counts = {fault: Counter() for fault in FAULTS}
    with TemporaryDirectory() as folder, serving(Path(folder)) as server, proxying(server.url) as proxy:
        experiment = Experiment(server, proxy, Path(folder))
        for number in range(arguments.runs):
            fault, start = FAULTS[number % len(FAULTS)], STARTS[number % len(STARTS)]
            release, struck, wrong = experiment.run(fault, start, random.Random(f"{arguments.seed}/{number}"))
            counts[fault].update(["runs", "wrong" if wrong else release, *["struck"] * struck])
            proxy.exchanges.clear()
            if wrong:
                print(f"run {number}, {fault}, from {start}: {wrong}", flush=True)
            if number % 100 == 99:
                print(f"{number + 1} runs done", file=sys.stderr, flush=True)
    counts["all"] = sum(counts.values(), Counter())
    print("| Fault | Runs | Fault set off | On the old model | On the new | Still none | Wrong |\n" + "|---" * 7 + "|")
    for fault, count in counts.items():
        print(f"| {fault} |", *(f"{count[key]} |" for key in ("runs", "struck", OLD, NEW, None, "wrong")))
    return 1 if counts["all"]["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
