"""One launch of an app, in a process of its own, with a fault at a chosen call into native code."""

import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shrinkship_bridge import Bridge
from shrinkship_bridge.local.device import Clock
from shrinkship_bridge.protocol.basics import DAY_S
from tests.bridge.app import PROFILE, X

IO_CALLS = {"open", "write", "flush", "sendfile", "fsync", "replace", "unlink", "close", "flock", "sendall"}
STRUCK = 100  # the exit status of an app that met its fault and ended well
LIMIT_S = 60

# Children fork from a parent that has imported all this and has no threads, so a run costs no start-up.
FORKS = multiprocessing.get_context("forkserver")
BRIDGE_IMPORTS = ["filelock", "onnxruntime", "shrinkship_bridge.runtimes.trial", "shrinkship_bridge.update.updater"]
FORKS.set_forkserver_preload([*BRIDGE_IMPORTS, __name__])

_cancel, _struck = threading.Event(), threading.Event()


class Outcome(NamedTuple):
    """The release that the next open finds (None for none), whether the fault was set off, and what is wrong."""

    release: int | None
    struck: bool
    wrong: str | None


@dataclass(frozen=True)
class Device:
    """`saved` is the cache that each run starts from. `options` are those of `Bridge.model`."""

    config: Path
    cache: Path
    saved: Path
    profile: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    def open(self, timeout_s=20, days_later=0):
        clock = Clock(lambda: time.time() + days_later * DAY_S)
        profile = PROFILE | self.profile
        bridge = Bridge.from_config(self.config, self.cache.parent, profile=profile, timeout_s=timeout_s, clock=clock)
        return bridge.model(self.cache.name, **self.options)

    def save(self):
        shutil.copytree(self.cache, self.saved)

    def reset(self):
        shutil.rmtree(self.cache, ignore_errors=True)
        shutil.copytree(self.saved, self.cache)
        return self


class Strike(NamedTuple):
    """Do `act` at call number `at`, `among` all calls, those of "io", or those in a "trial"."""

    among: str = "all"
    at: int = -1
    act: Callable[[], None] | None = None


def send(number):
    os.kill(os.getpid(), number)


def cancel():
    _cancel.set()
    _struck.set()


def fill_disk(max_file_bytes):
    signal.signal(signal.SIGXFSZ, lambda *_: _struck.set())
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))


def start(device, strike=None, timeout_s=20, declines=False, counted=None):
    child = FORKS.Process(target=_live, args=(device, strike, timeout_s, declines, counted))
    child.start()
    return child


def status_of(child):
    """None for one that does not end."""
    child.join(LIMIT_S)
    status = child.exitcode
    child.kill()
    return status


def launch(device, strike=None, **options):
    return status_of(start(device, strike, **options))


def count_calls(device, among):
    ours, theirs = FORKS.Pipe()
    if (status := launch(device.reset(), Strike(among), counted=theirs)) != 0:
        sys.exit(f"an update with no fault ended with status {status}")
    return ours.recv()


def _live(device, strike, timeout_s, declines, counted):
    calls, in_trial = itertools.count(), False

    def watch(frame, event, function):
        nonlocal in_trial
        if event in ("call", "return") and frame.f_code.co_name == "run_trial":
            in_trial = event == "call"
        elif event == "c_call":
            counts = function.__name__ in IO_CALLS if strike.among == "io" else in_trial or strike.among == "all"
            if counts and next(calls) == strike.at:
                strike.act()

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a run in the background ignores these two
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    sys.setprofile(strike and watch)
    try:
        with device.open(timeout_s) as model:
            model.update(allow=lambda _: not declines, cancel=_cancel)
            if model.reload():
                model.run(X)
    except KeyboardInterrupt:
        _struck.set()
    sys.setprofile(None)
    if counted:
        counted.send(next(calls))
    sys.exit(STRUCK if _struck.is_set() else 0)


def fork_during_run(device, after_s):
    """Fork while another thread calls the model without pause. The status is that of the forked process's own call."""
    with device.open() as model:
        expected, done = model.run(X)[0].tobytes(), threading.Event()

        def keep_running():
            while not done.is_set():
                model.run(X)

        thread = threading.Thread(target=keep_running)
        thread.start()
        time.sleep(after_s)
        if not (child := os.fork()):
            signal.alarm(LIMIT_S // 2)
            os._exit(model.run(X)[0].tobytes() != expected)
        done.set()
        thread.join()
    sys.exit(bool(os.waitpid(child, 0)[1]))
