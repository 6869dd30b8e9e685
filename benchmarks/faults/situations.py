"""Faults that need releases of their own. Each function prepares them, and returns the function for one run.

Each takes an app, and an app of the same name and cache that uses another server.
"""

import signal
from functools import partial
from unittest.mock import patch

from benchmarks.faults.interruptions import NEW, OLD, SPECS
from benchmarks.faults.launches import STRUCK, Device, Outcome, Strike, count_calls, fill_disk, launch, send
from shrinkship_bridge import runtimes
from tests.bridge.app import resident
from tests.families import Spec

KILL = partial(send, signal.SIGKILL)


def _device(app, **options):
    app.cache.mkdir(parents=True, exist_ok=True)
    device = Device(app.config(), app.cache, app.folder / "saved", **options)
    device.save()
    return device


def _judged(app, model, struck, release, name="small"):
    right = model.ready and app.gives_output_of(model, release, name)
    found = f"it runs release {model.release}, variant {model.variant}: {model.reason}"
    return Outcome(model.release, struck, None if right else found)


def withdrawn_on_a_full_disk(app, _elsewhere):
    """The next launch, with no further update, must be back on the old release."""
    for _ in (OLD, NEW):
        app.publish(specs=SPECS)
        app.installed().close()
    app.server.client.rollback(app.name)
    device = _device(app)
    calls = count_calls(device, "io")

    def run(_number, rng):
        fill = partial(fill_disk, rng.choice([0, rng.randrange(1024)]))
        status = launch(device.reset(), Strike("io", int(calls * rng.random() ** 2), fill))
        if status not in (0, STRUCK):
            return Outcome(None, True, f"the app ended with status {status}")
        with device.open() as model:
            return _judged(app, model, status == STRUCK, OLD)

    return run


def failed_min_release(app, _elsewhere):
    """A new phone declines a broken candidate, or tries it, or is killed. After the rollback it must get the old."""
    app.publish(specs=SPECS)
    app.publish_altered(SPECS, percent=0, min_release=NEW, sample=app.variant(OLD).sample)
    device, client = _device(app), app.server.client
    client.set_guard(app.name, False)  # or it would roll the candidate back before the run does
    calls = count_calls(device, "io")

    def run(number, rng):
        client.rollout(app.name, NEW, percent=99.999, force=True)
        strike = Strike("io", rng.randrange(calls), KILL) if number % 3 == 2 else None
        launch(device.reset(), strike, declines=number % 3 == 1)
        client.rollback(app.name)
        with device.open() as model:
            model.update()
            model.reload()
            return _judged(app, model, True, OLD)

    return run


def cleared_cache(app, _elsewhere):
    """Some or all of the cache goes while another embedding space is on offer, which must wait for consent."""
    app.publish(specs=[Spec("small", 32, 0.96, threshold=0.5, space="enrolled")])
    app.installed().close()
    app.publish(specs=[Spec("small", 32, 0.96, threshold=0.5, space="another")])
    device = _device(app)

    def run(_number, rng):
        files = sorted(path for path in device.reset().cache.rglob("*") if path.is_file())
        for path in rng.sample(files, rng.choice([len(files), rng.randint(1, len(files))])):
            path.unlink()
        launch(device)
        with device.open() as model:
            result = model.update()
            if result.status != "needs_consent":
                return Outcome(model.release, True, f"the update gave {result}")
            return _judged(app, model, True, OLD) if model.ready else Outcome(None, True, None)

    return run


def another_server(app, elsewhere):
    """Both servers have a release 1. The app is killed in its first launch after moving, and must get the other."""
    app.publish(specs=SPECS)
    app.installed().close()
    elsewhere.keys += app.keys
    elsewhere.publish(specs=[Spec("small", 48, 0.96)])
    device = _device(elsewhere)
    calls = count_calls(device, "io")

    def run(_number, rng):
        struck = launch(device.reset(), Strike("io", rng.randrange(calls), KILL)) == -signal.SIGKILL
        with device.open() as model:
            if not model.ready:
                return Outcome(None, struck, f"no model: {model.reason}")
            model.update()
            model.reload()
            return _judged(elsewhere, model, struck, 1)._replace(release=NEW)

    return run


def busy_trials(app, _elsewhere):
    """The app takes 60 MB during the better variant's first trials. Within five days it must run that variant."""
    app.publish(specs=[Spec("small", 32, 0.91), Spec("large", 128, 0.96)])
    device = _device(app, profile={"ram_mb": 8000}, options={"max_memory_mb": 40, "max_p95_ms": 1000})
    load = runtimes.load

    def run(_number, rng):
        busy, photos = rng.randint(1, 6), []

        def load_while_busy(runtime, path):
            if path == app.cached(OLD, "large") and len(photos) < busy:
                photos.append(resident(60_000_000))
            return load(runtime, path)

        device.reset()
        with patch.object(runtimes, "load", load_while_busy):
            for day in range(5):
                with device.open(days_later=day * 1.01) as model:
                    model.update()
                    model.reload()
        with device.open(days_later=5) as model:
            return _judged(app, model, bool(photos), OLD, "large")

    return run


SITUATIONS = {
    "withdrawn on a full disk": withdrawn_on_a_full_disk,
    "failed candidate with a minimum": failed_min_release,
    "cleared cache": cleared_cache,
    "another server": another_server,
    "busy trials": busy_trials,
}
