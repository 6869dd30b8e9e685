import json
import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

from shrinkship.cli import main


@pytest.fixture
def env(server):
    return {"SHRINKSHIP_URL": server.url, "SHRINKSHIP_TOKEN": server.token}


@pytest.fixture
def run(app, env):
    return lambda line: CliRunner(env=env).invoke(main, line.replace("MODEL", app.name), catch_exceptions=False)


def test_a_day_of_staging_a_release(app, client, run):
    app.publish(percent=0)
    for line, shown in {
        "rollout MODEL 2 --tier entry --percent 0.001": "entry: stable 1, candidate 2 at 0.001%",
        "raise MODEL 2.5%": "candidate 2 at 2.5%",
        "pause MODEL --reason alarm": "candidate 2 paused at 2.5%",
        "resume MODEL": "candidate 2 at 2.5%",
        "complete MODEL": "entry: stable 2\nflagship: stable 1\n",
        "set-guard MODEL off --tier entry -y": "entry: stable 2, guard off",
        "deny MODEL small --os 'Android 14' -y": "denied: small of every release on OS android-14",
        "rollback MODEL -y": "entry: stable 1, withdrawn 2",
        "withdraw MODEL 1 --tier flagship -y": "flagship: stable none",
        "status MODEL": "revision 10",
    }.items():
        assert shown in run(line).stdout
    assert json.loads(run("allow MODEL small --os android14 --json").stdout)["denials"] == []
    assert json.loads(run("status MODEL --json").stdout)[0]["revision"] == 11
    assert [each.reason for each in client.audit(app.name) if each.action == "pause"] == ["alarm"]


def test_a_script_must_say_yes_to_what_takes_something_away(app, client, run):
    app.publish()
    before = client.rollouts(app.name)
    for line in ("rollback MODEL", "withdraw MODEL 1", "rollout MODEL 1", "tiers remove MODEL entry"):
        result = run(line)
        assert (result.exit_code, "--yes" in result.stderr) == (2, True)
    assert "withdrawn 2" in json.loads(run("rollback MODEL --dry-run --json").stdout)["detail"]
    assert run("rollback MODEL -y --revision 1").exit_code == 5
    assert run("rollout MODEL 2 --percent nan").exit_code == 2
    assert client.rollouts(app.name) == before


def test_an_edit_shows_who_moves_before_it_is_saved(app, client, run):
    shown = run("tiers edit MODEL flagship --min-ram-mb 3000 --dry-run").stdout
    assert "3072-4096  0-31   entry: small of release 1  flagship: large of release 1" in shown
    assert not client.rollouts(app.name)[0].edited
    assert "floor is signed" in run("tiers edit MODEL entry --max-drop 0.1 -y").stderr
    run("tiers edit MODEL entry --max-memory-mb 64 --max-p95-ms 20 --no-fallback -y")
    run("tiers edit MODEL entry --max-p95-ms none -y")
    assert "entry 0 0 - 64.0 - - smallest False" in " ".join(run("tiers list MODEL").stdout.split())
    run("tiers reset MODEL -y")
    assert "as published" in run("tiers list MODEL").stdout


def test_a_yes_at_the_terminal_is_for_the_state_that_was_shown(app, client, env):
    app.publish()
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-c", "from shrinkship.cli import main; main()", "rollback", app.name]
    with subprocess.Popen(command, stdin=terminal, stderr=subprocess.PIPE, env=os.environ | env, text=True) as process:
        try:
            assert "withdrawn 2" in process.stderr.readline()
            app.publish()
        finally:
            os.write(keyboard, b"y\n")
        assert "someone else has just changed" in process.stderr.read()
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 5
    assert client.rollouts(app.name)[0].tiers[0].summary == "stable 3"


def test_a_warning_is_printed_and_a_script_must_say_yes_to_a_harm(app, client, run):
    app.publish(percent=20)
    lowered = run("rollout MODEL 2 --tier entry --percent 5")
    assert (lowered.exit_code, "Warning: This lowers the share of release 2 in entry" in lowered.stderr) == (0, True)
    for variant in ("small", "large"):
        client.deny(app.name, variant, chip="a1", release=2)
    stranding = run("complete MODEL")
    assert (stranding.exit_code, "Warning: New devices with chip a1 will" in stranding.stderr) == (2, True)
    run("complete MODEL --tier flagship -y")
    assert "entry: stable 1, withdrawn 2\nflagship: stable 2\n" in run("rollback MODEL --candidates -y").stdout
