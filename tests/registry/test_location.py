import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from shrinkship.cli import main
from shrinkship_bridge.errors import InputError
from shrinkship_registry import tokens
from shrinkship_registry.errors import ServerError
from shrinkship_registry.location import Location
from shrinkship_registry.registry import Registry
from shrinkship_server.processes.admin_token import adopt_token
from tests.servers import location_of


def test_settings_are_cleaned_and_an_empty_one_is_none(tmp_path):
    location = Location(tmp_path, " ", " s3://bucket/a/b/\r\n", "https://cdn.example/files\n")
    assert location == Location(tmp_path, None, "s3://bucket/a/b", "https://cdn.example/files/")
    assert location.files_url == "https://cdn.example/files/"


@pytest.mark.parametrize(
    "setting",
    [
        {"database": "mysql://user:hunter2@host/name"},
        {"database": "postgresql://user:a@hunter2@host/name"},
        {"database": "postgresql://user:hunter2/a@host/name"},
        {"blobs": "s3://key:hunter2@bucket"},
        {"blobs": "s3://bucket/a/../b"},
        {"files_url": "https://cdn.example/?key=hunter2"},
        {"files_url": "cdn.example"},
    ],
)
def test_a_bad_setting_is_refused_and_not_repeated(tmp_path, setting):
    with pytest.raises(InputError) as refusal:
        Location(tmp_path, **setting)
    assert "hunter2" not in str(refusal.value)


@given(st.text("@:/?#%&= a"), st.sampled_from(["u:{}@host/name", "host/name?password={}"]))
def test_no_password_is_shown(middle, form):
    try:
        shown = str(Location("/home", "postgresql://" + form.format(f"XX{middle}XX")))
    except InputError as error:
        shown = str(error)
    assert "XX" not in shown


@pytest.mark.parametrize(
    ("module", "option", "extra"),
    [("psycopg", "--database=postgresql:///name", "postgres"), ("boto3", "--blobs=s3://bucket", "s3")],
)
def test_a_missing_extra_prints_the_install_line(tmp_path, module, option, extra):
    code = f"import sys; sys.modules[{module!r}] = None; from shrinkship.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "migrate", option], cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr.startswith(f"Error: {module} is not installed. To add the extra shrinkship[{extra}], run: ")


def test_migrate_takes_its_settings_from_the_environment_and_can_be_repeated(tmp_path):
    location = location_of(tmp_path)
    settings = {"SHRINKSHIP_HOME": str(tmp_path), "SHRINKSHIP_DATABASE": location.database}
    outputs = {CliRunner(env=settings).invoke(main, ["migrate"]).output for _ in range(2)}
    assert outputs == {f"{location.database_name} is up to date\n"}


def test_the_admin_token_can_come_from_the_environment(tmp_path, monkeypatch):
    with closing(Registry.open(location_of(tmp_path))) as registry:
        monkeypatch.setenv("SHRINKSHIP_ADMIN_TOKEN", "short")
        with pytest.raises(ServerError, match="under 20"):
            adopt_token(registry)
        monkeypatch.setenv("SHRINKSHIP_ADMIN_TOKEN", "t" * 30 + "\r\n")
        adopt_token(registry)
        assert tokens.holder_of(registry, "t" * 30).role == "admin"
    assert not (tmp_path / "admin.token").exists()


def test_a_new_home_waits_for_another_that_holds_its_database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "registry.db", check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        (release := threading.Timer(0.2, other.rollback)).start()
        Registry.open(tmp_path).close()
        release.join()
        assert other.execute("SELECT count(*) FROM releases").fetchall() == [(0,)]


def test_a_new_home_can_be_opened_by_several_at_once(tmp_path):
    for home in (tmp_path / str(number) for number in range(10)):
        with ThreadPoolExecutor(4) as pool:
            registries = list(pool.map(Registry.open, [home] * 4))
        assert len({each.app_key for each in registries}) == 1
        for each in registries:
            each.close()
