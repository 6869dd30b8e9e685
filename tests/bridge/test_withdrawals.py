"""What a device must leave, whatever is in the way, and what must never leave it with nothing."""

import json
import resource
import shutil
import signal
from contextlib import contextmanager

import pytest

from shrinkship import keys
from shrinkship_bridge import Bridge
from tests.bridge.app import PROFILE, App, X
from tests.families import Spec
from tests.servers import serving


def face(space):
    return [Spec("small", 32, 0.96, threshold=0.5, space=space)]


@contextmanager
def full_disk():
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("failure", ["declined", "untried", "broken"])
def test_the_min_release_of_a_candidate_that_never_passed_binds_nothing(app, failure):
    app.publish(specs=[Spec("small", 32, 0.96)])
    model = app.installed() if failure == "untried" else app.open()
    broken = {"sample": app.variant(1).sample} if failure == "broken" else {}
    app.publish_altered([Spec("small", 32, 0.96)], percent=99.999, min_release=2, **broken)
    model.update(allow=lambda _: failure != "declined")
    app.server.client.rollback(app.name)
    assert model.update().error is None
    model.reload()
    assert app.gives_output_of(model, 1)


def test_the_min_release_of_a_broken_bundle_binds_nothing(app):
    app.publish()
    app.installed()
    app.publish_altered(percent=0, min_release=2, sample=app.variant(1, "large").sample)
    assert app.open(bundled=app.bundle(2)).release == 1


def test_a_withdrawal_holds_on_a_full_disk_and_outlasts_the_process(app):
    for _ in range(2):
        app.publish()
        model = app.installed()
    app.server.client.rollback(app.name)
    with full_disk():
        result = model.update()
    assert (result.status, result.release, model.release) == ("pending", 1, 1)
    assert "cannot be written" in str(result.error)
    assert app.open().release == 1
    app.server.client.rollout(app.name, 2, force=True)
    assert app.installed().release == 2


def test_a_device_goes_back_though_the_download_of_the_stable_release_fails(app, proxy):
    for _ in range(2):
        app.publish()
        model = app.installed()
    app.publish()
    app.server.client.withdraw(app.name, 2)
    proxy.spoil = lambda exchange: setattr(exchange, "cut_at", 0 if exchange.is_patch else None)
    result = model.update()
    assert (result.status, result.release, result.error is None) == ("pending", 1, False)


@pytest.mark.parametrize("holds_the_way_back", [True, False])
def test_a_withdrawn_face_model_stops_without_consent_and_the_app_is_told(app, holds_the_way_back):
    app.publish(specs=face("old"))
    model = app.open()
    if holds_the_way_back:
        model.update()
    app.publish(specs=face("new"))
    model.accept_space("new")
    model = app.installed()
    app.server.client.rollback(app.name)
    result = model.update()
    assert (result.status, result.release, result.stale_space, model.release) == ("pending", 1, "new", 1)
    model = app.open()
    assert (model.release, model.stale_space, model.threshold, model.threshold_for("old")) == (1, "new", None, 0.5)
    result = model.update()
    assert (result.status, result.space, result.stale_space) == ("needs_consent", "old", "new")
    model.accept_space(result.space)
    assert (model.stale_space, model.threshold, app.open().threshold) == (None, 0.5, 0.5)
    assert model.update().status == "current"


def test_a_way_back_that_matches_the_templates_comes_first(app):
    app.publish(specs=face("old"))
    app.publish(specs=face("old"))
    model = app.installed()
    app.server.client.rollback(app.name)
    app.publish(specs=face("new"), percent=99.999)
    result = model.update()
    assert (result.status, result.release, result.stale_space) == ("pending", 1, None)


def test_a_cleared_cache_lets_no_other_space_in_and_takes_no_loaded_model_away(app):
    app.publish(specs=face("old"))
    model = app.installed()
    [template] = model.run(X)
    app.publish(specs=face("new"))
    for opened in (lambda: model, app.open):
        shutil.rmtree(app.cache.parent)
        assert opened().update().status == "needs_consent"
    assert model.reload()
    assert (model.run(X)[0] == template).all()
    model.accept_space("new")
    assert app.installed().space == "new"
    shutil.rmtree(app.cache.parent)
    assert app.open().update().status == "activated"


