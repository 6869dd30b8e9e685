import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from sqlalchemy import func, insert, select

from shrinkship_bridge.errors import InputError, ShrinkshipError
from shrinkship_registry import tokens
from shrinkship_registry.location import Location
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import postgres, tables
from shrinkship_registry.storage.database import DatabaseFailure, lock_schema
from shrinkship_server.app import create_app
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.processes.admin_token import admin_token, adopt_token
from tests import backends


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    with backends.postgres(tmp_path_factory.mktemp("postgres")) as database:
        yield database


@pytest.fixture
def own(database, tmp_path):
    with closing(Registry.open(Location(tmp_path / "home", database.fresh()))) as registry:
        yield registry


def test_replicas_that_start_together_migrate_once(database, tmp_path):
    # Each says when its imports are done, and waits, so that all of them meet an empty database.
    code = (
        "import sys, psycopg; from shrinkship_registry.registry import Location, Registry; "
        "print(flush=True); print(Registry.open(Location('.', input())).app_key)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": tmp_path}
    url, replicas = database.fresh(), [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(3)]
    for replica in replicas:
        replica.stdout.readline()
    with ThreadPoolExecutor(3) as pool:
        keys = set(pool.map(lambda replica: replica.communicate(url)[0], replicas))
    assert ([replica.returncode for replica in replicas], len(keys)) == ([0, 0, 0], 1)


def test_a_database_that_crashed_fails_and_then_recovers_with_its_rows(database, own):
    tokens.adopt_admin_token(own, "t" * 30)
    database.stop(crash=True)
    try:
        with pytest.raises(DatabaseFailure) as failure:
            tokens.read_tokens(own)
    finally:
        database.start()
    assert database.password not in "".join(traceback.format_exception(failure.value))
    assert tokens.holder_of(own, "t" * 30).name == "admin"
    database.restart()
    assert tokens.holder_of(own, "t" * 30).name == "admin"


@pytest.mark.parametrize(
    ("password", "query", "cause"),
    [("hunter2", "", "authentication failed"), ("hunter2%zz", "", "%25"), ("hunter2", "?colour=red", "parameter")],
)
def test_a_database_that_cannot_be_opened_says_why_without_the_password(database, tmp_path, password, query, cause):
    location = Location(tmp_path, database.url("postgres").replace(database.password, password) + query)
    with pytest.raises(ShrinkshipError, match=cause) as failure:
        Registry.open(location)
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))


def test_text_sorts_and_sums_come_back_as_in_sqlite(own):
    table, tiers = tables.evidence, ["B", "_", "a", "a-z", "ab"]
    with own.database.begin() as connection:
        rows = [{"model": "m", "release": 1, "tier": tier, "measure": "n", "total": 2**60 + 1} for tier in tiers]
        connection.execute(insert(table), rows)
        assert list(connection.scalars(select(table.c.tier).order_by(table.c.tier))) == sorted(tiers)
        total = connection.scalar(select(func.sum(table.c.total)))
    assert (type(total), total) == (int, 5 * (2**60 + 1))


@pytest.mark.parametrize("values", [{"model": "a\0b"}, {"number": 2**31}])
def test_a_value_that_the_database_cannot_hold_is_bad_input_and_no_outage(own, values):
    with pytest.raises(InputError, match="cannot hold"), own.database.connect() as connection:
        connection.execute(select(tables.releases).filter_by(**values))


def test_a_held_lock_ends_in_an_error_and_the_url_can_set_the_wait(database, own):
    with own.database.connect() as connection:
        assert connection.exec_driver_sql("SHOW lock_timeout").scalar() == "10s"
    hasty = Location(own.location.home, own.location.database + "?options=-c%20lock_timeout%3D500")
    with closing(Registry.open(hasty)) as other, own.database.begin() as connection:
        connection.exec_driver_sql("LOCK TABLE tokens")
        with pytest.raises(DatabaseFailure, match="lock timeout"):
            tokens.read_tokens(other)


@pytest.fixture
def hasty(own, monkeypatch):
    monkeypatch.setattr(postgres, "SILENCE_S", 1.0)
    url = own.location.database + "?options=-c%20statement_timeout%3D1000"
    with closing(Registry.open(Location(own.location.home, url))) as registry:
        yield registry


def test_a_worker_stays_ready_and_leaves_a_frozen_database_without_waiting_for_it_to_thaw(database, hasty):
    catalogue = Catalogue(hasty)
    http, before = create_app(hasty, catalogue).test_client(), catalogue.current()
    with hasty.database.connect() as connection:
        frozen = psutil.Process(connection.scalar(select(func.pg_backend_pid())))
    postmaster = psutil.Process(database.process.pid)
    with ThreadPoolExecutor(1) as pool:
        try:
            frozen.suspend()
            postmaster.suspend()
            reading = pool.submit(catalogue.read)
            assert http.get("/ready").status_code == 200
            assert isinstance(reading.exception(60), DatabaseFailure)
            assert (http.get("/ready").status_code, catalogue.current()) == (200, before)
            postmaster.resume()  # as after a failover: new connections work, and the old one never answers
            assert catalogue.fresh() is not before
        finally:
            postmaster.resume()
            frozen.resume()


def test_a_migration_may_be_silent_for_longer_than_any_request(hasty):
    with hasty.database.begin() as connection:
        lock_schema(connection)
        assert connection.exec_driver_sql("SELECT 1 FROM pg_sleep(2.5)").scalar() == 1


def test_a_replica_with_an_empty_home_leaves_the_admin_token_alone(own, tmp_path):
    adopt_token(own)
    with closing(Registry.open(Location(tmp_path / "other", own.location.database))) as other:
        adopt_token(other)
    assert tokens.holder_of(own, admin_token(own.location.home)).name == "admin"
    assert not (tmp_path / "other").exists()
