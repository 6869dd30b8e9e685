import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from shrinkship_bridge.profile import Runtime
from shrinkship_registry.tiers import Tier
from shrinkship_server.selection import select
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


def ranking(family, tier, timings=None, **device):
    return [(each.variant, each.stepped_down) for each in select(family, tier, phone(**device), timings or {}).choices]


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


def test_a_variant_guessed_a_little_slow_stays_until_trials_settle_it(family):
    assert ranking(family, FLAGSHIP, max_p95_ms=8)[0] == ("large", None)
    trials = {("large", "sm8550", LAB_SPEED): 9.0}
    assert ranking(family, FLAGSHIP, trials, max_p95_ms=8) == [("small", "entry")]
    assert ranking(family, FLAGSHIP, trials, max_p95_ms=8, chip="another")[0] == ("large", None)


def test_trials_overrule_a_guess_that_was_too_gloomy(family):
    slow = {"max_p95_ms": 10, "speed": LAB_SPEED - 2}
    assert ranking(family, FLAGSHIP, **slow) == [("small", "entry")]
    assert ranking(family, FLAGSHIP, {("large", "sm8550", LAB_SPEED - 2): 9.0}, **slow)[0] == ("large", None)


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
