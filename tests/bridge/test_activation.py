"""Trials, crashes, withdrawals, bundles and consent."""

import itertools
import shutil
import signal

import pytest

from shrinkship_bridge import runtimes
from shrinkship_bridge.errors import EngineError
from shrinkship_registry.tiers import Tier
from tests.bridge.app import X
from tests.families import Spec

DIE_AT_LOAD = """
import os, signal
from shrinkship_bridge import runtimes
load = runtimes.load
runtimes.load = lambda runtime, path: os.kill(os.getpid(), signal.SIGKILL) if path.name == %r else load(runtime, path)
"""
DIE_AT_RENAME = """
import itertools, os, signal, sys
renames = itertools.count()
def die(event, arguments):
    if event == "os.rename" and "cache" in os.fspath(arguments[1]).split(os.sep) and next(renames) == %d:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(die)
"""
# Every real call takes between a microsecond and a second, so these settle a trial whatever the machine is doing.
BUDGET_MS, HOPELESS = 1000, 10**7


def verdicts(proxy):
    return [(each["release"], each["variant"], each["verdict"]) for each in proxy.reports("trial")]


def test_a_wrong_output_falls_down_the_list_and_is_reported(app, proxy):
    app.publish(percent=0)
    app.publish_altered(sample=app.variant(1, "large").sample)
    result = app.open().update()
    assert (result.status, result.variant) == ("activated", "large")
    assert "another output" in result.rejected["small"]
    assert verdicts(proxy) == [(2, "small", "wrong_output"), (2, "large", "passed")]
    app.next_day(100)
    assert app.open().update().status == "current"


def test_a_pending_file_that_will_not_load_leaves_the_old_model_and_the_next_variant_follows(app, monkeypatch):
    app.publish()
    model = app.installed()
    app.publish()
    model.update()
    load = runtimes.load

    def refuse(runtime, path):
        if path == app.cached(2):
            raise EngineError("no such operator")
        return load(runtime, path)

    monkeypatch.setattr(runtimes, "load", refuse)
    model.reload()
    assert app.gives_output_of(model, 1)
    assert "no such operator" in model.reason
    assert model.update().variant == "large"
    model.reload()
    assert app.gives_output_of(model, 2, "large")


def test_after_two_crashes_the_previous_model_is_back_and_the_block_expires(app, proxy):
    specs = [Spec("small", 32, 0.96)]
    app.publish(specs=specs)
    model = app.installed()
    app.publish(specs=specs)
    model.update()
    runs = [app.in_new_process(DIE_AT_LOAD % app.cached(2).name, "print(model.release)") for _ in range(3)]
    assert [(run.returncode, run.stdout) for run in runs] == [(-signal.SIGKILL, "")] * 2 + [(0, "1\n")]
    app.next_day(0.5)
    result = model.update()
    assert (result.status, result.release) == ("unavailable", 1)
    assert "process died" in result.reason
    assert verdicts(proxy)[-1] == (2, "small", "crashed")
    app.next_day()
    assert app.installed().release == 2


def test_a_failed_trial_is_reported_even_if_the_next_download_never_ends(app, proxy):
    app.publish()
    model = app.installed()
    app.publish_altered(sample=app.variant(1, "large").sample)
    model.update()
    model.reload()

    def cut(exchange):
        exchange.cut_at = 0 if exchange.is_patch else None

    proxy.spoil = cut
    assert model.update().status == "failed"
    assert verdicts(proxy)[-1] == (2, "small", "wrong_output")


def test_a_download_that_was_never_tried_is_not_reported_as_a_pass(app, proxy):
    app.publish()
    model = app.installed()
    app.publish()
    assert [model.update().status for _ in range(2)] == ["pending"] * 2
    assert verdicts(proxy) == [(1, "small", "passed")]


def test_a_slow_trial_says_why_and_is_tried_again_without_a_download(app, proxy):
    app.publish()
    result = app.open(slowdown=HOPELESS, max_p95_ms=BUDGET_MS).update()
    assert result.status == "unavailable"
    assert "small takes" in result.reason
    assert verdicts(proxy) == [(1, "small", "slow"), (1, "large", "slow")]
    proxy.exchanges = []
    assert app.open(max_p95_ms=BUDGET_MS).update().status == "activated"
    assert not any(each.is_patch for each in proxy.exchanges)


def test_the_trial_has_the_last_word_on_memory(app):
    app.publish(
        specs=[Spec("small", 20_000, 0.96, peak_memory_bytes=1000)], tiers=[Tier("all", 0, 0, 0.02, max_memory_mb=1)]
    )
    app.config()
    assert "MB of memory, and the budget is 1 MB" in app.in_new_process(after="print(model.update().reason)").stdout


def test_a_device_that_steps_down_says_so(app, proxy):
    app.publish(specs=[Spec("small", 32, 0.91), Spec("large", 128, 0.96, peak_memory_bytes=900_000_000)])
    model = app.installed(profile={"ram_mb": 8000}, max_memory_mb=500)
    assert (model.variant, model.stepped_down) == ("small", "entry")
    assert proxy.reports("trial")[0]["stepped_down"]


@pytest.mark.parametrize("reporting", [True, False])
def test_three_slow_days_move_a_device_to_a_faster_variant(app, reporting):
    app.publish(specs=[Spec("small", 32, 0.91, p95_ms=0.1), Spec("large", 128, 0.96, p95_ms=0.2)])
    options = {"profile": {"ram_mb": 8000}, "max_p95_ms": BUDGET_MS, "bridge": {"reporting": reporting}}
    app.installed(**options)
    model, statuses = app.open(slowdown=HOPELESS, **options), []
    for _ in range(3):
        model.run(X)
        app.next_day()
        statuses.append(model.update().status)
    assert statuses == ["current", "current", "pending"]
    assert app.open(**options).variant == "small"


