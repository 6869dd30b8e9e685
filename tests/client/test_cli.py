import json
import re
import shlex
import subprocess
import sys

import msgspec
import pytest
from click.testing import CliRunner
from rich.console import Console

from shrinkship.cli import main
from shrinkship.client.transport import clean_url
from shrinkship.family import Family
from shrinkship_bridge.bridge import read_config
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.config import DeviceConfig
from tests.families import CONTRACT, make_family


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = CliRunner(env={"SHRINKSHIP_URL": server.url, "SHRINKSHIP_TOKEN": server.token})
    return lambda line: runner.invoke(main, line, catch_exceptions=False)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_from_a_new_key_to_a_device_config(run, server, tmp_path):
    make_family(tmp_path / "files").save("v1")
    public_key = run("keygen").stdout
    (tmp_path / "token").write_text(f"{server.token}\n", "utf-8-sig", newline="\r\n")
    assert "Release 1 of cli" in run("publish cli v1 --signing-key signing.pem --token-file token").stdout
    assert "cli" in json.loads(run("models --json").stdout)
    assert [each["number"] for each in json.loads(run("releases cli --json").stdout)] == [1]
    assert "patch" in run("releases cli").stdout
    run("download cli 1 -o again")
    assert Family.load("again").record == Family.load("v1").record
    run("device-config cli --trusted-key signing.pem -o device.json")
    config = msgspec.json.decode((tmp_path / "device.json").read_bytes(), type=DeviceConfig)
    assert (config.server, config.trusted_keys, config.contracts) == (server.url, (public_key,), {"cli": CONTRACT.hash})


def test_a_device_config_that_was_redirected_in_powershell_or_edited_by_hand(tmp_path):
    config, path = DeviceConfig("https://localhost", "key", (), {"cli": CONTRACT.hash}), tmp_path / "mon appareil.json"
    text = msgspec.json.encode(config).decode()
    path.write_text(text.replace('localhost"', 'localhost "').replace('"key"', '" key"'), "utf-16")
    assert read_config(path) == config
    path.write_text(text.replace("https://", ""))
    with pytest.raises(InputError, match="must start with https://"):
        read_config(path)


def test_the_dashboards_address_and_a_familys_record_stand_for_the_server_and_the_folder(run, server, tmp_path):
    make_family(tmp_path / "files").save("v1")
    line = f"publish pasted v1/family.json --signing-key {server.signing_key} --url {server.url}/dashboard/models"
    assert "Release 1 of pasted" in run(line).stdout
    assert clean_url("http://dashboard/") == "http://dashboard"


def test_what_cannot_be_undone_needs_a_yes(run, server, tmp_path):
    make_family(tmp_path / "files").save("v1")
    line = f"publish floored v1 --signing-key {server.signing_key} --min-release 1"
    refused = run(line)
    assert (refused.exit_code, "pass --yes" in refused.stderr) == (2, True)
    assert "floored" not in server.client.models()
    assert json.loads(run(f"{line} --yes --json").stdout)["min_release"] == 1


def test_tokens_and_the_audit_log(run):
    token = run("tokens create night-shift --role Operator --reason 'on \x1b[2Jcall'").stdout.strip()
    assert run(f"whoami --token {token}").stdout == "night-shift (operator)\n"
    assert run(f"tokens list --token {token}").exit_code == 3
    assert run("tokens revoke night-shift").exit_code == 2
    assert run("tokens revoke night-shift --yes").exit_code == 0
    assert run(f"whoami --token {token}").exit_code == 3
    _, revoked, created = run("audit --limit 2").stdout.splitlines()
    assert "revoke token" in revoked
    assert created.endswith("on  [2Jcall")


def test_a_mistake_is_one_line_and_a_failure(run, server):
    mistakes = {
        "releases cli --token guess": (3, "token is wrong"),
        "releases absent": (4, "no model 'absent'"),
        "latency absent --since 01/02/2026": (1, "as YYYY-MM-DD"),
        "serve --host a..b": (6, "no host name"),
        f"serve --port {server.url.rpartition(':')[2]}": (6, "already in use"),
        f"publish cli nowhere --signing-key {server.signing_key}": (1, "no saved family"),
    }
    for line, (code, cause) in mistakes.items():
        result = run(line)
        [message] = result.stderr.splitlines()
        assert result.exit_code == code
        assert cause in message


