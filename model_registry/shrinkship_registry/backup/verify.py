"""Which files a registry needs, and whether a registry or a backup has them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, select

from shrinkship_bridge.protocol.basics import EMPTY, File
from shrinkship_registry.backup.layout import FILE_LIST, Backup, Needed, Snapshot, Store
from shrinkship_registry.backup.transactions import reading
from shrinkship_registry.location import Location
from shrinkship_registry.records import FamilyRecord
from shrinkship_registry.registry import open_blobs
from shrinkship_registry.storage import tables
from shrinkship_registry.storage.blobs import Blobs
from shrinkship_registry.storage.cdn import check_cdn

Fault = Literal["missing", "damaged"]


class Damage(Struct, frozen=True):
    """`path` is below a home's or a backup's folder. `releases` are those that it hurts, as (model, number)."""

    path: str
    fault: Fault
    kind: str
    releases: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, needed: Needed, fault: Fault) -> "Damage":
        return cls(f"blobs/{needed.store}/{needed.file.sha256}", fault, needed.kind, needed.releases)


class Verdict(Struct, frozen=True):
    """How many files were looked for, their size, and those that are not as they should be."""

    files: int
    bytes: int
    damage: tuple[Damage, ...]


def needed_files(connection: Connection) -> list[Needed]:
    """Every file that a release needs. An upload that never became part of one is not among them."""
    users: dict[tuple[Store, File], set[tuple[str, int]]] = defaultdict(set)
    kinds: dict[tuple[Store, File], str] = {}
    shipping: dict[tuple[str, str], list[tuple[str, int]]] = defaultdict(list)

    def need(store: Store, file: File, kind: str, releases: Iterable[tuple[str, int]]) -> None:
        users[store, file].update(releases)
        kinds.setdefault((store, file), kind)

    releases = select(tables.releases, tables.families.c.record).join(tables.families)
    for row in connection.execute(releases.execution_options(yield_per=100)):
        family, release = msgspec.json.decode(row.record, type=FamilyRecord), [(row.model, row.number)]
        need("public", File(row.manifest, row.manifest_size), "manifest", release)
        for file in family.public_files:
            need("private", file, "asset" if file in family.assets.values() else "variant", release)
            shipping[row.model, file.sha256] += release
        for file in family.private_files:
            is_teacher = family.teacher and file == family.teacher.weights
            need("private", file, "teacher" if is_teacher else "training state", release)
    for row in connection.execute(select(tables.patches).execution_options(yield_per=1000)):
        kind = "full download" if row.base == EMPTY.sha256 else "patch"
        need("public", File(row.sha256, row.size), kind, shipping[row.model, row.target])
    in_order = sorted(users, key=lambda key: (key[0], key[1].sha256))
    return [Needed(*key, kinds[key], tuple(sorted(users[key]))) for key in in_order]


def fault_of(path: Path, file: File) -> Fault | None:
    if not path.is_file():
        return "missing"
    return None if File.of(path) == file else "damaged"


def stored_fault(blobs: Blobs, file: File) -> Fault | None:
    if blobs.intact(file):
        return None
    return "missing" if blobs.size(file.sha256) is None else "damaged"


def stores_of(location: Location) -> dict[Store, Blobs]:
    public, private = open_blobs(location)
    return {"public": public, "private": private}


def verdict(needed: Iterable[Needed], check: Callable[[Needed], Fault | None]) -> Verdict:
    faults = [(each, check(each)) for each in needed]
    damage = tuple(Damage.of(each, fault) for each, fault in faults if fault)
    return Verdict(len(faults), sum(each.file.size for each, _ in faults), damage)


def verify_registry(location: Location) -> Verdict:
    """Read every byte of every file that a release needs, and ask the CDN, if any, for a private one."""
    stores = stores_of(location)
    with reading(location) as connection:
        needed = needed_files(connection)
    check_cdn(location, stores["private"])
    return verdict(needed, lambda each: stored_fault(stores[each.store], each.file))


def snapshot_damage(backup: Backup, snapshot: Snapshot) -> tuple[Damage, ...]:
    """The damage to a snapshot's own files."""
    parts = [(each.file_name, each.file, "table") for each in snapshot.tables]
    damage = []
    for name, file, kind in [*parts, (FILE_LIST, snapshot.file_list, "list of files")]:
        path = backup.place(snapshot.number) / name
        if fault := fault_of(path, file):
            damage.append(Damage(path.relative_to(backup.folder).as_posix(), fault, kind))
    return tuple(damage)


def verify_backup(backup: Backup, snapshot: Snapshot) -> Verdict:
    """This reads no table, so it works on a snapshot of any schema."""
    own = snapshot_damage(backup, snapshot)
    listed = not any(each.path.endswith(FILE_LIST) for each in own)
    blobs = verdict(backup.needed(snapshot) if listed else (), lambda each: fault_of(backup.blob(each), each.file))
    files = [snapshot.file_list, *(each.file for each in snapshot.tables)]
    return Verdict(blobs.files + len(files), blobs.bytes + sum(file.size for file in files), own + blobs.damage)
