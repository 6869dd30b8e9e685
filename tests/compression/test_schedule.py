import hypothesis.strategies as st
import pytest
from hypothesis import given, seed

from shrinkship.compression.search import schedule
from shrinkship.compression.search.schedule import Cycles, Timings

lefts = st.floats(-1e5, 1e5, allow_subnormal=False)
durations = st.floats(1e-3, 1e4)
counts = st.integers(1, 6)
timings = st.builds(Timings, st.floats(0, 1e3), st.floats(0, 1e3))


def run_cycles(seconds, floors, overrun=1):
    """The floor and the planned seconds of each cycle, if each takes `overrun` times as long as planned."""
    done = []
    while cycles := schedule.next_cycles(seconds, floors, len(done)):
        assert min(cycles.seconds) > 0
        assert sum(cycles.seconds) <= seconds * (1 + 1e-9)
        done.append((cycles.floor, cycles.seconds[0]))
        seconds -= overrun * cycles.seconds[0]
    return done


@seed(0)
@given(lefts, counts, counts, timings)
def test_no_share_is_negative_or_more_than_what_is_left(left, floors, runtimes, timings):
    for seconds in (schedule.first_pass_seconds(left), schedule.reserved_for_files(left, floors, runtimes, timings)):
        assert 0 <= seconds <= max(left, 0)


@seed(0)
@given(durations, counts)
def test_the_cycles_use_all_the_time_and_take_each_floor_in_turn(seconds, floors):
    order, planned = zip(*run_cycles(seconds, floors), strict=True)
    assert sum(planned) == pytest.approx(seconds)
    assert list(order) == sorted(order)
    assert set(order) == set(range(floors))


@seed(0)
@given(durations, counts, st.floats(0.1, 10))
def test_when_cycles_end_early_or_late_the_last_one_is_still_planned_to_end_in_time(seconds, floors, overrun):
    *earlier, last = [planned for _, planned in run_cycles(seconds, floors, overrun)]
    assert overrun * sum(earlier) + last <= seconds * (1 + 1e-9)


def test_the_first_floor_gets_half_as_much_again_as_a_later_one():
    cycles = run_cycles(100, floors=2)
    assert [seconds for floor, seconds in cycles if floor == 0] == pytest.approx([12, 6, 9.6, 14.4, 18])
    assert [seconds for floor, seconds in cycles if floor == 1] == pytest.approx([8, 12, 20])


@pytest.mark.parametrize("seconds", [0, -5])
def test_nothing_is_trained_once_the_time_is_up(seconds):
    assert schedule.next_cycles(seconds, floors=2, cycles_done=0) is None
    assert not schedule.has_time_to_train(seconds, weights=1, val_rows=100, timings=Timings(0, 0))


def test_a_short_cycle_is_skipped_unless_it_is_one_of_a_floors_last_two():
    assert schedule.should_skip(Cycles(0, [10, 20, 30]), first_student_seconds=10)
    assert not schedule.should_skip(Cycles(0, [13, 20, 30]), first_student_seconds=10)
    assert not schedule.should_skip(Cycles(0, [1, 2]), first_student_seconds=10)


def test_a_cycle_ends_after_enough_epochs_but_the_time_holds_only_so_many_cycles():
    assert [schedule.shortened(50, total=160, epoch_seconds=each) for each in (5, 0.2, 0.001)] == [50, 20, 10]


def test_a_teacher_is_trained_only_with_time_for_a_row_for_every_300_weights():
    thousand_rows_a_second = {"val_rows": 2000, "timings": Timings(scoring=2, exporting=0)}
    assert schedule.has_time_to_train(10, weights=3_000_000, **thousand_rows_a_second)
    assert not schedule.has_time_to_train(10, weights=3_100_000, **thousand_rows_a_second)


def test_a_long_budget_reserves_what_the_files_need_and_a_short_one_still_trains():
    timings = Timings(scoring=1, exporting=4)
    assert schedule.reserved_for_files(600, floors=2, runtimes=2, timings=timings) == 2 * (4 * 4 + 5)
    assert schedule.reserved_for_files(10, floors=2, runtimes=2, timings=timings) == 6


@pytest.mark.parametrize(
    ("weights", "total", "exported"), [(10**6, 1, True), (80 * 10**6, 900, False), (80 * 10**6, 3600, True)]
)
def test_a_float_file_is_not_timed_if_that_is_both_slow_and_much_of_the_budget(weights, total, exported):
    assert schedule.should_time_floats(total, Timings(0, schedule.estimate_export_seconds(weights, 50))) is exported


@pytest.mark.parametrize(
    ("weights", "rows", "large"), [(67e6, 7000, True), (11e6, 55_000, False), (1e6, 100, False), (67e6, 0, False)]
)
def test_a_teacher_with_far_more_weights_than_rows_is_never_trained_again(weights, rows, large):
    assert schedule.outweighs_its_data(weights, rows) is large


@seed(0)
@given(lefts, counts, counts, timings)
def test_updates_stay_within_what_is_left_but_each_tier_gets_a_few_seconds(left, tiers, runtimes, timings):
    per_tier = runtimes * schedule.update_seconds(left, tiers, runtimes, timings)
    assert schedule.LEAST_UPDATE_S - 1e-6 <= per_tier <= max(left / tiers, schedule.LEAST_UPDATE_S) + 1e-6


def test_the_attempts_at_an_update_leave_time_for_a_new_student():
    attempts = [schedule.SMALLER_UPDATE, schedule.USUAL_UPDATE, *schedule.LARGER_UPDATES]
    assert sum(each.time_share for each in attempts) < 1
    assert attempts == sorted(attempts, key=lambda each: each.changed_share)


@seed(0)
@given(durations, durations, st.integers(1, 10**9))
def test_each_part_of_a_cycle_gets_some_time_and_none_gets_more_than_the_cycle(seconds, spent, rows):
    first_kind, epochs = schedule.first_kind_limits(seconds, rows)
    for part in (first_kind, schedule.recovery_seconds(seconds), schedule.training_seconds(seconds, spent)):
        assert 0 < part <= seconds
    assert epochs > 0
    assert schedule.has_time_for_a_kind(seconds - first_kind, first_kind)
    assert not schedule.has_time_for_a_kind(first_kind / 3, first_kind)


@pytest.mark.parametrize(("left", "scoring", "scored"), [(-5, 1, True), (32, 10, True), (30, 10, False)])
def test_a_slow_grid_is_scored_only_with_time_to_export_afterwards(left, scoring, scored):
    assert schedule.has_time_to_round(left, Timings(scoring, exporting=20, rounding=1)) is scored
