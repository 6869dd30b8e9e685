"""The device's pure decisions."""

import itertools

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from shrinkship_bridge.protocol.basics import DAY_S, EMPTY, File
from shrinkship_bridge.protocol.offer import COHORTS, Patch
from shrinkship_bridge.rules.backoff import next_check_s
from shrinkship_bridge.rules.journal import Draws
from shrinkship_bridge.rules.patch_chain import cheapest_chain
from shrinkship_bridge.rules.releases import cohort
from shrinkship_bridge.rules.state import ModelSet, State, run_order
from shrinkship_bridge.rules.transitions import after_failure

FILES = [EMPTY, *(File(str(n) * 64, 1000) for n in range(1, 5))]
CONTRACT = "c" * 64

patches = st.builds(
    lambda base, target, size: Patch(base.sha256, target, File("f" * 64, size), 1),
    st.sampled_from(FILES),
    st.sampled_from(FILES[1:]),
    st.integers(0, 1000),
)
sets = st.builds(ModelSet, st.just(CONTRACT), st.integers(1, 5), st.just("small"), st.just(EMPTY))


def leads(chain, held, target):
    at = [patch.target.sha256 for patch in chain]
    return chain[0].base in held and [patch.base for patch in chain[1:]] == at[:-1] and at[-1] == target.sha256


@given(st.lists(patches, max_size=6), st.sets(st.sampled_from(FILES[1:-1])))
def test_the_chain_is_the_cheapest_of_all_that_lead_to_the_target(edges, files):
    held, target = {each.sha256 for each in files}, FILES[-1]
    starts = held | {EMPTY.sha256}
    chains = (chain for length in range(1, 5) for chain in itertools.permutations(edges, length))
    costs = [sum(patch.file.size for patch in chain) for chain in chains if leads(chain, starts, target)]
    chain = cheapest_chain(edges, held, target)
    if costs:
        assert leads(chain, starts, target)
        assert sum(patch.file.size for patch in chain) == min(costs)
    else:
        assert chain is None


def test_an_offer_cannot_make_a_small_file_cost_much():
    small, huge = FILES[1], File("a" * 64, 10**9)
    assert cheapest_chain([Patch(EMPTY.sha256, small, huge, 1)], (), small) is None
    assert cheapest_chain([Patch(EMPTY.sha256, huge, small, 1), Patch(huge.sha256, small, small, 1)], (), small) is None


def test_cohorts_are_even_and_differ_from_release_to_release():
    first, second = ({n for n in range(5000) if cohort(f"{n:064x}", "m", r) < COHORTS / 10} for r in (1, 2))
    assert 430 < len(first) < 570
    assert len(first & second) < 80


@given(st.lists(st.none() | sets, min_size=3, max_size=3), st.sets(st.integers(1, 5)), st.integers(0, 5), sets)
def test_only_the_active_set_may_run_when_withdrawn_or_too_old_and_only_last(held, withdrawn, lowest, bundled):
    active, previous, pending = held
    state = State(secret="", active=active, previous=previous, pending=pending, withdrawn=tuple(withdrawn))
    order = run_order(replace(state, min_releases={CONTRACT: lowest}), CONTRACT, [bundled])
    assert active is None or active in order
    for place, each in enumerate(order, 1):
        if each.release in withdrawn or each.release < lowest:
            assert (each, place) == (active, len(order))


def test_blocks_double_up_to_a_limit():
    state, days = State(secret="", active=ModelSet(CONTRACT, 1, "tiny", EMPTY)), []
    for _ in range(9):
        state = after_failure(state, ModelSet(CONTRACT, 1, "small", EMPTY), FILES[1], "", "slow", "", now=0)
        days.append(state.blocks[-1].period.seconds / DAY_S)
    assert days == [0, 1, 2, 4, 8, 16, 32, 32, 32]


@given(st.integers(0, 2**53), st.integers(0, 2**53), st.floats(0, 1))
def test_no_offer_makes_a_device_check_in_constantly_or_never(asked, failures, chance):
    assert 60 <= next_check_s(asked, failures, chance) <= 1.5 * DAY_S


def test_merged_draws_weigh_each_call_the_same():
    merged = Draws.of([0] * 900, 20_000).merge(Draws.of([1] * 100, 20_000))
    assert merged.count == 1000
    assert 0.08 < sum(merged.values) / 20_000 < 0.12
