import threading
import time

import msgspec
import pytest
import urllib3
from click.testing import CliRunner

from shrinkship.cli import main
from shrinkship.client import Client
from shrinkship_bridge.protocol.report import Reports, TrialReport
from shrinkship_registry.errors import NotFoundError, RoleError
from shrinkship_registry.registry import Registry
from shrinkship_registry.rollouts import read_rollouts
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.guard import run_guard
from shrinkship_server.processes import background
from tests.families import CONTRACT
from tests.servers import phone


@pytest.fixture
def registry(server):
    registry = Registry.open(server.location)
    yield registry
    registry.close()


@pytest.fixture
def send(server, registry, model):
    def send(release, count, verdict="passed", p95=80):
        about = {"model": model, "contract": CONTRACT.hash, "variant": "small", "profile": phone().to_segment()}
        reports = [TrialReport(**about, release=release, verdict=verdict, p95=p95)] * count
        for start in range(0, count, 16):
            body = msgspec.json.encode(Reports(registry.app_key, tuple(reports[start : start + 16])))
            headers = {"Content-Type": "application/json"}
            assert urllib3.request("POST", f"{server.url}/v1/reports", body=body, headers=headers).status < 300

    send(1, 320)
    return send


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def entry(server, model):
    return server.client.guard(model)[0]


def test_a_crashing_candidate_is_withdrawn_in_its_tier_only(server, model, send):
    server.client.rollout(model, 2, percent=10)
    assert entry(server, model).status == "waiting"
    send(2, 32, "crashed", None)
    eventually(lambda: server.offer(model).withdrawn == (2,))
    assert [each.status for each in server.client.guard(model)] == ["withdrawn", "waiting"]
    assert server.offer(model, phone(ram_mb=8192)).candidate.release == 2
    [stop] = server.client.audit(model, actor="guard")
    assert "release 2 crashed in about 100% of its trials" in stop.reason
    shown = CliRunner().invoke(main, ["guard", model, "--check", "--url", server.url, "--token", server.token])
    assert shown.exit_code == 7
    assert stop.reason in shown.stdout


def test_a_pause_can_be_overruled_and_can_become_a_withdrawal(server, model, send):
    server.client.rollout(model, 2, percent=10)
    send(2, 32, p95=88)
    eventually(lambda: entry(server, model).status == "paused")
    server.client.resume(model, tier="entry", force=True)
    assert (entry(server, model).status, entry(server, model).watched.trials) == ("waiting", 0)
    send(2, 32, p95=88)
    eventually(lambda: entry(server, model).status == "paused")
    send(2, 16, "wrong_output")
    eventually(lambda: entry(server, model).status == "withdrawn")


def test_good_reports_never_advance_a_rollout(server, registry, model, send):
    rollout = server.client.rollout(model, 2, percent=10)
    send(2, 320, p95=60)
    assert not run_guard(registry, rollout)
    assert server.client.rollouts(model) == [rollout]
    assert entry(server, model).status == "clear"


def test_with_the_guard_off_two_readings_show_no_timing(server, registry, model, send):
    server.client.rollout(model, 2, percent=10)
    rollout = server.client.set_guard(model, False)
    send(2, 32, p95=88)
    first = entry(server, model)
    send(2, 32, p95=200)
    assert not run_guard(registry, rollout)
    assert (first.status, first.summary) == ("worse", "Release 2 is slower. The guard is off.")
    assert msgspec.structs.replace(entry(server, model), watched=first.watched) == first


def test_a_release_sent_straight_to_everyone_is_flagged_and_left(server, registry, model, send):
    rollout = server.client.rollout(model, 2)
    send(2, 32, "crashed", None)
    assert not run_guard(registry, rollout)
    assert (entry(server, model).status, entry(server, model).baseline.release) == ("worse", 1)


def test_several_workers_stop_a_candidate_once(server, registry, model, send):
    send(2, 32, "crashed", None)
    rollout = server.client.rollout(model, 2, percent=10)
    workers = [threading.Thread(target=run_guard, args=(registry, rollout)) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(server.client.audit(model, actor="guard")) == 1


def test_only_operators_see_the_open_day(server, registry, model, send):
    send(2, 37, "crashed", None)
    run_guard(registry, server.client.rollout(model, 2, percent=10))
    reader = Client(server.url, server.client.create_token("reader", "analyst"))
    for text in (reader.rollouts(model)[0].tiers[0].stopped, reader.audit(model, actor="guard")[0].reason):
        assert text == "release 2 crashed in about 100% of its trials, against under 1% for release 1"
    with pytest.raises(RoleError):
        reader.guard(model)
    with pytest.raises(NotFoundError):
        server.client.guard("unknown")


def test_background_tasks_outlive_a_database_failure_and_can_be_stopped(tmp_path, monkeypatch):
    registry, rounds, before = Registry.open(tmp_path), [], set(threading.enumerate())

    def watched(registry):
        rounds.append("began")
        found = read_rollouts(registry)
        rounds.append("worked")
        return found

    def rename(old, new):
        with registry.database.begin() as connection:
            connection.exec_driver_sql(f"ALTER TABLE {old} RENAME TO {new}")

    monkeypatch.setattr(background, "read_rollouts", watched)
    monkeypatch.setattr(background, "ROUND_S", 0.01)
    catalogue = Catalogue(registry)
    rename("rollouts", "missing")
    stop = background.start_background_tasks(registry, catalogue)
    eventually(lambda: len(rounds) >= 2)
    assert "worked" not in rounds
    rename("missing", "rollouts")
    eventually(lambda: "worked" in rounds)
    stop()
    registry.close()
    assert set(threading.enumerate()) <= before
