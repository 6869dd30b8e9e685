from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from shrinkship_bridge.protocol.profile import BUDGET_STEPS, Runtime
from shrinkship_bridge.protocol.report import bucket_of
from shrinkship_registry.field.cells import OTHER, bucket_measure, histogram_of, percentile_ms
from shrinkship_registry.tiers import Tier
from shrinkship_server.selection.class_estimates import estimate_classes, with_earlier
from shrinkship_server.selection.ranking import explain_order, select
from tests.families import LAB_SPEED, TIERS, Spec, make_family
from tests.servers import phone

ENTRY, FLAGSHIP = TIERS
SPECS = (
    Spec("huge", 64, 0.97, 90_000_000, 40),
    Spec("tiny", 8, 0.80, 1_000_000, 1),
    Spec("large", 32, 0.96, 30_000_000, 10),
    Spec("small", 16, 0.91, 5_000_000, 4),
)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("family"), specs=SPECS).record


def ranking(family, tier, estimates=None, **device):
    return [
        (each.variant, each.stepped_down) for each in select(family, tier, phone(**device), estimates or {}).choices
    ]


def timed(ms, count=20):
    return Counter({"reports": count, bucket_measure(bucket_of(ms)): count})


def crashed(count, passed=0):
    return Counter({"reports": count + passed, "verdict:crashed": count, "verdict:passed": passed})


def estimated(family, chip="sm8550", speed=LAB_SPEED, **trials):
    return estimate_classes(family, {(chip, speed): trials})


def names(*arguments, **device):
    return [name for name, _ in ranking(*arguments, **device)]


def test_the_smallest_variant_above_the_floor_comes_first(family):
    assert ranking(family, ENTRY) == [("small", None), ("large", None), ("huge", None)]
    assert "under the floor of tier entry" in select(family, ENTRY, phone(), {}).rejected["tiny"]


def test_a_tier_may_prefer_the_best(family):
    assert [name for name, _ in ranking(family, replace(ENTRY, prefer="best"))] == ["huge", "large", "small"]


def test_a_lower_tiers_variants_come_last_unless_fallback_is_off(family):
    assert ranking(family, FLAGSHIP) == [("large", None), ("huge", None), ("small", "entry")]
    assert ranking(family, replace(FLAGSHIP, fallback=False), max_memory_mb=10) == []


def test_the_devices_budget_replaces_the_tiers(family):
    tight = replace(ENTRY, max_memory_mb=10)
    assert len(ranking(family, tight)) == 1
    assert len(ranking(family, tight, max_memory_mb=50)) == 2


@pytest.mark.parametrize("limit", [{"max_download_mb": 0.006}, {"max_macs": 74 * 16}])
def test_a_tiers_hard_limits_hold(family, limit):
    assert ranking(family, replace(ENTRY, **limit)) == [("small", None)]


def test_a_variant_guessed_a_little_slow_stays_until_trials_measure_it(family):
    assert names(family, FLAGSHIP, max_p95_ms=9)[0] == "large"
    estimates = estimated(family, large=timed(12))
    assert names(family, FLAGSHIP, estimates, max_p95_ms=9) == ["small"]
    assert names(family, FLAGSHIP, estimates, max_p95_ms=9, chip="another")[0] == "large"


def test_a_variant_just_over_the_budget_is_a_last_resort(family):
    assert names(family, FLAGSHIP, estimated(family, large=timed(13)), max_p95_ms=12) == ["small", "large"]


def test_too_few_trials_change_nothing_that_an_offer_shows(family):
    device = phone(max_p95_ms=9)
    assert select(family, ENTRY, device, estimated(family, large=timed(99, 19))) == select(family, ENTRY, device, {})


def test_trials_of_one_variant_bring_back_another_that_was_guessed_too_slow(family):
    assert names(family, FLAGSHIP, max_p95_ms=6) == ["small"]
    assert names(family, FLAGSHIP, estimated(family, small=timed(2)), max_p95_ms=6)[0] == "large"


def test_a_larger_variant_comes_first_where_it_is_the_faster_one(family):
    assert names(family, ENTRY, estimated(family, small=timed(30), large=timed(7)), max_p95_ms=8) == ["large"]


def test_the_fastest_variant_is_still_tried_unless_the_guess_is_far_over_budget(family):
    assert names(family, ENTRY, max_p95_ms=2) == ["small"]
    choices, rejected = select(family, ENTRY, phone(max_p95_ms=0.5), {})
    assert choices == ()
    assert "takes 4 ms at p95" in rejected["small"]


@pytest.mark.parametrize(("faults", "order"), [(19, ["large", "huge", "small"]), (15, ["small", "large", "huge"])])
def test_a_variant_is_demoted_only_if_it_fails_on_nearly_all_of_a_class(family, faults, order):
    assert names(family, ENTRY, estimated(family, small=crashed(faults, 20 - faults))) == order


def test_a_rare_chip_is_estimated_from_the_other_rare_chips_of_its_speed(family):
    estimates = estimated(family, OTHER, small=timed(2))
    assert names(family, FLAGSHIP, estimates, max_p95_ms=6, chip="rare")[0] == "large"
    assert names(family, FLAGSHIP, estimates, max_p95_ms=6, chip="rare", speed=LAB_SPEED - 1) == ["small"]


