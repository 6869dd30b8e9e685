from collections import Counter
from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import delete

from shrinkship_bridge.errors import InputError
from shrinkship_registry.admin.analytics import VIEWS, CompareQuery, FieldQuery
from shrinkship_registry.errors import NotFoundError
from shrinkship_registry.field import analytics, reading, rollups, sums
from shrinkship_registry.field.packed_cells import Sums, add_up, decode, encode
from shrinkship_registry.storage import tables
from tests.families import make_family
from tests.field import add_trials, add_usage, cell, timings


@pytest.fixture
def view(registry, publish, tmp_path):
    for version in (1, 2):
        publish(make_family(tmp_path, version))

    def view(name, *by, **filters):
        query = (
            CompareQuery(base=1, candidate=2, by=by, **filters) if name == "compare" else FieldQuery(by=by, **filters)
        )
        return getattr(analytics, name)(registry, "m", query)

    return view


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_views_are_empty_without_reports_or_with_a_filter_that_matches_none(registry, view):
    assert not any(view(name, by) for name in VIEWS for by in ("chip", "tier"))
    add_usage(registry, 20)
    for filters in ({"tier": "absent"}, {"chip": "absent"}, {"until": date.min, "days": 9}, {"since": date.max}):
        assert not any(view(name, by, **filters) for name in VIEWS for by in ("chip", "tier"))
    assert view("compare") == []
    with pytest.raises(NotFoundError, match="no model"):
        analytics.latency(registry, "absent", FieldQuery())


def test_latency_and_its_histogram_follow_the_timings(registry, view, rng):
    times = timings(rng, 500, 10)
    add_usage(registry, times[:100], over_budget=8, stepped_down=True)
    add_usage(registry, times[100:])
    [row] = view("latency")
    assert (row.p50_ms, row.p95_ms, row.p99_ms) == pytest.approx(np.percentile(times, [50, 95, 99]), rel=0.02)
    assert row.p99_low_ms < row.p99_ms < row.p99_high_ms
    assert (row.reports, row.over_budget, row.stepped_down, row.simulated) == (500, 0.1, 0.2, False)
    for bar in view("histogram"):
        assert bar.share == pytest.approx(np.mean((bar.from_ms <= times) & (times < bar.to_ms)), abs=1e-3)
    assert sum(bar.samples for bar in view("histogram")) == times.size


def test_twenty_reports_cannot_bound_a_tail(registry, view, rng):
    add_usage(registry, timings(rng, 20, 10))
    [row] = view("latency")
    assert row.p50_high_ms > row.p50_ms
    assert (row.p95_high_ms, row.p99_high_ms) == (None, None)


def test_any_range_of_days_adds_up_alike_from_every_rollup(registry, view, rng):
    for days_ago in rng.permutation(np.arange(1, 71)).tolist():
        add_usage(registry, 20 + days_ago, cell(days_ago=days_ago))
        sums.close_days(registry, sums.today())
    for last, first in np.sort(rng.integers(1, 71, (25, 2))).tolist():
        days = {"since": sums.today() - timedelta(first), "until": sums.today() - timedelta(last)}
        found = view("latency", **days) + view("latency", "chip", **days) + view("latency", chip="COMMON", **days)
        assert [row.reports for row in found] == [sum(range(20 + last, 21 + first))] * 3
    assert [row.reports for row in view("latency", "day", "chip", days=2)] == [22, 21]


def test_adoption_is_a_share_of_the_same_tier_and_day_even_for_one_release(registry, view):
    for count, release, tier in ((60, 1, "entry"), (20, 2, "entry"), (40, 2, "flagship")):
        add_usage(registry, count, cell(release=release, tier=tier))
    assert [(row.tier, row.share) for row in view("adoption", "tier", release=2)] == [("entry", 0.25), ("flagship", 1)]
    assert [(row.release, row.share) for row in view("adoption")] == [(1, 0.5), (2, 0.5)]


