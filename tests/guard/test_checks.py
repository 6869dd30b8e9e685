import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shrinkship_bridge.protocol.report import BUCKETS, PER_OCTAVE
from shrinkship_registry.admin.guard import TrialCounts
from shrinkship_registry.field.evidence import Evidence
from shrinkship_server.guard.checks import find_harm
from shrinkship_server.guard.e_values import Rate, above_baseline, above_limit


def counts(release, trials, crashed=0, broken=0, slow=0):
    return Evidence(TrialCounts(release, trials, trials - crashed - broken - slow, crashed, broken))


def timed(release, classes, slowdown=1.0, on_share=1.0):
    """`classes` gives the devices of each speed class. The slowdown is on a share of them."""
    rng, times = np.random.default_rng(release), {}
    for speed, devices in classes.items():
        octaves = rng.normal(18 - speed / 2, 0.3, devices) + np.log2(slowdown) * (rng.random(devices) < on_share)
        times[speed] = np.bincount((PER_OCTAVE * octaves).astype(int), minlength=BUCKETS)
    return Evidence(counts(release, sum(classes.values())).counts, times)


def test_crashes_and_wrong_outputs_withdraw_and_the_reason_has_no_counts():
    finding = find_harm(counts(2, 200, crashed=10), counts(1, 5000, crashed=10))
    assert finding.withdraw
    assert finding.why == "release 2 crashed in about 5% of its trials, against under 1% for release 1"
    assert find_harm(counts(2, 201, crashed=10), counts(1, 5001, crashed=11)) == finding
    assert find_harm(counts(2, 200, broken=10), counts(1, 5000)).withdraw


def test_a_few_crashes_pause_and_do_not_hide_a_reason_to_withdraw():
    stable = counts(1, 1000, crashed=3)
    assert find_harm(counts(2, 100, crashed=1), stable) is None
    assert not find_harm(counts(2, 200, crashed=7), stable).withdraw
    assert find_harm(counts(2, 200, crashed=7, broken=20), stable).withdraw


def test_missed_budgets_only_pause_and_a_few_more_are_tolerated():
    assert not find_harm(counts(2, 400, slow=160), counts(1, 5000, slow=500)).withdraw
    assert find_harm(counts(2, 10**6, slow=140_000), counts(1, 10**6, slow=100_000)) is None


def test_a_candidate_is_not_blamed_for_what_stable_does_too():
    assert find_harm(counts(2, 5000, crashed=400), counts(1, 5000, crashed=400)) is None


def test_nothing_is_judged_on_under_twenty_trials():
    assert find_harm(counts(2, 19, crashed=19), counts(1, 5000)) is None
    assert find_harm(timed(2, {10: 19}, slowdown=4), timed(1, {10: 5000})) is None
    assert find_harm(timed(2, {10: 19, 4: 500}, slowdown=4), timed(1, {10: 5000})) is None


def test_without_a_baseline_fixed_limits_pause():
    for stable, limit in ((None, 1), (counts(1, 0), 1), (counts(1, 25), 2)):
        finding = find_harm(counts(2, 300, crashed=24), stable)
        assert f"the limit is {limit}%" in finding.why
        assert not finding.withdraw
        assert find_harm(counts(2, 3000, crashed=30, slow=1000), stable and counts(1, 5)) is None


def test_a_small_baseline_that_crashes_too_excuses_the_limit():
    assert find_harm(counts(2, 10_000, crashed=300), counts(1, 100, crashed=2)) is None


def test_a_slower_candidate_is_paused_with_a_rounded_figure():
    finding = find_harm(timed(2, {8: 500, 10: 500}, slowdown=1.3), timed(1, {8: 2000, 10: 2000}))
    assert "about 30% higher on the typical device" in finding.why
    assert not finding.withdraw


def test_a_slowdown_on_a_few_phones_shows_in_the_tail():
    assert "slowest devices" in find_harm(timed(2, {10: 2000}, 3, on_share=0.1), timed(1, {10: 5000})).why


def test_it_does_not_matter_whether_fast_or_slow_phones_update_first():
    stable = timed(1, {6: 2000, 12: 2000})
    assert find_harm(timed(2, {6: 2000, 12: 20}), stable) is None
    assert find_harm(timed(2, {6: 10, 12: 300}, slowdown=1.3), stable).harm == "is slower"


def test_two_percent_slower_among_millions_is_let_through():
    assert find_harm(timed(2, {10: 10**6}, slowdown=1.02), timed(1, {10: 10**6})) is None


def test_asking_after_every_trial_keeps_the_error_rate_even_on_the_margin():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(200):
        baseline = Rate(rng.binomial(2000, 0.05), 2000)
        events = np.flatnonzero(rng.random(500) < 0.05 * 1.2 + 0.01)  # the wealth rises only at an event
        looks = (above_baseline(Rate(seen + 1, at + 1), baseline, 1.2, 0.01) for seen, at in enumerate(events))
        alarms += any(each >= np.log(10) for each in looks)
    assert alarms <= 200 / 10


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(1, 10**12), st.floats(0, 1), st.integers(1, 10**12), st.floats(0, 1))
def test_one_more_event_is_never_less_evidence(trials, share, before, share_before):
    events, baseline = int(share * (trials - 1)), Rate(int(share_before * before), before)
    for test in (lambda rate: above_baseline(rate, baseline, 1.2, 0.001), lambda rate: above_limit(rate, 0.02)):
        assert test(Rate(events + 1, trials)) >= test(Rate(events, trials)) - 1e-3
