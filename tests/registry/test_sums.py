from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
from sqlalchemy import event

from shrinkship_bridge.protocol.report import BUCKETS, bucket_of
from shrinkship_registry.admin.analytics import FieldQuery
from shrinkship_registry.field import analytics, sums
from shrinkship_registry.field.cells import Cell, Tally, bucket_measure, percentile_ms
from shrinkship_registry.storage import tables
from tests.families import make_family
from tests.field import cell


@pytest.fixture(autouse=True)
def _published(publish, tmp_path):
    publish(make_family(tmp_path))


def add(registry, count, chip, days_ago=1, trial=False):
    cell = Cell(sums.today() - timedelta(days_ago), "m", "trial" if trial else "usage", 1, "small", "entry", chip)
    tally = Tally(cell, Counter({"reports": 1, bucket_measure(80): 16}), 10 if trial else None)
    sums.add_tallies(registry, [tally] * count)


def reports_by(registry, name):
    return {getattr(row, name): row.reports for row in analytics.latency(registry, "m", FieldQuery(by=(name,)))}


def test_small_cells_are_merged_and_a_small_remainder_is_dropped(registry):
    for count, chip, days_ago in (
        (20, "common", 1),
        (19, "rare", 1),
        (1, "unique", 1),
        (30, "common", 2),
        (19, "x", 2),
    ):
        add(registry, count, chip, days_ago)
    assert reports_by(registry, "chip") == {"common": 50, "other": 20}
    assert list(reports_by(registry, "day").values()) == [30, 40]


def test_the_open_day_is_in_no_view_until_it_is_closed_and_closing_twice_adds_up(registry):
    add(registry, 25, "common", days_ago=0)
    assert reports_by(registry, "chip") == {}
    sums.close_simulated_day(registry)
    add(registry, 25, "common", days_ago=0)
    sums.close_simulated_day(registry)
    [row] = analytics.latency(registry, "m", FieldQuery(by=("day",)))
    assert (row.reports, row.simulated, row.day) == (50, True, sums.today() - timedelta(1))


def test_simultaneous_writers_and_closers_count_each_report_once(registry):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: add(registry, 1, "common"), range(40)))
        list(pool.map(lambda _: sums.close_days(registry, sums.today()), range(4)))
    assert reports_by(registry, "chip") == {"common": 40}


def test_invented_chips_cannot_grow_a_day_without_limit(registry, monkeypatch):
    monkeypatch.setattr(sums, "MAX_CHIPS", 2)
    for chip in "abcda":
        add(registry, 20, chip)
    assert reports_by(registry, "chip") == {"a": 40, "b": 20, "other": 40}


def test_a_rare_chip_keeps_its_trials_but_not_its_name_once_its_day_is_closed(registry):
    add(registry, 20, "commonchip", trial=True)
    add(registry, 1, "rarechip", trial=True)
    add(registry, 19, "rarechip2", trial=True)
    sums.close_days(registry, sums.today())
    kept = {key: each["small"]["reports"] for key, each in sums.class_trials(registry, "m", 1).items()}
    assert kept == {("commonchip", 10): 20, ("other", 10): 20}
    with registry.database.connect() as connection:
        dump = str([connection.execute(table.select()).all() for table in tables.metadata.sorted_tables])
    assert "commonchip" in dump
    assert "rarechip" not in dump


def test_percentiles_of_buckets_are_close_to_those_of_the_timings():
    timings = np.random.default_rng(0).lognormal(2, 0.5, 16_000)
    histogram = np.bincount([bucket_of(ms) for ms in timings], minlength=BUCKETS)
    for percent in (50, 95):
        assert percentile_ms(histogram, percent) == pytest.approx(np.percentile(timings, percent), rel=0.01)


def test_invented_chips_cannot_add_up_from_day_to_day(registry, monkeypatch):
    monkeypatch.setattr(sums, "MAX_CLASSES", 2)
    for count, chip, days_ago in ((21, "a", 4), (30, "b", 3), (20, "c", 2), (25, "d", 1)):
        add(registry, count, chip, days_ago, trial=True)
        sums.close_days(registry, sums.today())
    kept = {chip: each["small"]["reports"] for (chip, _), each in sums.class_trials(registry, "m", 1).items()}
    assert kept == {"b": 30, "d": 25, "other": 41}


def test_a_late_report_for_a_closed_day_moves_to_the_open_day(registry):
    add(registry, 20, "common", days_ago=2)
    sums.close_days(registry, sums.today() - timedelta(1))
    add(registry, 3, "common", days_ago=2)
    add(registry, 18, "common", days_ago=1)
    sums.close_days(registry, sums.today() - timedelta(1))
    assert list(reports_by(registry, "day").values()) == [20, 21]


def test_days_that_close_while_others_write_lose_nothing_and_count_nothing_twice(registry):
    def work(step):
        add(registry, 20, "common", days_ago=9 - step // 6 + step % 2)
        sums.close_days(registry, sums.today() - timedelta(9 - step // 6))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(48)))
    sums.close_simulated_day(registry)
    assert reports_by(registry, "chip") == {"common": 960}
    assert sum(reports_by(registry, "day").values()) == 960


def test_trials_that_come_while_rare_chips_are_merged_are_each_counted_once(registry):
    def write(step):
        cells = [
            Cell(sums.today(), "m", "trial", 1, "small", "entry", f"chip{(step + n) % 90}") for n in range(0, 90, 3)
        ]
        sums.add_tallies(registry, [Tally(cell, Counter(reports=1, passed=1), 10) for cell in cells])

    with ThreadPoolExecutor(3) as pool:
        writing = pool.map(write, range(60))
        for step in range(12):
            add(registry, 20, "common", days_ago=20 - step)
            sums.close_days(registry, sums.today())
        list(writing)
    assert sum(each["small"]["reports"] for each in sums.class_trials(registry, "m", 1).values()) == 1800


def test_a_close_that_fails_half_way_keeps_the_day(registry, monkeypatch):
    add(registry, 20, "common")
    with monkeypatch.context() as patch:
        patch.setattr(sums, "_merge_rare_classes", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            sums.close_days(registry, sums.today())
    assert reports_by(registry, "chip") == {"common": 20}


def test_a_batch_takes_the_same_statements_whatever_its_size(registry):
    statements = []
    event.listen(registry.database, "before_cursor_execute", lambda *call: statements.append(call[2]))
    counts = []
    for size in (2, 300):
        statements.clear()
        sums.add_tallies(registry, [Tally(cell(chip=f"c{size}-{n}"), Counter(reports=1)) for n in range(size)])
        counts.append(len(statements))
    assert counts[0] == counts[1]