def test_a_release_that_only_fails_its_trials_can_be_found_and_filtered_on(registry, view):
    add_usage(registry, 20)
    add_trials(registry, 15, cell(release=2, chip="broken"), "crashed")
    add_trials(registry, 5, cell(release=2, chip="broken"), "memory")
    values = analytics.filter_values(registry, "m")
    assert (values.releases, values.chips, values.days) == ((1, 2), ("broken", "common"), (cell().day,))
    [row] = view("trials", chip="broken")
    assert (row.trials, row.passed, row.crashed, row.memory, row.failed) == (20, 0, 15, 5, 1)
    assert row.failed_low == pytest.approx(0.839, abs=0.001)


def test_an_outcome_shows_only_where_twenty_reports_recorded_it(registry, view):
    for chip, recorded in (("many", 20), ("few", 19)):
        add_usage(registry, 30, cell(chip=chip))
        add_usage(registry, recorded, cell(chip=chip), outcomes={"accepted": 3, "undeclared": 1})
    assert [(row.chip, row.outcome, row.reports, row.rate) for row in view("outcomes", "chip")] == [
        ("many", "accepted", 20, 0.75)
    ]
    assert [row.reports for row in view("outcomes")] == [20]


def test_a_release_that_reached_slower_chips_is_not_called_slower(registry, view, rng):
    for release, fast, slow in ((1, 900, 100), (2, 100, 900)):
        add_usage(registry, timings(rng, fast, 10), cell(release=release, chip="fast"))
        add_usage(registry, timings(rng, slow, 30), cell(release=release, chip="slow"))
    add_usage(registry, timings(rng, 250, 90), cell(release=2, chip="new"))
    before, after = view("latency", "release")
    assert after.p50_ms > 2 * before.p50_ms
    [row] = view("compare")
    assert (row.change, row.base_reports, row.candidate_reports, row.matched) == ("unclear", 1000, 1250, 0.8)
    assert row.p95_ratio_low < 1 < row.p95_ratio_high


def test_comparing_by_chip_finds_the_one_that_got_slower(registry, view, rng):
    for chip, factor in {**dict.fromkeys("abcdefgh", 1), "hit": 1.3, "helped": 0.7}.items():
        add_usage(registry, timings(rng, 150, 10), cell(chip=chip))
        add_usage(registry, timings(rng, 150, 10 * factor), cell(release=2, variant="large", chip=chip))
    rows = view("compare", "chip")
    assert [row.change for row in rows] == ["slower", *["unclear"] * 8, "faster"]
    assert (rows[0].chip, rows[-1].chip) == ("hit", "helped")
    assert rows[0].p50_ratio_low < 1.3 < rows[0].p50_ratio_high


def test_the_same_devices_on_more_days_make_a_comparison_no_surer(registry, view, rng):
    cohorts = {1: timings(rng, 40, 10), 2: timings(rng, 40, 10)}
    for days_ago in range(1, 8):
        for release, times in cohorts.items():
            add_usage(registry, times, cell(release=release, days_ago=days_ago))
    assert view("compare")[0].p50_ratio_low == pytest.approx(view("compare", days=1)[0].p50_ratio_low)


def test_unnamed_chips_give_figures_but_no_verdict(registry, view, rng):
    for release, ms in ((1, 10), (2, 20)):
        for chip in "abcde":
            add_usage(registry, timings(rng, 15, ms), cell(release=release, chip=f"{chip}{release}"))
    [row] = view("compare")
    assert (row.change, row.matched, row.p50_ratio) == ("unclear", 0, pytest.approx(2, rel=0.15))
    assert "only rare chips" in row.cannot_compare


def test_a_rise_in_p95_alone_leads_even_with_too_few_reports_for_a_verdict(registry, view, rng):
    times = timings(rng, 30, 10)
    for chip, factor in (("a", 1.02), ("stalls", np.array([5, 5, *[0.97] * 14]))):
        add_usage(registry, times, cell(chip=chip))
        add_usage(registry, times * factor, cell(release=2, chip=chip))
    first, second = view("compare", "chip")
    assert (first.chip, first.change, first.cannot_compare) == ("stalls", "unclear", None)
    assert first.p50_ratio < second.p50_ratio


