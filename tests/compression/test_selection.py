from types import SimpleNamespace

import hypothesis.strategies as st
from hypothesis import given

import shrinkship as ss
from shrinkship.compression.selection import Candidate, Demand, choose, knee
from shrinkship_registry.records import Score, Stage


def candidate(size, metric, test=None):
    score = Score(metric, metric, metric)
    signed = SimpleNamespace(runtime="executorch", p95_ms=1, peak_memory_bytes=1)
    measured = SimpleNamespace(score=score, download_bytes=size, signed=signed)
    return Candidate(measured, (Stage("quantize", "", score),), None if test is None else Score(test, test, test))


metrics = st.floats(0.5, 1)


@given(st.lists(st.builds(candidate, st.integers(1, 99), metrics, metrics), max_size=6), st.lists(metrics, max_size=4))
def test_no_tier_can_be_offered_a_variant_that_failed_its_floor_on_val_or_on_test(candidates, floors):
    demands = [Demand(ss.Tier(f"t{place}"), floor, floor) for place, floor in enumerate(floors)]
    chosen = choose(demands, candidates)
    family = [each for _, own in chosen for each in own]
    for asked, (demand, own) in zip(demands, chosen, strict=True):
        offered = [each for each in family if each.metric >= demand.floor]
        assert not own or (own[0] in offered and all(map(asked.meets_floor, offered)))


def test_each_tier_takes_the_smallest_that_it_accepts():
    small, middle, large = candidate(10, 0.8), candidate(20, 0.9), candidate(40, 0.91)
    chosen = choose(
        [Demand(ss.Tier("a"), 0.75), Demand(ss.Tier("b"), 0.85), Demand(ss.Tier("c"), 1)], [large, small, middle]
    )
    assert [own for _, own in chosen] == [[small], [middle], []]
    assert knee([small, middle, large]) is middle
