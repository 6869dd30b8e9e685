"""A search counts work, so that it can be repeated."""

import io
import os
import re
import subprocess
import sys
import time

import pytest

import shrinkship as ss
from shrinkship.compression.graph.work import count_work, counted_on, estimated
from shrinkship.compression.search import budget as budget_module
from shrinkship.compression.search.budget import Budget
from shrinkship.compression.search.progress_bar import shown_progress
from tests.compression.digits import compress, trained

AGAIN = """
import sys
import shrinkship as ss
from tests.compression.digits import compress, trained
print(compress(trained(), effort=ss.Family.load(sys.argv[1]).effort).record.variants[0].signed.file.sha256)
"""


class Slowed(ss.Classification):
    """As on a busy machine, each batch takes longer than the last."""

    delay = 0.0

    def loss(self, *given):
        Slowed.delay += 1e-5
        time.sleep(Slowed.delay)
        return super().loss(*given)


@pytest.fixture
def wall(monkeypatch):
    """A simulated wall clock: `wall[0]` is the time."""
    now = [100.0]
    monkeypatch.setattr(budget_module, "time", type("Time", (), {"monotonic": lambda: now[0]}))
    return now


def test_a_saved_familys_effort_gives_the_same_file_in_another_process_at_another_speed(tmp_path):
    timed = compress(trained(), task=Slowed(), effort=None, max_minutes=0.15)
    assert "distilled" in timed.variants[0].stages[0].detail
    assert len(timed.effort) > 1
    timed.save(tmp_path)
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    again = subprocess.run([sys.executable, "-c", AGAIN, tmp_path], env=environment, capture_output=True, check=True)
    assert again.stdout.decode().strip() == timed.record.variants[0].signed.file.sha256


@pytest.mark.parametrize("paces", [[1] * 6, [0.3] * 6, [2, 2, 2, 0.5, 0.5, 0.5], [0.4, 0.4, 1.5, 1.5, 1.5, 1.5]])
def test_a_timed_budget_ends_on_time_whatever_the_pace_and_its_effort_repeats_it(wall, paces):
    def stages(budget, paces):
        spent = []
        for pace, share in zip(paces, (0.05, 0.15, 0.2, 0.3, 0.5, 1), strict=True):
            spent.append(share * budget.review())
            for _ in range(50):
                wall[0] += spent[-1] / 50 / pace
                budget.add(spent[-1] / 50)
        return spent

    timed = Budget(wall_seconds=600)
    spent = stages(timed, paces)
    assert timed.wall_elapsed == pytest.approx(600, rel=0.1)
    assert stages(Budget(effort=timed.effort), [0.1] * 6) == spent


def test_work_that_is_only_estimated_is_counted_once_and_does_not_change_the_pace(wall):
    budget = Budget(wall_seconds=100)
    with counted_on(budget), estimated(2):
        count_work(50)
        wall[0] += 40
    assert budget.seconds == 2
    assert budget.review() == pytest.approx(60)


def test_a_slow_start_leaves_a_very_short_search_half_its_time_and_a_long_one_only_seconds(wall):
    short, long = Budget(wall_seconds=6), Budget(wall_seconds=60)
    wall[0] += 70
    for each in (short, long):
        each.end_start_up()
    assert (short.review(), long.review()) == (3, 10)


@pytest.mark.parametrize("terminal", [True, False])
def test_a_terminal_gets_a_bar_and_every_line_has_the_time_left(wall, monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    with shown_progress(Budget(wall_seconds=600), wanted=True) as say:
        wall[0] += 65
        say("[bold]a result")
    assert "[1:05, 8:55 left] [bold]a result" in stream.getvalue()
    assert bool(re.search("Compressing.*8:55 left", stream.getvalue())) is terminal
