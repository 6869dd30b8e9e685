"""The rules of rollouts, with no database."""

from functools import reduce
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from shrinkship_bridge.errors import InputError
from shrinkship_registry.admin.rollouts import (
    Allow,
    Complete,
    Deny,
    EditTier,
    Pause,
    Raise,
    RemoveTier,
    ResetTiers,
    Resume,
    RollBack,
    RollOut,
    Rollout,
    SetGuard,
    Withdraw,
)
from shrinkship_registry.errors import ConflictError
from shrinkship_registry.rollouts import changes, transitions
from shrinkship_registry.tiers import Tier
from tests.families import TIERS
from tests.servers import phone

STOP, REVERT = "the guard pauses entry", "the guard reverts entry"
THREE_TIERS = (replace(TIERS[0], min_metric=0.8), TIERS[1], Tier("mid", min_ram_mb=3000))


def release(tiers=TIERS, min_release=0):
    variants = [SimpleNamespace(signed=SimpleNamespace(name=name)) for name in ("small", "large")]
    return SimpleNamespace(family=SimpleNamespace(tiers=tiers, variants=variants), min_release=min_release)


RELEASES = {number: release() for number in range(1, 5)} | {5: release(THREE_TIERS)}


def step(rollout, change, releases=RELEASES):
    if change in (STOP, REVERT):
        return replace(rollout, tiers=transitions.stop(rollout.tiers, "entry", "it crashes", change == REVERT))
    return changes.changed(rollout, change, releases)


def after(*steps, releases=RELEASES):
    return reduce(lambda old, each: step(old, each, releases), (RollOut(1), *steps), Rollout("m", "c" * 64, 0, ()))


def summaries(*steps):
    return [each.summary for each in after(*steps).tiers]


def test_rolling_back_a_canary_leaves_the_other_tiers_stable_release():
    assert summaries(RollOut(2, "entry", 10), RollBack()) == ["stable 1, withdrawn 2"] * 2


def test_named_rollbacks_go_back_through_the_stable_releases_until_none_is_left():
    assert summaries(RollOut(3), RollBack(), RollBack(1)) == ["stable none, withdrawn 1 3"] * 2
    with pytest.raises(InputError, match="nothing to roll back"):
        after(RollBack(), RollBack())


@pytest.mark.parametrize(
    "first", [(RollOut(3), RollBack()), (RollOut(3), RollOut(2)), (RollOut(3, "entry", 5), REVERT)], ids=str
)
def test_a_bare_rollback_never_takes_a_second_step_back(first):
    with pytest.raises(ConflictError, match="release 3 has been rolled back already"):
        after(RollOut(2), *first, RollBack())


def test_a_bare_rollback_finishes_what_the_guard_began_in_one_tier():
    assert summaries(RollOut(2, None, 5), REVERT, RollBack()) == ["stable 1, withdrawn 2"] * 2


def test_only_a_withdrawal_reaches_a_release_that_is_no_longer_offered():
    with pytest.raises(InputError, match="withdraw it"):
        after(RollOut(2), RollOut(3), RollBack(2))
    assert summaries(RollOut(2), RollOut(3), Withdraw(2), RollBack()) == ["stable 1, withdrawn 2 3"] * 2


def test_an_older_release_at_100_percent_withdraws_the_newer_ones_in_that_tier():
    steps = RollOut(2), RollOut(3), RollOut(4, None, 10), RollOut(2, "entry", force=True)
    assert summaries(*steps) == ["stable 2, withdrawn 3 4", "stable 3, candidate 4 at 10%"]


def test_rolling_back_the_candidates_takes_each_tiers_own_and_changes_no_other_tier():
    every = RollBack(candidates=True)
    assert summaries(RollOut(2, None, 5), Complete("flagship"), every) == ["stable 1, withdrawn 2", "stable 2"]
    steps = RollOut(3, "entry", 5), RollOut(4, "flagship", 5), Pause("entry"), every
    assert summaries(*steps) == ["stable 1, withdrawn 3", "stable 1, withdrawn 4"]


@pytest.mark.parametrize("since", [(), (Pause(),), (STOP,)], ids=str)
def test_the_stable_release_or_an_older_one_at_100_percent_withdraws_the_candidate(since):
    assert summaries(RollOut(2, None, 5), *since, RollOut(1)) == ["stable 1, withdrawn 2"] * 2
    assert summaries(RollOut(2), RollOut(3, None, 5), *since, RollOut(1)) == ["stable 1, withdrawn 2 3"] * 2


@pytest.mark.parametrize(
    "back",
    [(RollBack(),), (Withdraw(3),), (REVERT,), (RollOut(1),), (Complete(), RollBack()), (Complete(), RollOut(1))],
    ids=str,
)
def test_going_back_from_a_release_also_withdraws_the_candidate_that_it_replaced(back):
    forced = RollOut(2, None, 5), RollOut(3, None, 5, force=True)
    assert summaries(*forced)[0] == "stable 1, candidate 3 at 5%, replaced 2"
    assert summaries(*forced, *back)[0] == "stable 1, withdrawn 2 3"


