import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import psycopg
import pytest
import urllib3
from sqlalchemy import event, select
from sqlalchemy.exc import OperationalError

from shrinkship_bridge.protocol.report import Reports, UsageReport
from shrinkship_registry.field import sums
from shrinkship_registry.field.cells import Cell, Tally
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables
from shrinkship_server.app import create_app
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.devices import commits
from shrinkship_server.devices.commits import GroupCommit, Outcome
from shrinkship_server.processes.worker import fast_paths_of
from tests.families import CONTRACT, make_family
from tests.servers import location_of, phone
from tests.stalls import serving_app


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
        outcomes = list(pool.map(lambda n: commit.add([n]).wait(), range(600)))
    assert written == Counter(n for n, each in enumerate(outcomes) if each is Outcome.STORED)
    assert set(outcomes) == {Outcome.STORED, Outcome.NOT_STORED}
    assert sum(groups) == 600 > len(groups)


def test_a_write_that_hangs_has_no_known_outcome_and_the_request_behind_it_is_never_written(monkeypatch):
    written, hanging, back = [], threading.Event(), threading.Event()

    def write(names):
        hanging.set()
        back.wait()
        written.extend(names)

    commit = GroupCommit(write)
    with monkeypatch.context() as short:
        short.setattr(commits, "WAIT_S", 0.05)
        first = commit.add(["first"])
        hanging.wait()
        behind = commit.add(["refused"])
        behind.ended.wait()
        assert (first.wait(), behind.wait()) == (Outcome.UNKNOWN, Outcome.NOT_STORED)
    back.set()
    assert (commit.add(["later"]).wait(), written) == (Outcome.STORED, ["first", "later"])


@pytest.mark.parametrize(
    ("moment", "status", "stored"),
    [("in a statement", 503, 0), ("before commit", 500, 0), ("after commit", 500, 1)],
)
def test_a_lost_connection_gets_503_only_before_the_commit(server, tmp_path, monkeypatch, moment, status, stored):
    model = moment.replace(" ", "-")
    server.ship(model, make_family(tmp_path))
    about = {"model": model, "contract": CONTRACT.hash, "release": 1, "variant": "small"}
    with closing(Registry.open(server.location)) as registry:
        usage = UsageReport(**about, profile=phone().to_segment(), samples=(90,) * 16)
        app, body = create_app(registry, Catalogue(registry)), msgspec.json.encode(Reports(registry.app_key, (usage,)))
        with serving_app(app, fast_paths_of(app)) as url:
            assert urllib3.request("POST", f"{url}/v1/reports", body=body).status == 204
            dialect = registry.database.dialect

            def lose(connection, *rest):
                if moment == "after commit":
                    connection.commit()
                raise dialect.loaded_dbapi.OperationalError("the connection was lost")

            with monkeypatch.context() as broken:
                broken.setattr(dialect, "do_execute" if moment == "in a statement" else "do_commit", lose)
                by_loop = urllib3.request("POST", f"{url}/v1/reports", body=body, retries=False)
                by_flask = app.test_client().post("/v1/reports", data=body)
        with registry.database.connect() as connection:
            totals = connection.scalar(select(tables.open_sums.c.totals).filter_by(model=model))
    assert (by_loop.status, by_loop.json()) == (by_flask.status_code, by_flask.json)
    assert (by_loop.status, "Retry-After" in by_loop.headers) == (status, status == 503)
    assert msgspec.json.decode(totals)["reports"] == 1 + 2 * stored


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