def test_an_upgraded_runtime_gets_a_new_trial_and_no_download(app, proxy):
    app.publish()
    app.installed()
    result = app.open(profile={"runtimes": [{"name": "onnxruntime", "version": "1.40"}]}).update()
    assert (result.status, result.downloaded_bytes) == ("current", 0)
    assert verdicts(proxy) == [(1, "small", "passed")] * 2


def test_a_runtime_older_than_the_file_never_loads_it(app):
    app.publish()
    app.installed()
    model = app.open(profile={"runtimes": [{"name": "onnxruntime", "version": "1.10"}]})
    assert "1.20 or newer" in model.update().reason
    assert not model.ready


def test_a_rollback_needs_no_download_and_leaves_no_update_available(app):
    for _ in range(2):
        app.publish()
        model = app.installed()
    app.server.client.rollback(app.name)
    result = model.update()
    assert (result.status, result.release, result.downloaded_bytes) == ("pending", 1, 0)
    model.reload()
    assert app.gives_output_of(model, 1)
    assert model.update().status == "current"


def test_a_pending_release_that_is_withdrawn_never_runs(app):
    app.publish()
    model = app.installed()
    app.publish()
    model.update()
    app.server.client.rollback(app.name)
    assert model.update().status == "current"
    assert app.open().release == 1


def test_with_nothing_to_go_back_to_a_withdrawn_release_runs_until_the_stable_one_arrives(app):
    app.publish()
    app.publish()
    model = app.installed()
    app.server.client.rollback(app.name)
    assert model.update(allow=lambda _: False).status == "deferred"
    assert app.open().release == 2
    assert app.installed().release == 1


def test_a_candidate_is_for_its_cohorts_and_a_lowered_percentage_takes_nothing_away(app, proxy):
    app.publish()
    app.publish(percent=50)
    for cohorts, release in ((0, 1), (100_000, 2), (0, 2)):
        proxy.edit_offers(lambda offer, cohorts=cohorts: offer.update(cohorts=cohorts))
        assert app.installed().release == release
    proxy.edit_offers(lambda offer: offer.update(stable=None, candidate=None))
    assert app.installed().release == 2


def test_a_bundled_release_works_offline_is_a_base_and_comes_back_after_a_withdrawal(app, proxy):
    app.publish()
    model = app.open(bundled=app.bundle(1))
    assert app.gives_output_of(model, 1)
    assert not proxy.exchanges
    result = model.update()
    assert (result.status, result.downloaded_bytes) == ("current", 0)
    app.publish()
    assert model.update().patched
    model.reload()
    assert model.release == 2
    app.server.client.rollback(app.name)
    assert model.update().downloaded_bytes == 0
    model.reload()
    assert app.gives_output_of(model, 1)


def test_a_newer_bundle_wins_over_an_older_download_and_stays(app):
    app.publish()
    app.installed()
    app.publish(percent=0)
    assert app.installed(bundled=app.bundle(2)).release == 2


def test_a_new_embedding_space_waits_for_consent(app, proxy):
    app.publish(specs=[Spec("small", 32, 0.96, threshold=0.5, space="old")])
    model = app.installed()
    app.publish(specs=[Spec("small", 32, 0.96, threshold=0.6, space="new")])
    proxy.exchanges = []
    result = model.update()
    assert (result.status, result.space) == ("needs_consent", "new")
    assert not any(each.is_patch for each in proxy.exchanges)
    model.accept_space(result.space)
    assert (model.update().status, model.threshold) == ("pending", 0.5)
    model.reload()
    assert (model.space, model.threshold, model.threshold_for("old")) == ("new", 0.6, None)


def test_after_the_cache_is_cleared_the_app_names_its_space_and_gets_a_model_that_fits_its_templates(app, proxy):
    app.publish(specs=[Spec("small", 32, 0.96, threshold=0.5, space="old")])
    space = app.installed().space
    app.publish(percent=50, specs=[Spec("small", 32, 0.96, threshold=0.6, space="new")])
    proxy.edit_offers(lambda offer: offer.update(cohorts=100_000))
    shutil.rmtree(app.cache)
    model = app.open(enrolled_space=space)
    assert (model.update().status, model.release, model.threshold) == ("activated", 1, 0.5)
    assert model.update().space == "new"
    model.accept_space("new")
    assert app.installed(enrolled_space=space).space == "new"


def test_a_compatible_space_needs_no_consent_and_gives_the_cross_threshold(app):
    app.publish(specs=[Spec("small", 32, 0.96, threshold=0.5, space="old")])
    app.installed()
    app.publish_altered(threshold=0.6, space="new", cross_thresholds={"old": 0.55})
    model = app.installed()
    assert (model.release, model.threshold, model.threshold_for("new")) == (2, pytest.approx(0.55), 0.6)


def test_a_process_killed_at_any_rename_leaves_a_whole_model_and_the_next_update_succeeds(app):
    app.publish()
    app.installed(bridge={"reporting": False})
    app.publish()
    shutil.copytree(app.cache, app.folder / "before")
    for renames in itertools.count():
        shutil.rmtree(app.cache)
        shutil.copytree(app.folder / "before", app.cache)
        process = app.in_new_process(DIE_AT_RENAME % renames, "model.update()\nmodel.reload()")
        if process.returncode == 0:
            break
        assert process.returncode == -signal.SIGKILL, process.stderr
        model = app.open()
        assert app.gives_output_of(model, model.release)
        assert app.gives_output_of(app.installed(), 2)
        assert app.cache_is_whole()
    assert renames >= 5  # the file, its manifest, and the state as pending, on trial and active