def test_a_replaced_candidate_that_is_offered_again_or_outlived_is_not_withdrawn():
    forced = RollOut(2, None, 5), RollOut(3, None, 5, force=True)
    assert summaries(*forced, RollOut(2, None, 5, force=True))[0] == "stable 1, candidate 2 at 5%, withdrawn 3"
    assert summaries(*forced, Complete(), RollOut(4), RollBack())[0] == "stable 3, withdrawn 4"


def test_only_the_guards_own_withdrawal_counts_as_reverted():
    ends = (STOP, REVERT), (STOP, RollBack()), (REVERT, RollOut(3, "entry", 5), RollBack())
    assert [after(RollOut(2, None, 5), *each).tiers[0].reverted for each in ends] == [True, False, False]


@pytest.mark.parametrize("move", [RemoveTier("flagship"), EditTier("flagship", min_ram_mb=8000)], ids=str)
def test_withdrawals_follow_devices_into_a_tier_that_never_offered_the_release(move):
    assert summaries(RollOut(2, "flagship"), RollBack(2, "flagship"), move)[0] == "stable 1, withdrawn 2"
    assert summaries(RollOut(2), RollBack(2, "flagship"), move)[0] == "stable 2"


def test_devices_that_are_left_in_no_tier_keep_their_withdrawals_and_get_later_ones():
    steps = RollOut(2), RollBack(2, "entry"), RemoveTier("entry")
    assert after(*steps).withdrawn_below == (2,)
    assert after(*steps, Withdraw(3), EditTier("flagship", max_p95_ms=9)).withdrawn_below == (2, 3)
    assert summaries(*steps, EditTier("low", add=True)) == ["stable 2"] * 2


def test_raising_and_completing_touch_only_tiers_with_the_candidate_and_lower_none():
    assert summaries(RollOut(2, "ENTRY", 0.001), Raise(5), Complete()) == ["stable 2", "stable 1"]
    tiers = after(RollOut(2, None, 1), Raise(50, "flagship"), Raise(10)).tiers
    assert [each.percent for each in tiers] == [10, 50]


@pytest.mark.parametrize(
    ("decision", "message"),
    [
        (Pause("entry"), "paused in tier 'entry'"),
        (STOP, r"guard stopped release 2 in tier 'entry' \(it crashes\)"),
        (REVERT, "guard stopped release 2"),
        (RollBack(), "withdrawn in tier 'entry'"),
        (RollOut(3, "entry", 1, force=True), "has the candidate 3"),
    ],
)
@pytest.mark.parametrize("percent", [50, 100])
def test_only_force_undoes_someone_elses_decision(decision, message, percent):
    state = after(RollOut(2, None, 5), decision)
    with pytest.raises(ConflictError, match=message):
        step(state, RollOut(2, None, percent))
    forced = step(state, RollOut(2, None, percent, force=True))
    assert all(2 in (each.stable, each.candidate) and not each.paused and not each.stopped for each in forced.tiers)
    assert transitions.overruled(state.tiers, forced.tiers) == ([(2, "entry")] if decision in (STOP, REVERT) else [])


def test_a_fixed_release_follows_a_reverted_one_without_force():
    state = after(RollOut(2, None, 5), REVERT, RollBack())
    fixed = step(state, RollOut(3, None, 5))
    assert (fixed.tiers[0].stopped, transitions.overruled(state.tiers, fixed.tiers)) == (None, [])


def test_min_release_forbids_going_back_but_never_stopping_a_canary():
    raised = RELEASES | {2: release(min_release=2)}
    assert after(RollOut(2, None, 1), RollBack(), releases=raised).tiers[0].stable == 1
    for change in (RollBack(), Withdraw(2), RollOut(1, force=True)):
        with pytest.raises(InputError, match="min_release to 2"):
            after(RollOut(2), change, releases=raised)


def test_new_tier_rules_wait_until_their_release_is_stable_everywhere():
    assert after(RollOut(5, "entry")).rules == list(TIERS)
    tiers = after(RollOut(5, "entry"), RollOut(5, "flagship", 1), Complete(), RollBack()).tiers
    assert [(each.rule.name, each.stable) for each in tiers] == [("entry", 1), ("mid", 1), ("flagship", 1)]


def test_edited_rules_outlast_a_later_family_until_they_are_reset():
    edited = after(EditTier("entry", max_p95_ms=7))
    later = step(edited, RollOut(5))
    assert later.rules == [replace(THREE_TIERS[0], max_p95_ms=7), TIERS[1]]
    assert "the edited tier rules stay" in changes.describe(edited, later)
    reset = step(later, ResetTiers())
    assert (set(reset.rules), reset.edited) == (set(THREE_TIERS), False)


def test_a_new_tier_carries_on_the_rollout_that_its_devices_were_in():
    steps = RollOut(2, "entry", 5), Pause(), EditTier("mid", add=True, min_ram_mb=3000)
    assert summaries(*steps) == ["stable 1, candidate 2 paused at 5%"] * 2 + ["stable 1"]


