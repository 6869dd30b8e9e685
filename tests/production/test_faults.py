"""Two replicas on PostgreSQL and S3, with devices checking in and reporting, while something breaks."""

import os
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest

from shrinkship_bridge.protocol.basics import File
from shrinkship_registry.errors import ServerError
from shrinkship_registry.location import Location
from shrinkship_registry.storage.bucket import PART_BYTES
from shrinkship_server.catalogue import REFRESH_S
from tests.backup.registries import run
from tests.families import make_family
from tests.production.traffic import Traffic, replicas, wait_for
from tests.servers import BACKENDS


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with replicas(tmp_path_factory.mktemp("replicas"), 2) as pair:
        yield pair


@pytest.fixture
def traffic(pair, tmp_path):
    """Release 1 of a new model is live. Whatever the test does, `Traffic.check_recovery` must hold at its end."""
    for replica in pair:
        replica.start()
    traffic = Traffic(pair, f"model-{secrets.token_hex(4)}", tmp_path)
    traffic.ship(pair[0], 1)
    with traffic.flowing():
        yield traffic


@contextmanager
def locked(replica, table):
    """Stop writers at a table. The result counts those that wait there."""
    with psycopg.connect(replica.location.database) as connection:
        connection.execute(f"LOCK TABLE {table} IN EXCLUSIVE MODE")
        waiting = "SELECT count(*) FROM pg_locks WHERE relation = %s::regclass AND NOT granted"
        yield lambda: connection.execute(waiting, [table]).fetchone()[0]


def test_a_replica_is_killed_while_it_writes_a_report(pair, traffic):
    traffic.ship(pair[0], 2)
    with locked(pair[0], "open_sums") as waiting:
        wait_for(lambda: waiting() >= 2, "a report on each replica to reach the database")
        pair[0].kill()
    wait_for(lambda: traffic.count(pair[0], "report", None), "a report to go unanswered")
    traffic.carry_on(pair[1])
    traffic.ship(pair[1], 3)
    pair[0].start()
    traffic.check_recovery()
    assert traffic.statuses(pair[1]) == {("check-in", 200), ("report", 204)}


def test_postgresql_crashes_and_comes_back(pair, traffic):
    database, _ = BACKENDS
    traffic.ship(pair[1], 2)
    traffic.carry_on(*pair)
    database.stop(crash=True)
    try:
        wait_for(lambda: all(traffic.count(each, "report", 503) for each in pair), "reports to be refused")
        with pytest.raises(ServerError, match="storage failed"):
            traffic.ship(pair[0], 3)
        time.sleep(REFRESH_S + 1)  # so that each replica has tried to read the rollouts again
        traffic.carry_on(*pair, kinds=["check-in"])
    finally:
        database.start()
    assert "automatic recovery" in database.log.read_text()
    traffic.carry_on(*pair)
    assert traffic.ship(pair[0], 3) == 3
    traffic.check_recovery()
    for replica in pair:
        # The crash may have cut a commit short.
        assert traffic.statuses(replica) - {("report", 500)} == {("check-in", 200), ("report", 204), ("report", 503)}


def test_s3_is_stopped(pair, traffic):
    _, store = BACKENDS
    store.stop()
    try:
        with pytest.raises(ServerError, match="S3 failed"):
            traffic.ship(pair[0], 2)
        traffic.carry_on(*pair)
    finally:
        store.start()
    assert traffic.ship(pair[0], 2) == 2
    traffic.check_recovery()
    for replica in pair:
        assert traffic.statuses(replica) == {("check-in", 200), ("report", 204)}


def test_a_publish_is_killed_with_its_release_row_written(pair, traffic):
    with ThreadPoolExecutor() as pool, locked(pair[0], "audit") as waiting:  # a publish writes to it last
        publish = pool.submit(traffic.ship, pair[0], 2)
        wait_for(waiting, "the publish to reach its last statement")
        traffic.carry_on(pair[1])
        pair[0].kill()
        with pytest.raises(ServerError, match="cannot reach"):
            publish.result()
    assert [each.number for each in pair[1].client.releases(traffic.model)] == [1]
    assert traffic.ship(pair[1], 3) == 2
    pair[0].start()
    traffic.check_recovery()


def test_a_publish_is_killed_between_the_parts_of_an_upload(pair, traffic, tmp_path):
    (tmp_path / "teacher").write_bytes(data := os.urandom(2 * PART_BYTES + 1))
    file, victim = File.of_bytes(data), pair[0]
    head = f"PUT /v1/admin/blobs/{file.sha256} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {file.size}\r\n"
    with victim.registry() as registry, socket.create_connection(("127.0.0.1", victim.port), 60) as connection:
        blobs = registry.private

        def parts():
            uploads = blobs.client.list_multipart_uploads(Bucket=blobs.bucket, Prefix=blobs.prefix).get("Uploads", ())
            listed = (
                blobs.client.list_parts(Bucket=blobs.bucket, Key=u["Key"], UploadId=u["UploadId"]) for u in uploads
            )
            return [part for each in listed for part in each.get("Parts", ())]

        connection.sendall(f"{head}Authorization: Bearer {victim.token}\r\n\r\n".encode() + data[: PART_BYTES + 2**20])
        wait_for(parts, "the first part to reach S3")
        victim.kill()
        assert blobs.size(file.sha256) is None
        pair[1].client._server.upload(file, tmp_path / "teacher")
        assert blobs.intact(file)
    victim.start()
    traffic.check_recovery()


@pytest.mark.parametrize("versions", [(2, 3), (2, 2)], ids=["two_families", "one_family"])
def test_two_publishes_at_once(pair, traffic, versions, tmp_path):
    families = [make_family(tmp_path / str(index), version) for index, version in enumerate(versions)]
    with ThreadPoolExecutor() as pool:
        with locked(pair[0], "teachers") as waiting:  # a publish writes to it first
            publishes = [pool.submit(traffic.publish, *each) for each in zip(pair, families, strict=True)]
            wait_for(lambda: waiting() == 2, "both to have signed release 2")
        assert sorted(each.result() for each in publishes) == list(versions)
    traffic.roll_out(pair[0], max(versions))
    traffic.check_recovery()


def test_a_backup_under_load_has_all_that_was_acknowledged_before_it(pair, traffic, tmp_path):
    before, copy = set(traffic.acknowledged), Location(tmp_path / "copy")
    run(pair[0].location, "backup", tmp_path / "backup", "--open-day")
    traffic.check_recovery()
    run(copy, "restore", tmp_path / "backup")
    run(copy, "verify")
    assert before <= traffic.counted(copy).keys() < traffic.sent
    for replica in pair:
        assert traffic.statuses(replica) == {("check-in", 200), ("report", 204)}
