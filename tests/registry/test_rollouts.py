from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shrinkship_bridge.errors import InputError
from shrinkship_registry import rollouts
from shrinkship_registry.admin.rollouts import RolloutRequest
from shrinkship_registry.errors import ConflictError
from shrinkship_registry.tiers import Tier
from shrinkship_registry.transitions import newest_offered, roll_out, withdraw
from tests.families import TIERS, make_family

FREE = dict.fromkeys(range(1, 6), 0)


def after(*steps, min_releases=FREE):
    tiers = ()
    for release, tier, percent in steps:
        tiers = roll_out(tiers, release, TIERS, tier, percent, min_releases)
    return tiers


def roll_back(tiers, min_releases=FREE):
    return withdraw(tiers, newest_offered(tiers, None), None, min_releases)


def test_rolling_back_a_canary_leaves_the_other_tiers_stable_release():
    tiers = roll_back(after((1, None, 100), (2, "entry", 10)))
    assert [(each.stable, each.candidate, each.withdrawn) for each in tiers] == [(1, None, (2,))] * 2


def test_rollbacks_go_back_through_the_stable_releases_until_none_is_left():
    tiers = roll_back(after((1, None, 100), (3, None, 100)))
    assert tiers[0].stable == 1
    tiers = roll_back(tiers)
    assert (tiers[0].stable, tiers[0].withdrawn) == (None, (1, 3))
    with pytest.raises(InputError, match="nothing to roll back"):
        roll_back(tiers)


def test_an_older_release_at_100_percent_withdraws_the_newer_ones_in_that_tier():
    steps = (1, None, 100), (2, None, 100), (3, None, 100), (4, None, 10)
    entry, flagship = after(*steps, (2, "entry", 100))
    assert (entry.stable, entry.candidate, entry.earlier, entry.withdrawn) == (2, None, (1,), (3, 4))
    assert flagship == after(*steps)[1]


def test_an_older_release_cannot_be_a_candidate():
    with pytest.raises(InputError, match="tier 'flagship' would ignore release 2"):
        after((1, None, 100), (3, "flagship", 100), (2, None, 10))
    assert after((1, None, 100), (3, "flagship", 100), (2, "entry", 10))[0].candidate == 2


def test_min_release_forbids_going_back_but_never_stopping_a_canary():
    raised = FREE | {2: 2}
    assert roll_back(after((1, None, 100), (2, None, 1), min_releases=raised), raised)[0].stable == 1
    complete = after((1, None, 100), (2, None, 100), min_releases=raised)
    with pytest.raises(InputError, match="min_release to 2"):
        roll_back(complete, raised)
    with pytest.raises(InputError, match="min_release to 2"):
        roll_out(complete, 1, TIERS, None, 100, raised)


def test_new_tier_rules_wait_until_their_release_is_stable_everywhere():
    rules = (*TIERS, Tier("mid", min_ram_mb=3000))
    tiers = roll_out(after((1, None, 100)), 2, rules, "entry", 100, FREE)
    assert [each.rule.name for each in tiers] == ["entry", "flagship"]
    tiers = roll_out(tiers, 2, rules, "flagship", 100, FREE)
    assert [(each.rule.name, each.stable) for each in roll_back(tiers)] == [("entry", 1), ("mid", 1), ("flagship", 1)]


@pytest.mark.parametrize(
    ("step", "message"),
    [((2, "mid", 10), "tiers are entry, flagship"), ((2, None, 1e-5), "0.001%"), ((1, None, 50), "already stable")],
)
def test_a_rollout_that_makes_no_sense_says_why(step, message):
    with pytest.raises(InputError, match=message):
        after((1, None, 100), step)


@given(st.lists(st.tuples(st.integers(1, 4), st.sampled_from([None, "entry"]), st.sampled_from([None, 0, 5, 100]))))
def test_no_sequence_of_changes_offers_a_withdrawn_release(steps):
    tiers = after((1, None, 100))
    for release, tier, percent in steps:
        with suppress(InputError):
            if percent is None:
                tiers = withdraw(tiers, release, tier, FREE)
            else:
                tiers = roll_out(tiers, release, TIERS, tier, percent, FREE)
        for each in tiers:
            held = [number for number in (each.stable, each.candidate) if number]
            assert sorted(set(held)) == held
            assert not {*held, *each.earlier} & {*each.withdrawn}


def test_a_stale_view_conflicts_only_in_the_tier_that_changed(registry, publish, tmp_path):
    publish(make_family(tmp_path))
    seen = rollouts.roll_out(registry, "m", RolloutRequest(1, percent=1)).revision
    rollouts.roll_out(registry, "m", RolloutRequest(1, "entry", 5, seen))
    rollouts.roll_out(registry, "m", RolloutRequest(1, "flagship", 5, seen))
    with pytest.raises(ConflictError):
        rollouts.roll_out(registry, "m", RolloutRequest(1, "entry", 50, seen))


def test_simultaneous_changes_never_overwrite_each_other(registry, publish, tmp_path):
    publish(make_family(tmp_path))

    def change(percent):
        with suppress(ConflictError):
            return rollouts.roll_out(registry, "m", RolloutRequest(1, percent=percent)).revision

    with ThreadPoolExecutor(8) as pool:
        revisions = sorted(filter(None, pool.map(change, range(1, 41))))
    assert revisions == list(range(1, rollouts.read_rollouts(registry)[0].revision + 1))
