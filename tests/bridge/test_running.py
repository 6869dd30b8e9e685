"""`run`, reports, the app's own mistakes, and the fleet."""

import codecs
import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shrinkship.fleet import Fleet, Phone
from shrinkship_bridge import Bridge, FormatError, InputError, NotReadyError
from tests.bridge.app import PROFILE, X


@pytest.fixture
def model(app):
    app.publish()
    with app.installed() as model:
        yield model


def test_strided_and_float64_inputs_give_the_same_output_and_earlier_outputs_stay(model):
    [first] = model.run(X)
    kept = first.copy()
    assert np.array_equal(model.run(np.repeat(X, 2, axis=1)[:, ::2])[0], kept)
    assert np.array_equal(model.run(X.astype(np.float64))[0], kept)
    model.run(1 - X)
    assert np.array_equal(first, kept)


def test_an_input_outside_the_contract_names_what_the_model_takes(model):
    for bad in (np.zeros((3, 64), "f"), np.zeros((1, 64), "uint8"), "text"):
        with pytest.raises(InputError, match=r"float32\[1, 64\]"):
            model.run(bad)
    with pytest.raises(InputError, match="it has accepted"):
        model.record_outcome("liked")
    model.close()
    with pytest.raises(NotReadyError, match="closed"):
        model.run(X)


def test_two_threads_run_while_a_third_reloads(app, model):
    [old] = model.run(X)
    app.publish()
    model.update()
    with ThreadPoolExecutor(3) as pool:
        reloads = pool.submit(lambda: [model.reload() for _ in range(5)])

        def run_meanwhile():
            return {model.run(X)[0].tobytes() for _ in itertools.chain([0], iter(reloads.done, True))}

        runs = [pool.submit(run_meanwhile) for _ in range(2)]
    assert all(reloads.result())
    assert runs[0].result() | runs[1].result() <= {old.tobytes(), model.run(X)[0].tobytes()}
    assert model.release == 2


def test_memory_does_not_grow_with_calls(model):
    tracemalloc.start()
    for _ in range(10_000):
        model.run(X)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 100_000


def test_a_day_of_use_by_several_processes_is_one_report_sent_once(app, model, proxy):
    model.run(X)
    model.record_outcome("accepted")
    app.in_new_process(after="import numpy as np\nfor _ in range(9): model.run(np.ones((1, 64), 'f'))")
    model.update()
    assert not proxy.reports("usage")
    assert b'"times_ms":{"count":10,' in (app.cache / "reports.json").read_bytes()
    app.next_day(2)
    model.update()
    model.update()
    [report] = proxy.reports("usage")
    assert (len(report["samples"]), report["outcomes"]) == (16, {"accepted": 4})


def test_a_report_that_may_have_arrived_is_not_sent_again(app, model, proxy):
    def fail_posts(exchange):
        exchange.status = 500 if exchange.request_body else exchange.status

    model.run(X)
    app.next_day()
    proxy.spoil, proxy.exchanges = fail_posts, []
    assert [model.update().status for _ in range(2)] == ["current"] * 2
    assert sum(bool(each.request_body) for each in proxy.exchanges) == 1


def test_with_reporting_off_nothing_is_kept_or_sent(app, model, proxy):
    model.run(X)
    model.close()
    app.publish()
    proxy.exchanges = []
    quiet = app.installed(bridge={"reporting": False})
    quiet.run(X)
    quiet.record_outcome("accepted")
    app.next_day()
    quiet.update()
    assert not any(each.request_body for each in proxy.exchanges)
    assert not (app.cache / "reports.json").exists()


def test_settings_may_be_numpy_numbers(app, proxy):
    app.publish()
    app.now = np.float64(app.now)
    profile = {"ram_mb": np.int64(4096), "speed": np.float32(10), "chip": np.str_("sm8550")}
    bridge = {"max_cache_mb": np.float32(50), "timeout_s": np.int32(20)}
    budgets = {"max_memory_mb": np.int64(500), "max_p95_ms": np.float32(1000)}
    model = app.installed(profile=profile, slowdown=np.float32(1.5), bridge=bridge, **budgets)
    model.run(X)
    model.record_outcome(np.str_("accepted"), np.True_)
    app.next_day()
    assert model.update().status == "current"
    assert proxy.reports("usage")[0]["profile"].endswith("speed=10,mb=500,ms=1000")


def test_mistakes_in_setting_up_name_their_cause(app):
    app.publish()
    config = app.config()
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes() + b"\r\n")
    bridge = Bridge.from_config(config, cache_dir=app.folder)
    mistakes = {
        "pins no contract": lambda: bridge.model("../other"),
        "max_p95_ms must be above zero": lambda: bridge.model(app.name, max_p95_ms=float("nan")),
        "max_memory_mb must be above zero": lambda: bridge.model(app.name, max_memory_mb="64"),
        "not a folder": lambda: bridge.model(app.name, bundled=app.folder / "missing"),
        "no field 'ram'": lambda: Bridge.from_config(config, app.folder, profile={"ram": 1}),
        "ram_mb": lambda: Bridge.from_config(config, app.folder, profile={"ram_mb": "lots"}),
        "cannot read": lambda: Bridge.from_config(app.folder / "missing.json", app.folder),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(InputError, match=cause):
            mistake()
    config.write_text("{}")
    with pytest.raises(FormatError, match="server"):
        Bridge.from_config(config, app.folder)


def test_a_fleet_updates_by_patch_and_its_simulated_slowdown_reaches_the_reports(app):
    app.publish()
    phones = [Phone(PROFILE, slowdown=10**5)] * 20 + [Phone(PROFILE | {"ram_mb": 8000})] * 20
    with Fleet(app.config(), app.name, app.folder / "fleet", phones) as fleet:
        assert [each.variant for each in fleet.update()] == ["small"] * 20 + ["large"] * 20
        assert np.shape(fleet.use([X, X])) == (40, 2, 1, 1, 10)
        app.publish()
        assert {(each.status, each.release, each.patched) for each in fleet.next_day()} == {("activated", 2, True)}
    app.server.close_day()
    field = app.server.client.latency(app.name, by="tier").set_index("tier")
    assert field.reports.to_dict() == {"entry": 20, "flagship": 20}
    assert field.p50_ms["entry"] > field.p50_ms["flagship"]
