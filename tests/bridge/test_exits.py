"""An app that is closed, killed, suspended or forked."""

import os
import signal
import threading
import warnings
from contextlib import contextmanager

import pytest
from filelock import FileLock

from shrinkship_bridge import runtimes
from shrinkship_bridge.local import cache
from tests.bridge.app import X
from tests.families import Spec

ONE = [Spec("small", 32, 0.96)]
END_AT_LOAD = """
import os, signal, sys, threading, time
from shrinkship_bridge import runtimes
signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background ignores these two
signal.signal(signal.SIGHUP, signal.SIG_DFL)
def end(runtime, path):
    %s
    time.sleep(60)
runtimes.load = end
"""
# The trial runs on another thread, where Python's own signal handlers cannot be set.
ON_A_THREAD = """
import shrinkship_bridge
open_model = shrinkship_bridge.Bridge.model
def on_a_thread(*given):
    thread = threading.Thread(target=open_model, args=given, daemon=True)
    thread.start()
    while thread.is_alive():
        time.sleep(0.01)
shrinkship_bridge.Bridge.model = on_a_thread
"""


def by(name):
    return END_AT_LOAD % f"os.kill(os.getpid(), signal.{name})"


def verdicts(proxy):
    return [(each["release"], each["verdict"]) for each in proxy.reports("trial")]


@pytest.fixture
def pending(app):
    """Release 1 runs, and release 2 waits for its trial."""
    app.publish(specs=ONE)
    model = app.installed()
    app.publish(specs=ONE)
    assert model.update().status == "pending"
    return model


@contextmanager
def raising_at_load(error):
    def fail(*_):
        raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtimes, "load", fail)
        with pytest.raises(error):
            yield


def die_in_trial(app, launch):
    """Leave the cache as a SIGKILL would."""
    with raising_at_load(SystemExit):
        launch()
    (app.cache / "trial.exit").write_bytes(b"")


def test_closing_the_app_in_a_trial_is_no_crash(app, proxy, pending):
    endings = [by("SIGTERM"), by("SIGINT"), by("SIGHUP") + ON_A_THREAD, by("SIGINT") + ON_A_THREAD]
    codes = [app.in_new_process(each).returncode for each in (*endings, by("SIGKILL"))]
    assert codes == [-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGINT, -signal.SIGKILL]
    assert app.installed().release == 2
    assert verdicts(proxy) == [(1, "passed"), (2, "passed")]


def test_a_handler_that_the_app_sets_during_a_trial_stays(app, pending):
    before = """
import signal
from shrinkship_bridge import runtimes
load = runtimes.load
runtimes.load = lambda *given: (signal.signal(signal.SIGTERM, lambda *_: print("handled")), load(*given))[1]
"""
    assert app.in_new_process(before, "signal.raise_signal(signal.SIGTERM)").stdout == "handled\n"


def test_a_model_that_hangs_is_given_up_and_is_reported_as_slow(app, proxy, pending):
    for _ in range(8):
        with raising_at_load(KeyboardInterrupt):
            app.open()
    assert app.installed().release == 1
    assert verdicts(proxy)[-1] == (2, "slow")


@pytest.mark.parametrize("bundled", [False, True])
def test_two_unexplained_deaths_take_away_no_only_model_and_report_no_crash(app, proxy, bundled):
    app.publish(specs=ONE)
    options = {"bundled": app.bundle(1)} if bundled else {}
    for _ in range(2):
        die_in_trial(app, lambda: app.open(**options).update())
    model = app.open(**options)
    assert (model.release, model.reason, model.update().status) == (1, "", "current")
    assert verdicts(proxy) == [(1, "passed")]


def test_an_only_model_that_keeps_crashing_leaves_the_app_time_to_report_it(app, proxy):
    app.publish(specs=ONE)
    for _ in range(3):
        die_in_trial(app, lambda: app.open().update())
    model = app.open()
    assert "process died" in model.update().reason
    assert [(each["verdict"], each["repeat"]) for each in proxy.reports("trial")] == [
        ("crashed", False),
        ("crashed", True),
    ]
    app.now += 60
    assert model.reload()


def test_a_suspended_process_that_holds_the_locks_stops_neither_the_model_nor_a_withdrawal(app, monkeypatch):
    monkeypatch.setattr(cache, "EDIT_WAIT_S", 0.1)
    for _ in range(2):
        app.publish(specs=ONE)
        app.installed()
    app.publish(specs=ONE)
    app.open().update()
    with FileLock(app.cache / "state.lock"), FileLock(app.cache / "update.lock"):
        model = app.open(bridge={"timeout_s": 1})
        assert model.release == 2
        assert "has held state.lock" in model.reason
        app.server.client.rollout(app.name, 1)
        assert model.update().status == "pending"
        assert (model.release, app.open().release) == (1, 1)
        assert model.update().status == "deferred"
    assert app.installed().release == 1
    assert not list(app.cache.glob("recalled-*"))


def test_cancel_ends_the_wait_for_a_lock_and_a_trial(app, proxy, monkeypatch):
    app.publish(specs=ONE)
    model, cancel, load = app.open(bridge={"timeout_s": 3600}), threading.Event(), runtimes.load
    monkeypatch.setattr(runtimes, "load", lambda *given: (cancel.set(), load(*given))[1])
    for _ in range(3):
        cancel.clear()
        assert (model.update(cancel=cancel).status, model.ready) == ("deferred", False)
    with FileLock(app.cache / "update.lock"):
        assert "cancelled" in model.update(cancel=cancel).reason
    assert model.update().status == "activated"
    assert verdicts(proxy) == [(1, "passed")]


@pytest.mark.parametrize("call", ["run", "reload"])
def test_a_child_that_is_forked_during_a_call_can_run_the_model(app, monkeypatch, call):
    app.publish(specs=ONE)
    expected, inside, done, load = (
        app.installed().run(X)[0].tobytes(),
        threading.Event(),
        threading.Event(),
        runtimes.load,
    )

    def waiting(work):
        def wait_first(*given):
            if threading.current_thread().name == call:
                inside.set()
                done.wait()
            return work(*given)

        return wait_first

    monkeypatch.setattr(runtimes, "load", waiting(lambda *given: waiting(load(*given))))
    model = app.open()
    thread = threading.Thread(target=getattr(model, call), args=[X] if call == "run" else [], name=call)
    thread.start()
    inside.wait()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            signal.alarm(30)
            os._exit(model.run(X)[0].tobytes() != expected)
        finally:
            os._exit(2)
    done.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
