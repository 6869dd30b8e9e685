"""These run on SQLite and a folder, or with --backend=production on PostgreSQL and S3."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from datetime import date, timedelta
from pathlib import Path

import pytest
from msgspec.structs import replace
from sqlalchemy import insert, text

import shrinkship_registry
from shrinkship.family import Family
from shrinkship_bridge.protocol.basics import File
from shrinkship_registry import tokens
from shrinkship_registry.admin.access import AuditQuery, TokenRequest
from shrinkship_registry.audit import read_audit
from shrinkship_registry.backup import rows as backup_tables
from shrinkship_registry.backup.layout import Backup
from shrinkship_registry.field.analytics import filter_values
from shrinkship_registry.releases import read_release, read_releases
from shrinkship_registry.releases.numbering import numbers_to_skip
from shrinkship_registry.rollouts import read_rollouts
from shrinkship_registry.storage import tables
from shrinkship_registry.storage.database import known_schemas
from tests.backup.registries import (
    REASON,
    assert_copied,
    fill,
    opened,
    options,
    publish,
    rows_of,
    run,
    run_until_killed,
)
from tests.families import make_family
from tests.servers import location_of, spoil


@pytest.fixture
def source(tmp_path):
    return fill(location_of(tmp_path / "source"), tmp_path / "families")


@pytest.fixture
def target(tmp_path):
    return location_of(tmp_path / "target")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "mes sauvegardes"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_restored_registry_has_every_row_and_file_and_takes_new_ones(source, target, folder):
    run(source, "backup", folder, "--open-day")
    assert "All are whole" in run(source, "verify", folder)
    with opened(target):  # as a migration job leaves it
        pass
    run(target, "restore", folder, "--move")
    assert_copied(source, target)
    with opened(target) as registry:
        assert publish(registry, make_family(folder.parent / "families", 3)).number == 3


def test_a_backup_is_private_and_holds_no_small_cell_and_no_login(source, folder):
    folder.mkdir(0o755)
    run(source, "backup", folder)
    assert not [path for path in folder.glob("*/") if path.stat().st_mode & 0o077]
    assert not [path for path in folder.glob("*/*/*") if path.stat().st_mode & 0o077]
    run(source, "backup", folder, "--open-day")
    usual, whole = (b"".join(gzip.decompress(p.read_bytes()) for p in folder.glob(f"*/*{n}/*.gz")) for n in (1, 2))
    assert (b"common" in usual, b"lonely" in usual, b"lonely" in whole) == (True, False, True)
    [(login, *_)] = rows_of(source)["logins"]
    with opened(source) as registry:
        assert registry.cookie_key.encode() not in whole
        assert login.encode() not in whole


def test_a_repeated_backup_copies_only_what_is_new_or_spoilt_and_keeps_the_newest(source, target, folder):
    first = run(source, "backup", folder, "--json")
    assert first["copied"] == first["files"]
    assert run(source, "backup", folder, "--json")["copied"] == 0
    with opened(source) as registry:
        publish(registry, make_family(folder.parent / "families", 3))
    flip_a_bit(next(folder.glob("blobs/private/*")))
    third = run(source, "backup", folder, "--keep=2", "--json")
    assert third["copied"] == third["files"] - first["files"] + 1
    assert "only 2, 3" in run(target, "restore", folder, "--snapshot=1", code=4)
    run(target, "restore", folder, "--snapshot=2")
    assert len(rows_of(target)["releases"]) == 2


def test_a_publish_in_the_middle_of_a_backup_is_left_out_whole(source, target, folder, monkeypatch):
    write_lines, before = backup_tables.write_lines, rows_of(source)

    def publish_first(values, path):
        if path.name == "table-releases.jsonl.gz":  # the families have been read
            with opened(source) as registry:
                publish(registry, make_family(folder.parent / "families", 3))
        return write_lines(values, path)

    monkeypatch.setattr(backup_tables, "write_lines", publish_first)
    run(source, "backup", folder)
    run(target, "restore", folder)
    assert len(rows_of(source)["releases"]) == 3
    assert all(rows_of(target)[name] == before[name] for name in ("releases", "families", "patches"))


@pytest.mark.parametrize("moment", [("os.rename", "blobs", 2), ("os.rename", "000002.part", 1)], ids=["files", "end"])
def test_a_killed_backup_leaves_the_one_before(source, folder, moment):
    run(source, "backup", folder)
    with opened(source) as registry:
        publish(registry, make_family(folder.parent / "families", 3))
    run_until_killed(source, moment, "backup", folder, "--keep=1")
    assert "of snapshot 1 " in run(source, "verify", folder)
    assert run(source, "backup", folder, "--json")["snapshot"] == 2
    assert "of snapshot 2 " in run(source, "verify", folder)
    assert not list(folder.rglob("*.part"))


def test_a_killed_restore_leaves_no_rows_and_can_be_repeated(source, target, folder):
    run(source, "backup", folder, "--open-day")
    run_until_killed(target, ("open", "blobs/public/", 5), "restore", folder)
    run_until_killed(target, ("open", "table-releases", 2), "restore", folder)  # the first time is to check its hash
    assert [name for name, rows in rows_of(target).items() if rows] == ["settings"]
    run(target, "restore", folder, "--move")
    assert_copied(source, target)


def test_a_registry_in_use_is_not_restored_over(source, target, folder):
    run(source, "backup", folder)
    with opened(target) as registry:
        tokens.create_token(registry, TokenRequest("first", "admin"), "admin")
        before = rows_of(target)
        assert "is in use" in run(target, "restore", folder, code=5)
        assert (rows_of(target), list(registry.private.files())) == (before, [])


def test_verify_names_lost_files_with_their_releases_and_a_backup_puts_them_back(source, folder, tmp_path):
    run(source, "backup", folder)
    with opened(source) as registry:
        second = read_release(registry, "m", 2)
        labels, teacher = second.family.assets["labels.txt"], second.family.teacher.weights
        spoil(registry.private, labels.sha256, bytes(labels.size))
        spoil(registry.private, teacher.sha256, None)
        spoil(registry.public, second.manifest.sha256, b"short")
    expected = {
        f"blobs/private/{labels.sha256}": ["damaged", "asset", [["m", 1], ["m", 2]]],
        f"blobs/private/{teacher.sha256}": ["missing", "teacher", [["m", 2]]],
        f"blobs/public/{second.manifest.sha256}": ["damaged", "manifest", [["m", 2]]],
    }
    for command in (["verify"], ["backup", tmp_path / "late"]):
        damage = run(source, *command, "--json", code=8)["damage"]
        assert {each["path"]: [each["fault"], each["kind"], each["releases"]] for each in damage} == expected
    assert "m 1, m 2" in run(source, "verify", tmp_path / "late", code=8)
    assert run(source, "restore", folder, "--files-only", "--json")["copied"] == 3
    run(source, "verify")


def test_a_damaged_backup_is_refused_unless_a_partial_restore_is_asked_for(source, target, folder):
    for _ in range(2):
        run(source, "backup", folder)
    flip_a_bit(folder / "snapshots/000002/table-tokens.jsonl.gz")
    [damage] = run(source, "verify", folder, "--json", code=8)["damage"]
    assert damage["path"] == "snapshots/000002/table-tokens.jsonl.gz"
    assert "table-tokens.jsonl.gz is damaged" in run(target, "restore", folder, "--partial", code=1)
    flip_a_bit(blob := next(folder.glob("blobs/public/*")))
    assert f"{blob.name} is damaged" in run(target, "restore", folder, "--snapshot=1", code=1)
    assert not rows_of(target)["releases"]
    assert blob.name in run(target, "restore", folder, "--snapshot=1", "--partial", code=8)
    assert len(rows_of(target)["releases"]) == 2


def test_wrong_places_are_refused_and_nothing_is_made_there(source, target, folder, tmp_path):
    assert "there is no registry" in run(target, "backup", folder, code=4)
    assert "there is no registry" in run(target, "verify", code=4)
    assert "no finished backup" in run(target, "restore", folder, code=4)
    assert not folder.exists()
    assert not target.sqlite_file.exists()
    assert "other things than a backup" in run(source, "backup", tmp_path / "families", code=1)
    run(source, "backup", folder)
    with opened(target), Backup(folder).writing():
        assert "another backup" in run(source, "backup", folder, code=5)
    assert "another registry" in run(target, "backup", folder, code=1)
    with opened(source) as registry, registry.database.begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = 'other'"))
    assert "use the Shrinkship that serves it" in run(source, "backup", folder, code=1)


@pytest.mark.parametrize("change", [{"format": 2}, {"schema": "9999"}])
def test_a_backup_from_a_later_version_asks_for_an_upgrade(source, target, folder, change):
    run(source, "backup", folder)
    index = folder / "snapshots/000001/snapshot.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    assert "upgrade" in run(target, "restore", folder, code=1)


def test_a_later_version_migrates_the_rows_that_it_restores(source, target, folder, tmp_path):
    run(source, "backup", folder)
    later = shutil.copytree(Path(shrinkship_registry.__file__).parent, tmp_path / "later/shrinkship_registry")
    (later / "migrations/versions/later.py").write_text(
        f"from alembic import op\nrevision, down_revision = 'later', {known_schemas()[0]!r}\ndef upgrade():\n"
        "    op.execute('ALTER TABLE closed_days RENAME COLUMN model TO subject')\n"
        "    op.execute('UPDATE closed_days SET subject = upper(subject)')\n"
    )
    script = (
        "import sys; from shrinkship.cli import main; main(sys.argv[1:], standalone_mode=False)\n"
        "from shrinkship_registry.registry import Location, Registry\n"
        "registry = Registry.open(Location(*(each.partition('=')[2] for each in sys.argv[-3:])))\n"
        "print(registry.database.connect().exec_driver_sql('SELECT subject FROM closed_days').all())"
    )
    command = [sys.executable, "-c", script, "restore", folder, *options(target)]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(later.parent)}, text=True)
    assert output.endswith("[('M',)]\n")


def test_the_first_format_of_backup_still_restores(target):
    """The folder is a promise to users. If this fails, mend the code or add a migration: do not write it again."""
    run(target, "restore", Path(__file__).with_name("format-1"))
    run(target, "verify")
    with opened(target) as registry:
        assert [each.number for each in read_releases(registry, "m")] == [1, 2]
        assert {(tier.stable, tier.earlier) for each in read_rollouts(registry) for tier in each.tiers} == {
            (None, (1,))
        }
        assert read_audit(registry, AuditQuery(actor="ops"))[0].reason == REASON
        assert "common" in filter_values(registry, "m").chips


def test_memory_does_not_grow_with_a_table_or_a_file(source, target, folder, tmp_path):
    family = make_family(tmp_path / "families", 3)
    (tmp_path / "large").write_bytes(bytes(96 * 2**20))  # twice what the S3 client and its parts take
    large = File.of(tmp_path / "large")
    record = replace(family.record, teacher=replace(family.record.teacher, weights=large))
    family = Family(record, {**family.paths, large.sha256: tmp_path / "large"})
    with opened(source) as registry:
        publish(registry, family)
        with registry.database.begin() as connection:
            row = {"model": "m", "kind": "usage", "scope": "large", "span": 1, "cells": 0, "data": bytes(2**18)}
            connection.execute(insert(tables.sheets), [row | {"day": date.min + timedelta(n)} for n in range(384)])
    tracemalloc.start()
    try:
        run(source, "backup", folder)
        run(target, "restore", folder)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < large.size


def test_a_later_restore_of_the_same_backup_skips_further_and_a_wrong_clock_still_skips():
    assert [numbers_to_skip(timedelta(hours=hours)) for hours in (-5, 0, 2)] == [100, 100, 220]
