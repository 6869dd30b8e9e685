import subprocess
import sys

import msgspec
import pytest
from click.testing import CliRunner

from shrinkship.cli import main
from shrinkship_bridge.config import DeviceConfig
from tests.families import CONTRACT, make_family


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = CliRunner(env={"SHRINKSHIP_URL": server.url, "SHRINKSHIP_TOKEN": server.token})
    return lambda line: runner.invoke(main, line, catch_exceptions=False)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_from_a_new_key_to_a_rollback(run, server, tmp_path):
    make_family(tmp_path / "files").save("v1")
    public_key = run("keygen").stdout
    (tmp_path / "token").write_text(f"{server.token}\n", "utf-8-sig", newline="\r\n")
    assert "Release 1 of cli" in run("publish cli v1 --signing-key signing.pem --token-file token").stdout
    assert "entry: stable none, candidate 1 at 2.5%" in run("rollout cli 1 --tier entry --percent 2.5").stdout
    assert "withdrawn 1" in run("rollback cli").stdout
    run("device-config cli --trusted-key signing.pem -o device.json")
    config = msgspec.json.decode((tmp_path / "device.json").read_bytes(), type=DeviceConfig)
    assert (config.server, config.trusted_keys, config.contracts) == (server.url, (public_key,), {"cli": CONTRACT.hash})


def test_a_mistake_is_one_line_and_a_failure(run, server):
    mistakes = {
        "rollback cli --token guess": "token is wrong",
        "serve --host a..b": "no host name",
        f"serve --port {server.url.rpartition(':')[2]}": "already in use",
        f"publish cli nowhere --signing-key {server.signing_key}": "no saved family",
    }
    for line, cause in mistakes.items():
        result = run(line)
        [message] = result.stderr.splitlines()
        assert result.exit_code == 1
        assert cause in message


def test_a_missing_extra_prints_the_install_line():
    result = python("import sys; sys.modules['flask'] = None; from shrinkship.cli import main; main(['serve'])")
    assert result.returncode == 1
    assert result.stderr == "Error: flask is not installed; run: pip install 'shrinkship[server]'\n"


def test_the_command_line_and_the_client_load_nothing_heavy():
    heavy = "print(sorted({'torch', 'pandas', 'flask', 'sqlalchemy'} & sys.modules.keys()))"
    result = python(f"import sys, shrinkship.cli; {heavy}; shrinkship.Client; {heavy}")
    assert result.stdout.splitlines() == ["[]", "[]"]
