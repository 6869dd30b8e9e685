from types import SimpleNamespace

import hypothesis.strategies as st
import pytest
from hypothesis import given, seed

import shrinkship as ss
from shrinkship.compression.outputs.agreement import Deviation
from shrinkship.compression.search.forecast import Goal
from shrinkship.compression.search.next_file import Next, bits_to_try, fewest_bits, what_next
from shrinkship.compression.variants.certify import judge_on_test
from shrinkship.compression.variants.choose import Candidate, TierTarget, choose, knee
from shrinkship_registry.records import Score, Stage


def candidate(size, metric, off_by=0):
    score, deviation = Score(metric, metric, metric), Deviation(off_by, 0.05)
    signed = SimpleNamespace(runtime="executorch", p95_ms=1, peak_memory_bytes=1)
    measured = SimpleNamespace(score=score, download_bytes=size, signed=signed, deviation=deviation)
    return Candidate(measured, (Stage("quantize", "", score),))


@pytest.mark.parametrize(
    ("floor", "made", "served", "trained", "out_of_time", "step"),
    [
        (0.8, candidate(10, 0.85), True, True, False, Next.STOP),
        (0.8, candidate(10**9, 0.85), False, True, False, Next.A_CHEAPER_STUDENT),
        (0.8, candidate(10, 0.7), False, True, False, Next.HIGHER_PRECISION),
        (0.8, candidate(10, 0.85, off_by=0.06), False, True, False, Next.HIGHER_PRECISION),
        (0.8, None, False, True, False, Next.HIGHER_PRECISION),
        (0.8, candidate(10, 0.7), False, True, True, Next.ANOTHER_STUDENT),
        (0.8, candidate(10, 0.7), False, False, True, Next.HIGHER_PRECISION),
        (0.99, candidate(10, 0.9), False, False, False, Next.STOP),
        (0.99, None, False, False, False, Next.HIGHER_PRECISION),
    ],
)
def test_what_follows_each_try_at_a_file(floor, made, served, trained, out_of_time, step):
    target, goal = TierTarget(ss.Tier("all", max_download_mb=1), floor), Goal(floor, teacher=0.9, noise=0.01)
    assert what_next(target, goal, made, served=served, trained=trained, out_of_time=out_of_time) is step


def search_for_bits(metric, tries=99):
    goal, tried = Goal(floor=0.89, teacher=0.9, noise=0.02), {}
    while len(tried) < tries and (bits := bits_to_try(tried, goal)):
        assert bits not in tried
        tried[bits] = metric(bits)
    return fewest_bits(tried, goal), tried


@seed(0)
@given(st.floats(1, 8), st.integers(0, 12))
def test_the_search_for_bits_ends_near_the_fewest_and_errs_on_the_safe_side_when_time_runs_out(needed, tries):
    def metric(bits):
        return 0.9 if bits >= needed else 0.8

    found, tried = search_for_bits(metric)
    assert needed <= found <= max(1.05 * needed, 1.2)
    assert len(tried) <= 9
    assert search_for_bits(metric, tries)[0] >= found


@seed(0)
@given(st.randoms(use_true_random=False))
def test_on_a_noisy_metric_the_search_ends_and_a_grid_just_over_the_floor_gets_a_margin_in_bits(chance):
    found, tried = search_for_bits(lambda _: chance.choice([0.88, 0.891, 0.9]))
    assert len(tried) < 25
    assert found == 8 or tried[found] >= 0.89
    assert search_for_bits(lambda bits: 0.891 if bits >= 2.2 else 0.8)[0] == 2.42


@pytest.mark.parametrize(
    ("values", "stands", "said"), [([0.91], True, ""), ([0.91, 0.89], True, "chance"), ([0.91, 0.87], False, "0.8700")]
)
def test_a_tier_falls_when_anything_it_may_be_served_is_clearly_under_its_floor_on_test(values, stands, said):
    verdict, remark = judge_on_test(ss.Tier("all"), 0.9, [Score(each, each - 0.02, each + 0.02) for each in values])
    assert (verdict, bool(remark)) == (stands, bool(said))
    assert said in (remark or "")


def test_each_tier_takes_the_smallest_that_it_accepts():
    small, middle, large = candidate(10, 0.8), candidate(20, 0.9), candidate(40, 0.91)
    chosen = choose(
        [TierTarget(ss.Tier("a"), 0.75), TierTarget(ss.Tier("b"), 0.85), TierTarget(ss.Tier("c"), 1)],
        [large, small, middle],
    )
    assert [own for _, own in chosen] == [[small], [middle], []]
    assert knee([small, middle, large]) is middle