def test_too_large_a_view_is_refused_with_a_way_out(registry, view, monkeypatch):
    for days_ago in (1, 2):
        for chip in "ab":
            add_usage(registry, 20 + days_ago, cell(days_ago=days_ago, chip=chip))
    rows = view("latency", "chip", "day")
    assert [(row.chip, row.reports) for row in rows] == [("a", 22), ("a", 21), ("b", 22), ("b", 21)]
    monkeypatch.setattr(reading, "MAX_ROWS", 1)
    with pytest.raises(InputError, match="one chip or fewer days"):
        view("latency", "chip", "day")
    assert len(view("latency", "chip", "day", days=1)) == len(view("latency", "chip", "day", chip="a")) == 2


def test_a_first_day_wins_over_a_number_of_days(registry, view):
    for days_ago in range(1, 5):
        add_usage(registry, 20, cell(days_ago=days_ago))
    assert view("latency", since=cell(days_ago=3).day, days=1)[0].reports == 60
    assert view("latency", until=cell(days_ago=2).day, days=2)[0].reports == 40


def test_only_the_days_and_kinds_that_lost_reports_are_marked(registry, view):
    for days_ago in (1, 2):
        add_usage(registry, 20, cell(days_ago=days_ago), outcomes={"accepted": 3})
        add_trials(registry, 20, cell(days_ago=days_ago))
    add_usage(registry, 19, cell(chip="b"), outcomes={"accepted": 3})
    add_usage(registry, 1, cell(chip="b"))
    add_trials(registry, 15, cell(days_ago=2, tier="flagship"), "crashed")
    add_usage(registry, 1, cell(days_ago=3, release=2))

    def marks(name, *by, **filters):
        return [row.withheld for row in view(name, *by, **filters)]

    assert marks("trials", "day") == marks("trials", "day", "chip") == [True, False]
    assert (marks("trials"), marks("trials", days=1)) == ([True], [False])
    assert (marks("adoption"), marks("adoption", days=2)) == ([True], [False])
    assert marks("outcomes", "day") == [False, True]
    values = analytics.filter_values(registry, "m")
    assert (values.withheld_trials, values.withheld_usage) == ((cell(days_ago=2).day,), (cell(days_ago=3).day,))


def test_a_chips_row_is_marked_when_some_of_its_reports_may_be_under_other(registry, view):
    add_trials(registry, 20, cell(chip="a"))
    for chip in "ab":
        add_trials(registry, 15, cell(chip=chip, tier="flagship"), "crashed")
    assert [(row.crashed, row.withheld) for row in view("trials") + view("trials", chip="a")] == [
        (30, False),
        (0, True),
    ]


def test_a_day_that_was_closed_with_no_note_may_lack_reports(registry, view):
    add_usage(registry, 20, cell(days_ago=0))
    sums.close_simulated_day(registry)
    assert not view("latency")[0].withheld
    with registry.database.begin() as connection:
        connection.execute(delete(tables.sheets).filter_by(kind="withheld"))
    assert view("latency")[0].withheld


@given(st.dates(date(2000, 1, 1), date(2100, 1, 1)), st.integers(0, 400))
def test_blocks_cover_each_day_of_a_range_once(first, more):
    blocks = list(rollups.cover(first, first + timedelta(more)))
    assert [(start - first).days + n for span, start in blocks for n in range(span)] == list(range(more + 1))
    assert len(blocks) <= 12 + more // 64


TOTALS = st.dictionaries(st.sampled_from("abcd"), st.integers(0, 2**53))


@given(st.lists(st.dictionaries(st.tuples(st.integers(1, 3), st.sampled_from("xyz")), TOTALS), max_size=4))
def test_packed_cells_add_up_as_the_plain_cells_do(days):
    expected = {}
    for cells in days:
        for (release, chip), totals in cells.items():
            if release != 2:
                expected.setdefault((chip,), Counter()).update(totals)
    stored = [decode(encode(Sums.of(["release", "chip"], cells).pack())) for cells in days]
    found = add_up(stored, ["chip"], {"release": [1, 3]})
    assert found.keys == sorted(expected)
    for measure in "abcd":
        assert found[measure].tolist() == [expected[key][measure] for key in found.keys]
