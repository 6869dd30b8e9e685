import json

import pytest
from click.testing import CliRunner

from shrinkship.cli import main


@pytest.fixture
def run(server, model, tmp_path):
    config = server.device_json(tmp_path / "device.json", model)
    runner = CliRunner(env={"SHRINKSHIP_URL": server.url, "SHRINKSHIP_TOKEN": server.token})
    return lambda options: runner.invoke(
        main, f"simulate {model} 2 --config {config} {options}", catch_exceptions=False
    )


def test_a_crashing_release_is_withdrawn_and_devices_go_back_with_no_download(run):
    result = json.loads(run("--devices 50 --crash 0.7 --percent 99 --tier entry --hours 300 --yes --json").stdout)
    [tier] = result["tiers"]
    assert (tier["status"], tier["running"]) == ("withdrawn", 0)
    assert "crashed" in tier["summary"]
    assert 20 <= tier["stopped_after_outcomes"] <= tier["outcomes"]
    assert tier["exposed_at_stop"] <= tier["exposed"] <= 50
    assert result["returns"] > 0
    assert (result["return_bytes"], result["failed_check_ins"]) == (0, 0)


def test_a_slow_release_is_paused(run):
    shown = run("--devices 60 --slowdown 50 --percent 99 --tier entry --hours 24 --yes").stdout
    assert "Paused by the guard: release 2 is slower than release 1" in shown


def test_new_devices_crash_on_a_rollout_that_is_under_way(server, model, run):
    server.client.rollout(model, 2, percent=99.999)
    result = json.loads(run("--devices 4 --crash 1 --hours 0 --yes --json").stdout)
    assert [(each["tier"], each["exposed"], each["running"]) for each in result["tiers"]] == [
        ("entry", 2, 0),
        ("flagship", 2, 0),
    ]
    assert all(each.watched.crashed == each.watched.trials > 0 for each in server.client.guard(model))


def test_nothing_is_sent_without_a_yes_or_with_bad_options(server, model, run, tmp_path):
    other = tmp_path / "other.json"
    other.write_text(json.dumps(json.loads((tmp_path / "device.json").read_text()) | {"app_key": "another-server"}))
    for options, message in {
        "--percent 10": "pass --yes",
        "--yes": "not on offer",
        "--yes --percent 100": "under 100",
        "--yes --percent 10 --crash 5": "crash must be from 0 to 1",
        "--yes --percent 10 --hours nan": "hours must be",
        "--yes --percent 10 --tier mid": "no tier 'mid'",
        "--yes --percent 10.0001": "steps of 0.001%",
        f"--yes --percent 10 --config {other}": "not that of the server",
    }.items():
        refused = run(options)
        assert refused.exit_code
        assert message in refused.stderr
    assert [each.watched.trials for each in server.client.guard(model)] == [0, 0]
    assert not any(each.candidate for each in server.client.rollouts(model)[0].tiers)


def test_a_device_that_crashes_on_every_variant_for_days_counts_once(run):
    result = json.loads(run("--devices 3 --crash 1 --percent 99.999 --tier entry --hours 200 --yes --json").stdout)
    assert result["tiers"][0]["outcomes"] == 3
