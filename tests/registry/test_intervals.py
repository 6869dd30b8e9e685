from collections import Counter
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.percentiles import FLEETS, compare, measure
from shrinkship_bridge.protocol.report import BUCKETS, SAMPLES, bucket_ms
from shrinkship_registry.field.intervals import Curves, share_of
from shrinkship_registry.field.packed_cells import Sums
from tests.field import totals_of

REPORT = st.lists(st.integers(0, BUCKETS - 1), min_size=SAMPLES, max_size=SAMPLES)


def summed(times):
    totals = Counter(days=1)
    for row in times:
        totals.update(totals_of(row))
    return totals


@given(st.lists(REPORT, min_size=2, max_size=25))
def test_sums_give_the_spread_between_reports_and_intervals_that_hold_their_estimate(reports):
    curves = Curves.of(Sums.of([], {(): summed([bucket_ms(each + 0.5) for each in row] for row in reports)}))
    edges = curves.first + np.arange(curves.below.shape[1])
    shares = (np.array(reports)[:, :, None] < edges).mean(axis=1)
    assert curves.spread[0] == pytest.approx(shares.var(axis=0), abs=1e-9)
    for percent in (50, 95, 99):
        value, low, high = curves.percentile(percent)
        assert 0 < low <= value <= high


def test_intervals_cover_the_truth_and_are_not_much_too_wide():
    for name in ("one tier", "identical devices"):
        found = measure(FLEETS[name], runs=150, reports=200)
        for percent in (50, 95):
            assert found[percent]["covered"] >= 0.91
            assert 0.85 < found[percent]["width"] < 1.4


@pytest.mark.parametrize("sigma", [0.1, 0.25, 0.6])
@pytest.mark.parametrize("middle", [100, 100.3, 100.5, 100.8])
def test_with_a_million_reports_an_interval_still_allows_for_the_width_of_a_bucket(sigma, middle):
    law, totals = NormalDist(middle, sigma * 8 / np.log(2)), Counter()
    for bucket in range(BUCKETS):
        if reports := round(1e6 * (law.cdf(bucket + 1) - law.cdf(bucket))):
            totals.update({name: reports * total for name, total in summed([[bucket_ms(bucket + 0.5)] * 16]).items()})
    for percent in (50, 95, 99):
        _, low, high = Curves.of(Sums.of([], {(): totals})).percentile(percent)
        assert low <= bucket_ms(law.inv_cdf(percent / 100)) <= high


def test_a_share_of_samples_is_as_uncertain_as_its_devices_make_it():
    rng = np.random.default_rng(0)
    over = rng.binomial(SAMPLES, rng.beta(0.2, 1.8, (2000, 300)))
    _, low, high = share_of(over.sum(axis=1), (over**2).sum(axis=1), np.full(2000, 300), SAMPLES)
    assert 0.93 < np.mean((low <= 0.1) & (high >= 0.1)) < 0.97


def test_equal_releases_on_different_chips_are_seldom_told_apart():
    found = compare(runs=200, slowdown=1)
    assert found["slower"] + found["faster"] <= 0.08
    assert min(found["p50"], found["p95"]) >= 0.91
