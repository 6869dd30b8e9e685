"""A device moves between a release's variants as its timings, tier and budgets change."""

import pytest

from shrinkship_bridge import runtimes
from shrinkship_registry.tiers import Tier
from tests.bridge.app import X, resident
from tests.bridge.test_activation import BUDGET_MS, HOPELESS
from tests.families import Spec

SPECS = [Spec("small", 32, 0.91, p95_ms=0.1), Spec("large", 128, 0.96, p95_ms=0.2)]
FLAGSHIP = {"profile": {"ram_mb": 8000}, "max_p95_ms": BUDGET_MS, "max_memory_mb": 40}


def busy_for(trials, app, monkeypatch):
    """The app takes 60 MB while each of the large variant's next trials loads."""
    photos, load = [], runtimes.load

    def load_while_busy(runtime, path):
        if path == app.cached(1, "large") and len(photos) < trials:
            photos.append(resident(60_000_000))
        return load(runtime, path)

    monkeypatch.setattr(runtimes, "load", load_while_busy)


def settled(model):
    if model.update().status == "pending":
        model.reload()
    return model.variant, model.stepped_down


def test_one_busy_moment_is_not_held_against_a_model(app, proxy, monkeypatch):
    app.publish(specs=SPECS)
    busy_for(1, app, monkeypatch)
    assert settled(app.open(**FLAGSHIP)) == ("large", None)
    assert [each["verdict"] for each in proxy.reports("trial")] == ["passed"]


def test_after_a_busy_hour_a_device_climbs_back_with_no_download(app, proxy, monkeypatch):
    app.publish(specs=SPECS)
    busy_for(4, app, monkeypatch)
    model = app.open(**FLAGSHIP)
    assert [settled(model) for _ in range(3)] == [("small", "entry")] * 3
    app.next_day()
    proxy.exchanges = []
    assert settled(model) == ("large", None)
    assert all(each.is_offer or each.request_body for each in proxy.exchanges)


def test_a_device_that_slow_days_drove_down_tries_again_less_and_less_often(app):
    app.publish(specs=SPECS)
    app.installed(**FLAGSHIP)
    days = []
    for _ in range(31):
        with app.open(slowdown=HOPELESS, **FLAGSHIP) as model:
            if model.variant == "large":
                model.run(X)
        app.next_day()
        days.append(settled(app.open(**FLAGSHIP))[0][0])
    assert "".join(days) == "ll" + "s" * 8 + "lll" + "s" * 16 + "ll"


@pytest.mark.parametrize(
    ("change", "stepped_down"), [({"min_ram_mb": 12_000}, None), ({"max_memory_mb": 500}, "entry")], ids=str
)
def test_a_device_follows_a_changed_tier_rule_there_and_back(app, change, stepped_down):
    specs = [Spec("small", 32, 0.91), Spec("large", 128, 0.96, peak_memory_bytes=900_000_000)]
    rule = {"min_ram_mb": 6000, "max_memory_mb": 1000}
    app.publish(specs=specs, tiers=[Tier("entry", max_drop=0.06), Tier("flagship", max_drop=0.02, **rule)])
    model = app.installed(profile={"ram_mb": 8000})
    app.server.client.edit_tier(app.name, "flagship", **change)
    assert settled(model) == ("small", stepped_down)
    assert model.update().status == "current"
    app.server.client.edit_tier(app.name, "flagship", **rule)
    assert settled(model) == ("large", None)


def test_a_change_of_variant_keeps_the_earlier_release_as_the_way_back(app):
    for _ in range(2):
        app.publish(specs=SPECS)
        app.installed()
    model = app.installed(profile={"ram_mb": 8000})
    assert model.variant == "large"
    app.server.client.rollback(app.name)
    model.update(allow=lambda _: False)
    assert app.open().release == 1


def test_one_busy_launch_does_not_take_the_only_model_for_a_day(app):
    app.publish(specs=SPECS[:1])
    options = {"bundled": app.bundle(1), "max_p95_ms": BUDGET_MS}
    assert app.open(slowdown=HOPELESS, **options).update().status == "unavailable"
    app.now += 60
    assert app.open(**options).ready
