import re
from datetime import date, timedelta

from hypothesis import given
from hypothesis import strategies as st

from shrinkship_server.dashboard.charts import Bar, Point, distribution, trend

FIRST = date(2026, 1, 1)


def days(*numbers):
    return [FIRST + timedelta(each) for each in numbers]


def test_a_withheld_day_is_a_gap_in_the_line():
    [series] = trend({"a": [Point(day, 1, 0.5, 2) for day in days(0, 1, 3, 4)]}, str, []).series
    assert series.line.count("M") == series.band.count("M") == 2


def test_only_the_simulated_days_are_shaded():
    chart = trend({"a": [Point(day, 1) for day in days(*range(10))]}, str, days(0, 1, 5, 30))
    assert chart.shaded == [(0, 20), (50, 10)]


def test_an_empty_stretch_of_a_distribution_is_drawn_at_zero():
    [series] = distribution({"a": [Bar(1, 2, 0.5), Bar(2, 4, 0.25), Bar(8, 16, 0.25)]}, str, str).series
    assert series.line.count("V100") == 2


@given(st.dictionaries(st.integers(0, 400), st.just(0) | st.floats(1e-4, 1e6), min_size=1))
def test_every_mark_is_inside_the_chart_and_larger_is_higher(values):
    points = [Point(FIRST + timedelta(day), value, value / 2, value * 2) for day, value in values.items()]
    chart = trend({"a": points}, str, [])
    [series] = chart.series
    places = [float(each) for each in re.split("[ML ]", series.line + series.band) if each]
    assert all(0 <= place <= 100 for place in [*places, *(at for at, _ in [*chart.x, *chart.y])])
    heights = [y for _, (_, y, _) in sorted(zip(values.values(), series.dots, strict=True))]
    assert heights == sorted(heights, reverse=True)