def test_an_earlier_release_predicts_speed_but_not_faults_until_this_one_has_trials(family):
    earlier = estimated(family, small=timed(2), large=crashed(20))
    assert names(family, FLAGSHIP, with_earlier({}, earlier), max_p95_ms=6)[0] == "large"
    assert names(family, FLAGSHIP, with_earlier(estimated(family, large=timed(9)), earlier), max_p95_ms=6) == ["small"]


@given(
    st.sampled_from(TIERS),
    st.floats(0.5, 200),
    st.dictionaries(
        st.sampled_from([spec.name for spec in SPECS]),
        st.builds(timed, st.floats(0, 1e6), st.integers(1, 40)) | st.builds(crashed, st.integers(1, 40)),
    ),
)
def test_no_reports_empty_an_offer_or_list_a_variant_under_the_floor(family, tier, ms, trials):
    offered = names(family, tier, estimated(family, **trials), max_p95_ms=ms)
    assert offered or not names(family, tier, max_p95_ms=ms)
    assert "tiny" not in offered


def test_an_older_runtime_gets_nothing_and_is_told_why(family):
    choices, rejected = select(family, ENTRY, phone(runtimes=(Runtime("onnxruntime", "1.9"),)), {})
    assert choices == ()
    assert ["1.20 or newer" in reason for reason in rejected.values()] == [True] * 4


def test_a_release_older_than_the_tier_rules_is_read_by_its_own(family):
    assert ranking(family, Tier("premium", min_ram_mb=8000), ram_mb=8192) == ranking(family, FLAGSHIP)


@given(st.sampled_from(TIERS), st.integers(0, 31), st.floats(0.5, 200), st.floats(0.5, 200))
def test_each_variant_is_listed_or_explained_and_none_listed_breaks_a_hard_limit(family, tier, speed, mb, ms):
    choices, rejected = select(family, tier, phone(speed=speed, max_memory_mb=mb, max_p95_ms=ms), {})
    specs = {spec.name: spec for spec in SPECS}
    assert sorted([*rejected, *(each.variant for each in choices)]) == sorted(specs)
    for choice in choices:
        assert specs[choice.variant].peak_memory_bytes <= mb * 1e6
        assert specs[choice.variant].metric >= family.floors[choice.stepped_down or tier.name]


def test_a_denied_variant_is_not_even_a_last_resort(family):
    choices, rejected = select(family, ENTRY, phone(max_p95_ms=2), {}, {"small": "is denied"})
    assert choices == ()
    assert rejected["small"] == "is denied"


def probed(family, **trials):
    """All that an outsider can see of a class, by asking under every budget."""
    estimates = estimated(family, **trials)
    return [select(family, tier, phone(max_p95_ms=ms), estimates) for ms in BUDGET_STEPS for tier in TIERS]


@pytest.mark.parametrize("count", [1, 4])
def test_no_budget_shows_the_time_of_a_variants_few_trials(family, count):
    untried = probed(family, small=timed(4))
    assert probed(family, small=timed(4), large=timed(5, count)) == untried
    assert probed(family, small=timed(4), large=timed(500, count)) == untried


def test_an_estimate_moves_only_in_steps(family):
    nudged = timed(22) + timed(500, 1)
    assert percentile_ms(histogram_of(nudged), 50) != percentile_ms(histogram_of(timed(22)), 50)
    assert estimated(family, small=nudged) == estimated(family, small=timed(22)) != estimated(family, small=timed(27))


@pytest.mark.parametrize("ms", [0.01, 21, 5000])
def test_one_more_trial_shows_nothing_unless_it_tips_the_median(family, ms):
    assert probed(family, small=timed(22) + timed(ms, 1)) == probed(family, small=timed(22))


@pytest.mark.parametrize(
    ("tier", "trials", "device", "variant", "reason"),
    [
        (ENTRY, {}, {}, "small", "has the smallest download of those that fit and meet the floor of 0.9"),
        (ENTRY, {}, {}, "large", "is a larger download than small"),
        (replace(ENTRY, prefer="best"), {}, {}, "small", "has a lower accuracy than huge"),
        (FLAGSHIP, {}, {}, "small", "is under the floor of tier flagship, and meets that of entry"),
        (ENTRY, {"small": crashed(20)}, {}, "small", "fails on nearly all such devices"),
        (FLAGSHIP, {"large": timed(13)}, {"max_p95_ms": 12}, "large", "will probably miss the budget of 12 ms"),
        (ENTRY, {}, {"max_p95_ms": 2}, "small", "is the best that is left, though it will probably miss"),
    ],
)
def test_a_listed_variant_is_told_why_it_stands_where_it_does(family, tier, trials, device, variant, reason):
    arguments = (family, tier, phone(**device), estimated(family, **trials))
    assert explain_order(*arguments, select(*arguments).choices)[variant].startswith(reason)


@given(
    st.sampled_from(TIERS),
    st.floats(0.5, 200),
    st.dictionaries(
        st.sampled_from([spec.name for spec in SPECS]),
        st.builds(timed, st.floats(1, 100)) | st.builds(crashed, st.integers(1, 40)),
    ),
)
def test_every_listed_variant_has_a_reason(family, tier, ms, trials):
    arguments = (family, tier, phone(max_p95_ms=ms), estimated(family, **trials))
    choices = select(*arguments).choices
    reasons = explain_order(*arguments, choices)
    assert list(reasons) == [each.variant for each in choices]
    assert all(reasons.values())