def test_a_token_file_that_powershell_wrote_is_read(run, server, tmp_path):
    (tmp_path / "mon jeton é").write_text(f"{server.token} \n\n", "utf-16", newline="\r\n")
    assert run("whoami --token-file 'mon jeton é'").stdout == "admin (admin)\n"
    (tmp_path / "notes").write_text(f"my token\n{server.token}")
    assert "the token in notes" in run("whoami --token-file notes").stderr
    (tmp_path / "weights").write_bytes(b"x" * 200_000)
    assert "weights is over 100 kB" in run("whoami --token-file weights").stderr


def test_two_different_tokens_in_the_environment_are_not_chosen_between(run, server, monkeypatch):
    analyst = server.client.create_token("second-token", "analyst")
    monkeypatch.setenv("SHRINKSHIP_TOKEN_FILE", str(server.home / "admin.token"))
    assert run("whoami").stdout == "admin (admin)\n"
    assert run(f"whoami --token {analyst}").stdout == "second-token (analyst)\n"
    refused = CliRunner(env={"SHRINKSHIP_URL": server.url, "SHRINKSHIP_TOKEN": analyst}).invoke(main, "whoami")
    assert (refused.exit_code, "different tokens" in refused.stderr) == (2, True)


def test_an_output_gets_its_folder_or_an_error_that_names_it(run, tmp_path):
    (tmp_path / "old").write_bytes(b"before")
    (tmp_path / "new").write_bytes(b"before and after")
    assert run("delta make old new -o 'mises à jour/patch'").exit_code == 0
    assert run("delta apply old 'mises à jour/patch' -o out/again").exit_code == 0
    assert (tmp_path / "out/again").read_bytes() == b"before and after"
    assert run("delta make old new -o old/patch").stderr == "Error: cannot write old/patch: Not a directory\n"


def test_saving_over_a_family_removes_its_files_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    make_family(tmp_path / "files", 1).save("~/out")
    (tmp_path / "out/variants/notes.txt").touch()
    make_family(tmp_path / "files", 2).save("~/out")
    left = set((tmp_path / "out").rglob("*.*")) - set(Family.load("~/out").paths.values())
    assert {path.name for path in left} == {"family.json", "notes.txt"}


def test_the_demo_keeps_out_of_a_home_with_real_models(server, tmp_path):
    from shrinkship.demo import run_demo

    server.publish("a-real-one", make_family(tmp_path))
    with pytest.raises(InputError, match="give it another --home"):
        run_demo(server.home, server.url, Console())
    assert "digits" not in server.client.models()


def test_a_missing_extra_prints_the_install_line():
    result = python("import sys; sys.modules['flask'] = None; from shrinkship.cli import main; main(['serve'])")
    assert result.returncode == 1
    cause, _, line = result.stderr.partition(", run: ")
    assert cause == "Error: flask is not installed. To add the extra shrinkship[server]"
    installer, _, libraries = line.partition(" install ")
    assert sys.executable in shlex.split(line)
    assert installer.endswith("pip")
    names = {re.match(r"[\w-]*", each)[0] for each in shlex.split(libraries)}
    assert {"flask", "httptools", "sqlalchemy"} <= names
    assert not {"shrinkship", "torch", "boto3"} & names


def test_the_packages_help_works_without_the_compress_extra():
    result = python("import sys; sys.modules.update(torch=None, executorch=None); import shrinkship; help(shrinkship)")
    assert (result.returncode, result.stderr) == (0, "")
    assert "class Client(" in result.stdout
    assert "class Family(" in result.stdout


def test_the_command_line_and_the_client_load_nothing_heavy():
    libraries = {"torch", "numpy", "cryptography", "rich", "pandas", "flask", "sqlalchemy"}
    heavy = f"print(sorted({libraries} & sys.modules.keys()))"
    result = python(f"import sys, shrinkship.cli; {heavy}; shrinkship.Client; {heavy}")
    assert result.stdout.splitlines() == ["[]", "[]"]
