"""What each change does to real bridges."""

import copy

import pytest

from shrinkship_bridge.protocol.basics import decode
from shrinkship_bridge.protocol.offer import COHORTS
from shrinkship_bridge.rules.releases import cohort
from shrinkship_bridge.rules.state import State
from tests.bridge.proxy import proxying

CHIP = {"chip": "SM8550", "os": "Android 14"}


def another(app, name):
    other = copy.copy(app)
    other.cache = app.folder / name / app.name
    return other


def running(model):
    """The release and variant after a check-in and a reload."""
    model.update()
    model.reload()
    return model.release, model.variant


def test_a_device_joins_at_exactly_its_own_thousandth_of_a_percent(app, client):
    model = app.installed()
    app.publish(percent=0)
    own = cohort(decode((app.cache / "state.json").read_bytes(), State, "the state").secret, app.name, 2)
    client.rollout(app.name, 2, percent=100 * own / COHORTS)
    assert running(model) == (1, "small")
    client.raise_rollout(app.name, 100 * (own + 1) / COHORTS)
    assert running(model) == (2, "small")


def test_a_paused_candidate_spreads_no_further_and_is_taken_from_no_device(app, client):
    late_app = another(app, "late")
    early, late = app.installed(), late_app.installed()
    app.publish(percent=99.999)
    assert running(early) == (2, "small")
    client.pause(app.name)
    assert early.update().status == "current"
    assert [running(each)[0] for each in (early, late, another(app, "new").open())] == [2, 1, 1]
    client.resume(app.name)
    assert running(late) == (2, "small")


@pytest.mark.parametrize("how", ["rollback", "withdraw"])
@pytest.mark.parametrize("percent", [99.999, 100])
def test_a_withdrawal_is_in_effect_at_the_next_check_in_with_no_download(app, client, server, how, percent):
    with proxying(server.url) as proxy:
        app.url = proxy.url
        models = [another(app, f"phone-{ram}").installed(profile={"ram_mb": ram}) for ram in (2048, 8192)]
        app.publish(percent=percent)
        assert [running(each) for each in models] == [(2, "small"), (2, "large")]
        getattr(client, how)(app.name, 2)
        proxy.exchanges.clear()
        results = [each.update() for each in models]
        assert [(each.status, each.release, each.downloaded_bytes) for each in results] == [("pending", 1, 0)] * 2
        assert sum(each.is_offer for each in proxy.exchanges) == 2
        assert not any("/files/" in each.path for each in proxy.exchanges)
        for model, variant in zip(models, ("small", "large"), strict=True):
            model.reload()
            assert app.gives_output_of(model, 1, variant)


def test_a_withdrawal_reaches_a_device_that_kept_a_replaced_candidate(app, client):
    model = app.installed()
    app.publish(percent=99.999)
    assert running(model) == (2, "small")
    client.rollout(app.name, app.publish(percent=0), percent=0, force=True)
    assert running(model) == (2, "small")
    client.withdraw(app.name, 2)
    assert model.update().downloaded_bytes == 0
    model.reload()
    assert app.gives_output_of(model, 1)


def test_a_rollback_takes_a_device_past_the_candidate_that_was_replaced(app, client):
    model = app.installed()
    app.publish(percent=99.999)
    assert running(model) == (2, "small")
    client.rollout(app.name, app.publish(percent=0), percent=99.999, force=True)
    assert running(model) == (3, "small")
    client.rollback(app.name)
    assert running(model) == (1, "small")


@pytest.mark.parametrize("where", [{"chip": "sm-8550"}, {"os": "ANDROID 14"}])
def test_a_device_leaves_a_variant_that_is_denied_to_it(app, client, where):
    model = app.installed(profile=CHIP)
    bystander = another(app, "other").installed(profile={"chip": "mt6765", "os": "android-13"})
    client.deny(app.name, "Small", **where, reason="wrong results")
    assert [running(each) for each in (model, bystander)] == [(1, "large"), (1, "small")]
    assert app.gives_output_of(model, 1, "large")
    assert model.update().status == "current"
    app.publish()
    assert running(model) == (2, "large")
    client.allow(app.name, "small", **where)
    assert running(model) == (2, "large")
    assert running(another(app, "new").open(profile=CHIP)) == (2, "small")


def test_a_denial_in_one_release_sends_a_device_back_before_it_has_downloaded_anything(app, client):
    model = app.installed(profile=CHIP)
    app.publish()
    assert running(model) == (2, "small")
    client.deny(app.name, "small", chip="sm8550", release=2)
    assert model.update(allow=lambda _: False).status == "pending"
    model.reload()
    assert app.gives_output_of(model, 1)
    assert running(model) == (2, "large")


def test_a_device_with_nothing_else_keeps_a_denied_variant_and_says_so(app, client):
    model = app.installed(profile=CHIP)
    for variant in ("small", "large"):
        client.deny(app.name, variant, chip="sm8550", reason="a private note")
    result = model.update()
    assert (result.status, result.rejected["small"]) == ("unavailable", "is denied to chip sm8550")
    assert running(model) == (1, "small")
    assert running(another(app, "new").open(profile=CHIP)) == (None, None)


@pytest.mark.parametrize("recall", ["withdrawal", "denial"])
def test_a_device_that_is_left_in_no_tier_still_hears_of_recalls(app, client, recall):
    model = app.installed(profile=CHIP)
    app.publish()
    assert running(model) == (2, "small")
    client.remove_tier(app.name, "entry")
    assert running(model) == (2, "small")
    if recall == "withdrawal":
        client.withdraw(app.name, 2)
    else:
        client.deny(app.name, "small", chip="sm8550", release=2)
    assert running(model) == (1, "small")