def test_a_device_that_moves_to_another_server_leaves_what_it_got_from_the_first(app, tmp_path):
    for release in (1, 2):
        app.publish(min_release=release)
        app.open().update()
    app.open().run(X)
    (tmp_path / "second").mkdir()
    with serving(tmp_path / "second") as second:
        moved = App(second, second.url, app.name, app.folder)
        moved.keys += app.keys
        model = moved.open()
        assert (model.release, model.update().status) == (2, "unavailable")
        assert not (app.cache / "reports.json").exists()
        moved.publish(specs=[Spec("small", 48, 0.96)])
        assert model.update().status == "pending"
        model.reload()
        assert moved.gives_output_of(model, 1)
        assert model.update().status == "current"


@pytest.mark.parametrize("held", ["a higher bundle", "the same number in a cache of 0.1.0"])
def test_another_servers_release_replaces(app, tmp_path, held):
    for _ in range(2 if held == "a higher bundle" else 1):
        release = app.publish()
    options = {"bundled": app.bundle(release)} if held == "a higher bundle" else {}
    app.installed(**options)
    if not options:
        state = json.loads((app.cache / "state.json").read_bytes())
        (app.cache / "state.json").write_text(json.dumps(state | {"origin": None}))
    (tmp_path / "second").mkdir()
    with serving(tmp_path / "second") as second:
        moved = App(second, second.url, app.name, app.folder)
        moved.publish(specs=[Spec("small", 48, 0.96)])
        moved.keys += app.keys
        moved.installed(**options)
        model = moved.open(**options)
        assert (moved.gives_output_of(model, 1), model.update().status) == (True, "current")


def test_a_server_under_a_new_address_changes_nothing(app):
    """Not the withdrawn bundle, not a download, and not the release that waits for consent."""
    app.publish(specs=face("old"))
    options = {"bundled": app.bundle(1)}
    app.publish(specs=face("old"))
    app.installed(**options)
    app.server.client.withdraw(app.name, 1)
    app.url = app.server.url
    model = app.open(**options)
    result = model.update()
    assert (model.release, result.status, result.downloaded_bytes) == (2, "current", 0)
    app.publish(specs=face("new"))
    app.url = app.url.replace("127.0.0.1", "localhost")
    model = app.open(**options)
    assert (model.update().status, model.reload(), model.space) == ("needs_consent", True, "old")


def test_a_dropped_key_stops_its_release_at_once_but_waives_no_consent(app, tmp_path):
    app.publish(specs=face("old"))
    options = {"bundled": app.bundle(1)}
    app.publish(specs=face("old"))
    app.installed(**options)
    app.publish(specs=face("new"))
    keys.make_key(tmp_path / "new.pem")
    app.server.client.sign_again(app.name, 3, signing_key=tmp_path / "new.pem", trusted_keys=app.keys)
    app.keys = [tmp_path / "new.pem"]
    model = app.open(**options)
    model.update()
    assert (model.release, model.update().status) == (1, "needs_consent")
    assert (app.installed(**options).space, app.open(**options).threshold) == ("old", 0.5)


def test_a_withdrawal_on_a_full_disk_covers_every_bundled_variant(app):
    app.publish()
    app.installed()
    app.publish()
    model = app.open(bundled=app.bundle(2, variants=["small", "large"]))
    app.server.client.rollback(app.name)
    with full_disk():
        model.update()
    assert model.release == 1


def test_a_withdrawal_reaches_a_face_model_whose_cache_was_cleared(app):
    app.publish(specs=face("old"))
    app.publish(specs=face("new"))
    model = app.installed()
    shutil.rmtree(app.cache.parent)
    app.server.client.rollback(app.name)
    assert (model.update().stale_space, model.release, model.threshold) == ("new", 1, None)


def test_a_first_launch_on_a_full_disk_remembers_the_space(app):
    app.publish(specs=face("old"))
    bundle, config = app.bundle(1), app.config()
    with full_disk():
        model = Bridge.from_config(config, app.cache.parent, profile=PROFILE).model(app.name, bundled=bundle)
    app.publish(specs=face("new"))
    assert (model.space, model.update().status) == ("old", "needs_consent")
