from collections import Counter
from datetime import timedelta

import pytest

from shrinkship_registry.field import sums
from shrinkship_registry.field.cells import Cell, Tally, bucket_measure, histogram_of
from tests.families import make_family


@pytest.fixture(autouse=True)
def _published(publish, tmp_path):
    publish(make_family(tmp_path))


def add_trial(registry, chip, bucket):
    cell = Cell(sums.today() - timedelta(1), "m", "trial", 1, "small", "entry", chip)
    sums.add_tallies(registry, [Tally(cell, Counter({"reports": 1, bucket_measure(bucket): 1}), 10)])


def timings(registry, chip):
    return histogram_of(sums.class_trials(registry, "m", 1)[chip, 10]["small"]).sum()


def test_selection_sees_a_classs_timings_five_at_a_time(registry):
    add_trial(registry, "bystander", 80)
    for count in range(1, 26):
        add_trial(registry, "common", 80 + count % 7)
        assert timings(registry, "common") == count // 5 * 5
    assert timings(registry, "bystander") == 0


def test_rare_chips_make_up_a_batch_together(registry):
    for number in range(10):
        add_trial(registry, f"rare{number}", 80)
    sums.close_days(registry, sums.today())
    assert timings(registry, "other") == 10
    add_trial(registry, "late", 99)
    sums.close_days(registry, sums.today() + timedelta(1))
    assert timings(registry, "other") == 10
