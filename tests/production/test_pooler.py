"""Behind PgBouncer in transaction mode, where each transaction may get another session."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

from shrinkship_bridge import Bridge
from shrinkship_registry import tokens
from shrinkship_registry.location import Location
from shrinkship_registry.registry import Registry
from tests import backends, servers
from tests.backup.registries import assert_copied, fill, opened, run
from tests.families import make_family

SESSIONS = 2
TIMEOUTS = "SELECT current_setting('lock_timeout'), current_setting('statement_timeout')"
LEFT_BEHIND = """
    SELECT name FROM pg_prepared_statements
    UNION ALL SELECT name FROM pg_cursors
    UNION ALL SELECT name FROM pg_settings
        WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')
    UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
    UNION ALL SELECT pg_listening_channels()
"""


@pytest.fixture(scope="module")
def pooler(tmp_path_factory):
    with backends.pgbouncer(tmp_path_factory.mktemp("pgbouncer"), servers.BACKENDS[0], SESSIONS) as pooler:
        yield pooler


@pytest.fixture
def pooled(pooler, tmp_path):
    return Location(tmp_path / "home", pooler.fresh())


def left_in_the_sessions(location):
    """An open transaction keeps its session, so this visits each one."""
    with ExitStack() as stack:
        others = [stack.enter_context(psycopg.connect(location.database)) for _ in range(SESSIONS)]
        return [row for each in others for row in each.execute(LEFT_BEHIND)]


def test_replicas_migrate_once_and_repeat_a_query_in_shared_sessions(pooled):
    with ThreadPoolExecutor(4) as pool:
        replicas = list(pool.map(Registry.open, [pooled] * 4))
        for _ in range(10):  # psycopg would prepare a statement at its sixth use with no rollback between
            list(pool.map(lambda replica: tokens.log_out(replica, "unknown"), replicas))
    assert len({each.app_key for each in replicas}) == 1
    assert left_in_the_sessions(pooled) == []
    for each in replicas:
        each.close()


def test_every_transaction_has_the_timeouts_unless_the_database_sets_its_own(pooled):
    database = pooled.database.rpartition("/")[2]
    with psycopg.connect(servers.BACKENDS[0].url("postgres"), autocommit=True) as direct:
        direct.execute(f"ALTER DATABASE {database} SET statement_timeout = '7s'")
    with opened(pooled) as registry:
        for _ in range(3):
            with ExitStack() as stack:
                connections = [stack.enter_context(registry.database.connect()) for _ in range(SESSIONS)]
                assert [each.exec_driver_sql(TIMEOUTS).one() for each in connections] == [("10s", "7s")] * SESSIONS


def test_a_registry_is_backed_up_and_restored_through_it(pooled, pooler, tmp_path):
    target = Location(tmp_path / "target", pooler.fresh())
    run(fill(pooled, tmp_path / "families"), "backup", tmp_path / "backup", "--open-day")
    run(target, "restore", tmp_path / "backup", "--move")
    assert_copied(pooled, target)
    assert left_in_the_sessions(pooled) == left_in_the_sessions(target) == []


def test_a_server_takes_releases_to_a_device_through_it(pooled, tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "location_of", lambda _: pooled)
    with servers.serving(tmp_path) as server:
        for version in range(1, 8):
            server.ship("m", make_family(tmp_path / "families", version))
        model = Bridge.from_config(server.device_json(tmp_path / "device.json", "m"), tmp_path / "device").model("m")
        model.update()
        assert model.release == 7
    assert left_in_the_sessions(pooled) == []
