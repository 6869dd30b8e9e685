import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from shrinkship_registry.errors import BusyError
from shrinkship_registry.field import sums
from shrinkship_registry.field.cells import Cell, Tally
from shrinkship_registry.registry import Registry
from shrinkship_server.devices import commits
from shrinkship_server.devices.commits import GroupCommit
from tests.servers import location_of


def test_exactly_the_acknowledged_requests_are_written_and_each_once():
    groups, written = [], Counter()

    def write(numbers):
        groups.append(len(numbers))
        threading.Event().wait(0.002)
        if len(groups) % 3 == 0:
            raise OSError
        written.update(numbers)

    commit = GroupCommit(write)
    with ThreadPoolExecutor(32) as pool:
        requests = [pool.submit(commit.add, [n]) for n in range(600)]
    assert written == Counter(n for n, each in enumerate(requests) if not each.exception())
    assert {type(each.exception()) for each in requests} == {type(None), OSError, BusyError}
    assert sum(groups) == 600 > len(groups)


def test_a_request_behind_a_write_that_hangs_is_refused_and_never_written(monkeypatch):
    monkeypatch.setattr(commits, "WAIT_S", 0.05)
    written, hanging, back = [], threading.Event(), threading.Event()

    def write(names):
        hanging.set()
        back.wait()
        written.extend(names)

    commit = GroupCommit(write)
    with ThreadPoolExecutor() as pool:
        pool.submit(commit.add, ["first"])
        hanging.wait()
        refused = pool.submit(commit.add, ["refused"]).exception()
        back.set()
    commit.add(["later"])
    assert (type(refused), written) == (BusyError, ["first", "later"])


@pytest.mark.parametrize(
    ("cause", "failures", "attempts", "stored"),
    [
        (psycopg.errors.DeadlockDetected, 2, 3, 1),
        (psycopg.errors.DeadlockDetected, 9, sums.ATTEMPTS, 0),
        (psycopg.OperationalError, 1, 1, 0),  # a lost connection
    ],
)
def test_only_what_surely_rolled_back_is_tried_again(tmp_path, cause, failures, attempts, stored):
    registry, tried = Registry.open(location_of(tmp_path)), []

    @event.listens_for(registry.database, "after_cursor_execute")
    def fail(connection, cursor, statement, *rest):
        if statement.startswith("INSERT INTO class_changes"):
            tried.append(statement)
            if len(tried) <= failures:
                raise OperationalError(statement, None, cause())

    tally = Tally(Cell(sums.today(), "m", "trial", 1, "small", "entry", "chip"), Counter(reports=1), 10)
    with ThreadPoolExecutor() as pool:
        error = pool.submit(sums.add_tallies, registry, [tally]).exception()
    found = sums.class_trials(registry, "m", 1)["chip", 10]["small"]["reports"]
    registry.close()
    assert (len(tried), found, error is None) == (attempts, stored, bool(stored))
