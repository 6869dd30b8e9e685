"""A device against the real server, on a good day and on a bad connection."""

import gzip
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shrinkship_bridge import Bridge, NetworkError, NotReadyError, StorageError
from shrinkship_bridge.protocol.basics import MB
from tests.bridge.app import App, X
from tests.families import Spec
from tests.servers import serving

OFFLINE = """
import sys
def refuse(event, arguments):
    assert not event.startswith("socket."), event
sys.addaudithook(refuse)
"""
FILLS_UP = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (%d, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
result = model.update()
print(result.status, type(result.error).__name__, model.reload(), model.release)
"""
RUN = """
import numpy as np
print(model.run(np.linspace(0, 1, 64, dtype=np.float32).reshape(1, 64))[0].tobytes().hex())
print([name for name in ("torch", "urllib3", "ssl", "cryptography", "securesystemslib") if name in sys.modules])
"""


def test_a_new_process_gives_the_same_output_with_the_server_stopped_and_no_torch(tmp_path):
    with serving(tmp_path) as server:
        app = App(server, server.url, "digits", tmp_path)
        app.publish()
        model = app.open()
        assert model.update().status == "activated"
        [output] = model.run(X)
    process = app.in_new_process(before=OFFLINE, after=RUN)
    assert process.stdout.splitlines() == [output.tobytes().hex(), "[]"], process.stderr
    result = model.update()
    assert (result.status, result.release, type(result.error)) == ("failed", 1, NetworkError)


def test_the_first_update_activates_the_variant_of_the_tier(app):
    app.publish()
    model = app.open(profile={"ram_mb": 8000})
    with pytest.raises(NotReadyError, match=r"call update\(\)"):
        model.run(X)
    result = model.update()
    assert (result.status, result.release, result.variant, result.tier) == ("activated", 1, "large", "flagship")
    assert not result.patched
    assert app.gives_output_of(model, 1, "large")
    assert model.assets["labels.txt"].read_text().startswith("digit 0")
    again = model.update()
    assert (again.status, again.downloaded_bytes) == ("current", 0)
    assert app.cache_is_whole()


def test_a_device_describes_itself_well_enough_to_be_served(app, proxy):
    app.publish()
    app.config()
    process = app.in_new_process(
        after=f"print(Bridge.from_config('device.json', 'other').model({app.name!r}).update().status)"
    )
    assert (process.stdout, process.stderr) == ("activated\n", "")
    assert "executorch-1.6-xnnpack_onnxruntime-" in proxy.exchanges[0].path


def test_the_next_release_comes_as_a_patch_and_waits_for_a_reload(app):
    app.publish()
    model = app.open()
    full = model.update().downloaded_bytes
    app.publish()
    result = model.update()
    assert (result.status, result.release, result.patched) == ("pending", 2, True)
    assert result.downloaded_bytes < full / 2
    assert app.gives_output_of(model, 1)
    assert (model.update().status, model.update().downloaded_bytes) == ("pending", 0)
    model.reload()
    assert app.gives_output_of(model, 2)


def test_only_the_active_and_previous_releases_stay_on_disk(app):
    for _ in range(3):
        app.publish()
        model = app.installed()
    model.update()
    assert [app.cached(release).exists() for release in (1, 2, 3)] == [False, True, True]


@pytest.mark.parametrize("headers", [{}, {"Content-Length": None}], ids=["stated length", "no length"])
def test_a_cut_download_resumes_at_once(app, proxy, headers):
    app.publish()

    def cut_first_tries(exchange):
        if exchange.is_patch and exchange.status == 200:
            exchange.cut_at, exchange.headers = len(exchange.body) // 2, headers

    proxy.spoil = cut_first_tries
    model = app.open()
    result = model.update()
    assert result.status == "activated"
    assert result.downloaded_bytes == sum(len(each.body) for each in proxy.exchanges if each.status == 200)
    assert app.gives_output_of(model, 1)


def test_a_stalled_download_times_out_and_the_next_update_resumes_it(app, proxy):
    app.publish()

    def stall(exchange):
        if exchange.is_patch:
            exchange.cut_at, exchange.stall = (5000 if exchange.status == 200 else 0), True

    proxy.spoil = stall
    model = app.open(bridge={"timeout_s": 0.5})
    assert (model.update().status, model.ready) == ("failed", False)
    proxy.spoil, proxy.exchanges = None, []
    assert app.open().update().status == "activated"
    assert "bytes=5000-" in [each.request_headers.get("Range") for each in proxy.exchanges]


def test_a_partial_download_that_rotted_is_started_again(app):
    app.publish()
    patch = app.server.offer(app.name).stable.patches[0].file
    (app.cache / "partial").mkdir(parents=True)
    (app.cache / "partial" / patch.sha256).write_bytes(b"rot")
    assert app.open().update().status == "activated"


def test_the_app_can_decline_watch_and_cancel_a_download(app, proxy):
    app.publish(specs=[Spec("small", 2048, 0.96)])
    model, sizes, seen, cancel = app.open(), [], [], threading.Event()
    assert model.update(allow=sizes.append).status == "deferred"
    assert not any(each.is_patch for each in proxy.exchanges)
    assert model.update(progress=lambda *_: cancel.set(), cancel=cancel).status == "deferred"
    result = model.update(progress=lambda done, total: seen.append((done, total)))
    assert result.status == "activated"
    assert result.downloaded_bytes < sizes[0]
    assert seen[-1] == (sizes[0], sizes[0])


@pytest.mark.parametrize("full", ["disk", "quota"])
def test_with_no_room_the_download_never_starts_and_the_old_model_stays(app, proxy, monkeypatch, full):
    app.publish()
    app.installed()
    app.publish()
    if full == "disk":
        usage = shutil.disk_usage(app.cache)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    model = app.open(bridge={"max_cache_mb": 0.015 if full == "quota" else None})
    proxy.exchanges = []
    result = model.update()
    assert isinstance(result.error, StorageError)
    assert full in result.reason
    assert not any(each.is_patch for each in proxy.exchanges)
    assert app.gives_output_of(model, 1)


@pytest.mark.parametrize(
    ("width", "max_bytes"), [(32, 100), (32, 5000), (64, 5000)], ids=["state file", "patched file", "download"]
)
def test_a_disk_that_fills_in_the_middle_of_a_write_leaves_the_old_model_and_no_debris(app, width, max_bytes):
    app.publish(specs=[Spec("small", 32, 0.96)])
    app.installed()
    app.publish(specs=[Spec("small", width, 0.96)])
    process = app.in_new_process(after=FILLS_UP % max_bytes)
    assert process.stdout == "failed StorageError True 1\n", process.stderr
    assert app.cache_is_whole()
    assert app.gives_output_of(app.installed(), 2)


def test_a_quota_with_room_for_two_releases_gives_up_the_previous_one_only_if_that_is_enough(app):
    specs = [Spec("small", 512, 0.96)]
    for _ in range(2):
        app.publish(specs=specs)
        app.installed()
    app.publish(specs=specs)
    one = app.variant(1).file.size / MB
    assert isinstance(app.open(bridge={"max_cache_mb": 1.5 * one}).update().error, StorageError)
    assert app.cached(1).exists()
    assert app.installed(bridge={"max_cache_mb": 2.5 * one}).release == 3
    assert [app.cached(release).exists() for release in (1, 2, 3)] == [False, True, True]


def test_several_models_share_a_cache_and_its_quota(app, proxy):
    other = App(app.server, proxy.url, f"{app.name}-other", app.folder)
    app.publish()
    other.publish(specs=[Spec("small", 40, 0.96)])
    app.installed()
    assert "quota" in other.open(bridge={"max_cache_mb": 0.03}).update().reason
    assert other.gives_output_of(other.installed(), 1)
    assert app.gives_output_of(app.open(), 1)


def test_several_processes_on_one_cache_download_once(app, proxy):
    app.publish()
    app.config()
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(app.in_new_process, after="model.update()\nprint(model.release)") for _ in range(2)]
    assert [run.result().stdout for run in runs] == ["1\n"] * 2
    assert (sum(each.is_patch for each in proxy.exchanges), len(proxy.reports("trial"))) == (2, 1)


def test_a_cache_that_cannot_be_written_still_runs_the_bundled_release(app):
    app.publish()
    app.cache.parent.write_text("a file where the folder should be")
    model = app.open(bundled=app.bundle(1))
    assert isinstance(model.update().error, StorageError)
    assert app.gives_output_of(model, 1)


def test_retry_after_is_respected_unless_the_clock_goes_back(app, proxy):
    app.publish()

    def busy(exchange):
        exchange.status, exchange.headers = 503, {"Retry-After": 600}

    proxy.spoil = busy
    assert app.open().update().check_after_s >= 600
    proxy.spoil = None
    assert (app.open().update().status, len(proxy.exchanges)) == ("deferred", 1)
    app.next_day(-10_000)
    assert app.open().update().status == "activated"


@pytest.mark.parametrize(
    ("status", "headers", "body", "reason"),
    [
        (200, {}, b"<html>Log in to the hotel's wifi</html>", "offer is not valid"),
        (200, {}, b'{"format": 2}', "format 2"),
        (200, {"Content-Encoding": "gzip"}, gzip.compress(b" " * 10_000_000), "longer than"),
        (200, {"Content-Encoding": "gzip"}, b"not gzip", "connection failed"),
        (302, {"Location": "/elsewhere"}, b"", "status 302"),
        (500, {"Retry-After": "soon"}, b"", "status 500"),
    ],
    ids=["portal", "newer", "endless", "not gzip", "redirect", "error"],
)
def test_a_bad_reply_takes_no_model_away_and_the_device_backs_off(app, proxy, status, headers, body, reason):
    app.publish()
    model = app.installed()

    def spoil(exchange):
        exchange.status, exchange.headers, exchange.body = status, headers, body

    proxy.spoil = spoil
    first, second = model.update(), model.update()
    assert first.status == "failed"
    assert reason in first.reason
    assert second.check_after_s > first.check_after_s
    assert app.open().release == 1


def test_an_endless_patch_is_cut_off_at_its_stated_length(app, proxy):
    app.publish()

    def pad(exchange):
        if exchange.is_patch:
            exchange.body += bytes(1_000_000)

    proxy.spoil = pad
    assert "longer than" in app.open().update().reason
    assert app.cache_is_whole()


def test_plain_http_is_refused_off_loopback(app, monkeypatch):
    app.publish()
    app.url = "http://models.invalid"
    model = app.open()
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("a request was made"))
    assert "use HTTPS" in model.update().reason


def test_updates_at_the_same_time_download_once(app, proxy):
    app.publish()
    models = [app.open() for _ in range(3)]
    threads = [threading.Thread(target=model.update) for model in models]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [model.release for model in models] == [1, 1, 1]
    assert sum(each.is_patch for each in proxy.exchanges) == 2  # the variant and its labels


def test_an_update_writes_not_even_the_speed_probe_beside_a_newer_cache(app):
    app.publish()
    app.cache.mkdir(parents=True)
    (app.cache / "state.json").write_text('{"format": 99}')
    assert Bridge.from_config(app.config(), app.cache.parent).model(app.name).update().status == "failed"
    assert not (app.cache.parent / "_speed.json").exists()
