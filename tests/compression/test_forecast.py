import hypothesis.strategies as st
import pytest
from hypothesis import given

from shrinkship.compression.search.forecast import Goal, Progress, plan
from shrinkship.compression.search.schedule import FIRST_FLOOR_CYCLES

GOAL = Goal(floor=0.89, teacher=0.9, noise=0.006)
TEACHER = Progress(1000, 0.9, 0)
students = st.builds(Progress, st.floats(1, 800), st.floats(0.3, 0.95), st.floats(0.1, 500))


def search(difficulty, seconds=300):
    """Against a simulated learning curve whose exponents differ from the forecast's."""
    checkpoints, cycles = [TEACHER], [seconds * share for share in FIRST_FLOOR_CYCLES]
    while cycles:
        index, cost = plan(checkpoints, GOAL, cycles)
        trained = checkpoints[index].seconds + cycles.pop(0)
        checkpoints.append(Progress(cost, 0.905 - difficulty * (1000 / cost) ** 0.5 * trained**-0.42, trained))
    return min(each.cost for each in checkpoints if each.metric >= GOAL.floor)


def test_the_search_mostly_ends_near_the_smallest_student_that_the_time_allows():
    difficulties = [each / 500 for each in range(4, 55)]
    ideals = [1000 * (each * 300**-0.42 / (0.905 - GOAL.aim)) ** 2 for each in difficulties]
    near = [search(each) < 1.4 * ideal for each, ideal in zip(difficulties, ideals, strict=True)]
    assert sum(near) >= 0.9 * len(near)


@given(st.lists(students, max_size=6), st.lists(st.floats(0.1, 100), min_size=1, max_size=5))
def test_a_plan_never_asks_a_student_to_grow(checkpoints, cycles):
    index, cost = plan([TEACHER, *checkpoints], GOAL, cycles)
    assert 0 < cost <= [TEACHER, *checkpoints][index].cost


def test_a_student_with_room_to_spare_is_cut_and_a_hopeless_one_is_given_up():
    index, cost = plan([TEACHER, Progress(200, 0.9, 30)], GOAL, [30, 30])
    assert (index, cost < 100) == (1, True)
    index, cost = plan([TEACHER, Progress(200, 0.7, 30)], GOAL, [30, 30])
    assert (index, cost > 200) == (0, True)


def test_a_student_that_has_stopped_improving_gives_way_to_one_between_it_and_the_last_pass():
    checkpoints = [TEACHER, Progress(400, 0.895, 20), Progress(100, 0.888, 50), Progress(100, 0.888, 90)]
    assert plan(checkpoints, GOAL, [60]) == (1, pytest.approx(200, rel=0.2))


def test_the_aim_is_over_the_floor_and_under_the_teacher():
    assert GOAL.floor < GOAL.aim < GOAL.teacher


def test_a_size_that_failed_by_far_is_not_tried_again_from_a_student_that_passed_since():
    reached = [Progress(100, 0.99, 0), Progress(10, 0.99, 10), Progress(3, 0.9, 20), Progress(9, 0.99, 20)]
    index, cost = plan(reached, Goal(floor=0.98, teacher=0.99, noise=0.01), [30, 40, 50])
    assert index == 3
    assert 5 < cost < 9