@pytest.mark.parametrize("chip", ["sm8550", " SM-8550\r\n", "\ufeffSm 8550"])
@pytest.mark.parametrize("os", ["android-14", "Android 14", "ANDROID14"])
def test_a_denial_is_one_denial_however_it_is_spelled(chip, os):
    state = after(Deny("small", "sm8550", "android-14"), Deny("SMALL", chip, os))
    assert len(state.denials) == 1
    assert step(state, Allow("Small", chip, os)).denials == ()
    [denial] = after(Deny("SMALL", chip, os)).denials
    assert denial.matches(1, "small", phone())
    assert not any(denial.covers(each) for each in (phone(chip="sm85500"), phone(os="android-1")))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([RollOut(2, "mid", 10)], "tiers are entry, flagship"),
        ([RollOut(2, None, 1e-5)], "steps of 0.001%"),
        ([RollOut(2, None, 99.9999)], "steps of 0.001%"),
        ([RollOut(1, None, 50)], "already stable"),
        ([RollOut(3, "flagship"), RollOut(2, None, 10)], "tier 'flagship' would ignore release 2"),
        ([Pause()], "no tier has a candidate"),
        ([RollOut(2), RollBack(candidates=True)], "no tier has a candidate"),
        ([RollOut(2, None, 5), RollBack(2, candidates=True)], "not both"),
        ([RollOut(2, None, 10), Raise(5)], "past 5% already"),
        ([RollOut(2, "entry", 1), RollOut(3, "flagship", 1), Complete()], "different candidates"),
        ([EditTier("entry", max_drop=0.1)], "floor is signed"),
        ([EditTier("entry")], "say what to change"),
        ([EditTier("Entry", add=True, min_speed=3)], "already"),
        ([EditTier("flagship", min_ram_mb=0)], "match the same devices"),
        ([RemoveTier("entry"), RemoveTier("flagship")], "last tier"),
        ([RollOut(2, "entry", 1), RemoveTier("entry")], "has the candidate 2"),
        ([Deny("small")], "name a chip"),
        ([Deny("small", chip=" ")], "no chip's name"),
        ([Deny("tiny", chip="a")], "variants are large, small"),
        ([Deny("small", os="iOS 17.4")], "major version"),
        ([Deny("small", os="14")], "major version"),
        ([Deny("small", chip="a"), Allow("small", chip="b")], "only of small of every release on chip a"),
        ([Deny("small", chip=f"c{n}") for n in range(257)], "at most 256"),
    ],
)
def test_a_change_that_makes_no_sense_says_why(steps, message):
    with pytest.raises(InputError, match=message):
        after(*steps)


@given(st.integers(0, 99_999))
def test_every_thousandth_of_a_percent_is_one_cohort(cohorts):
    assert after(RollOut(2, None, float(f"{cohorts / 1000:.3f}"))).tiers[0].cohorts == cohorts


_number, _tier, _percent = st.integers(1, 5), st.sampled_from([None, "entry"]), st.sampled_from([0, 5, 50, 100])
_changes = st.one_of(
    st.builds(RollOut, st.integers(2, 5), _tier, st.just(5), st.booleans()),
    st.builds(RollOut, _number, _tier, _percent, st.booleans()),
    st.builds(Raise, _percent, _tier),
    st.builds(Resume, _tier, st.booleans()),
    st.builds(RollBack, st.none() | _number, _tier),
    st.builds(RollBack, st.none(), _tier, st.just(True)),
    st.builds(Withdraw, _number, _tier),
    st.builds(SetGuard, st.booleans(), _tier),
    st.sampled_from([Pause(), Complete(), STOP, REVERT, ResetTiers(), EditTier("entry", max_p95_ms=7)]),
)


def history(steps):
    old = after()
    for change in steps:
        try:
            new = step(old, change)
        except (InputError, ConflictError):
            continue
        yield old, change, new
        old = new


@given(st.lists(_changes, min_size=10, max_size=40))
def test_every_reachable_state_is_sound_and_every_change_is_worded(steps):
    for old, _, new in history(steps):
        assert bool(changes.describe(old, new)) == (old != new)
        for each in new.tiers:
            held = [*each.earlier, *(number for number in (each.stable, each.candidate) if number)]
            assert sorted(set(held)) == held
            assert not each.held & {*each.withdrawn}
            assert all(number < max(held, default=0) for number in each.replaced)
            assert each.candidate or not (each.paused or each.cohorts)
            assert each.stopped_release in (None, *each.withdrawn) or each.paused


@given(st.lists(_changes, min_size=10, max_size=40))
def test_without_force_nothing_stopped_or_withdrawn_spreads_and_no_edit_is_lost(steps):
    for old, change, new in history(steps):
        if old.edited and not isinstance(change, ResetTiers):
            assert new.rules[0].max_p95_ms == 7
        now = {each.rule.name: each for each in new.tiers}
        for was in () if getattr(change, "force", False) else old.tiers:
            each = now.get(was.rule.name, was)
            assert {*was.withdrawn} <= {*each.withdrawn}
            assert was.candidate in (None, each.candidate, each.stable, *each.withdrawn)
            if was.paused and (was.stopped or not isinstance(change, Resume)):
                assert was.candidate in each.withdrawn or (each.paused and each.cohorts == was.cohorts)
