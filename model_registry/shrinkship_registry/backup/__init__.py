"""Making a backup, and restoring one."""

from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from shrinkship_bridge.errors import FormatError, InputError, TrustError
from shrinkship_bridge.protocol.basics import File
from shrinkship_registry import audit
from shrinkship_registry.backup.layout import FILE_LIST, Backup, Needed, Snapshot, Store, write_lines
from shrinkship_registry.backup.newer_snapshots import read_newer_state
from shrinkship_registry.backup.review import Review, take_off_offer
from shrinkship_registry.backup.rows import load_tables, save_tables
from shrinkship_registry.backup.transactions import reading, refilling, require_unused
from shrinkship_registry.backup.verify import (
    Damage,
    Fault,
    fault_of,
    needed_files,
    snapshot_damage,
    stored_fault,
    stores_of,
    verdict,
)
from shrinkship_registry.errors import NotFoundError
from shrinkship_registry.files import save_verified
from shrinkship_registry.location import Location
from shrinkship_registry.releases.numbering import numbers_to_skip, skip_numbers
from shrinkship_registry.storage import tables
from shrinkship_registry.storage.blobs import Blobs
from shrinkship_registry.storage.database import known_schemas, migrate
from shrinkship_registry.tokens import suspend_tokens

KEEP = 7
MOVE_WITHIN = timedelta(days=1)


class Outcome(Struct, frozen=True, omit_defaults=True):
    """Of the `files` that releases need, `copied` had to be copied and those in `damage` could not be.

    `next_release` is the number that a restore has given each model's next release. `reviews` are the rollouts that it
    took off offer, and `suspended` the names of the tokens that it suspended.
    """

    files: int
    copied: int
    copied_bytes: int
    damage: tuple[Damage, ...]
    snapshot: int | None = None
    created: datetime | None = None
    next_release: int | None = None
    reviews: tuple[Review, ...] = ()
    suspended: tuple[str, ...] = ()


def back_up(location: Location, folder: Path, *, keep: int = KEEP, open_day: bool = False) -> Outcome:
    """Add a snapshot, and leave the newest `keep`. A file that the registry has lost does not stop the others."""
    backup, stores, copied = Backup(folder), stores_of(location), list[File]()

    def copy(needed: Needed) -> Fault | None:
        if fault_of(backup.blob(needed), needed.file):
            try:
                with stores[needed.store].open(needed.file.sha256) as stream:
                    save_verified(stream, needed.file.sha256, backup.blob(needed))
            except NotFoundError:
                return "missing"
            except TrustError:
                return "damaged"
            copied.append(needed.file)
        return None

    with reading(location) as connection, backup.writing():
        created, registry, earlier = datetime.now(UTC), _identity(connection), backup.numbers()
        # A job that points at a new, empty registry must not push out the snapshots of the real one.
        if earlier and backup.snapshot().registry != registry:
            raise InputError(f"{folder} holds the backups of another registry; give a new folder")
        number = max(earlier, default=0) + 1
        draft = backup.draft(number)
        draft.mkdir(0o700)
        saved, needed = save_tables(connection, draft, open_day), needed_files(connection)
        # Files are written before the rows that name them, and never change, so they need no transaction.
        connection.close()
        result = verdict(needed, copy)
        snapshot = Snapshot(
            number=number,
            created=created,
            shrinkship=version("shrinkship"),
            schema=known_schemas()[0],
            registry=registry,
            open_day=open_day,
            tables=saved,
            file_list=write_lines(needed, draft / FILE_LIST)[0],
        )
        backup.finish(snapshot)
        if not result.damage:  # an older snapshot may be the last whole one
            for old in backup.numbers()[:-keep]:
                backup.remove(old)
    return Outcome(result.files, len(copied), _size(copied), result.damage, number, created)


def restore(
    folder: Path,
    location: Location,
    *,
    number: int | None = None,
    skip: int | None = None,
    partial: bool = False,
    move: bool = False,
) -> Outcome:
    """Files first, and then all the rows at once: a restore that is killed leaves no registry, and can be repeated.

    Rollouts are taken off offer and tokens suspended, unless it is a `move`: the server was stopped before the
    snapshot. `skip` is how many release numbers to leave out. With `partial`, lost files do not stop it.
    """
    backup, stores = Backup(folder), stores_of(location)
    snapshot = backup.snapshot(number)
    if snapshot.schema not in known_schemas():
        raise FormatError(f"snapshot {snapshot.number} needs Shrinkship {snapshot.shrinkship} or later: upgrade")
    if move:
        _require_final(backup, snapshot)
    require_unused(location)
    if lost := snapshot_damage(backup, snapshot):
        raise FormatError(f"{folder / lost[0].path} is {lost[0].fault}; restore another snapshot with --snapshot")
    files = _copy_back(backup, list(backup.needed(snapshot)), stores)
    if files.damage and not partial:
        raise FormatError(
            f"{folder / files.damage[0].path} is {files.damage[0].fault}, so no registry was made; "
            "`shrinkship verify` lists all such files, and --partial restores without them"
        )
    if skip is None:
        skip = 0 if move else numbers_to_skip(datetime.now(UTC) - snapshot.created)
    later, outcome = (
        read_newer_state(backup, snapshot),
        replace(files, snapshot=snapshot.number, created=snapshot.created),
    )
    with refilling(location, snapshot.schema) as connection:
        load_tables(connection, backup.place(snapshot.number), snapshot.tables)
        migrate(connection)
        if skip or later.spent:
            outcome = replace(outcome, next_release=skip_numbers(connection, skip, later.spent) + 1)
        detail = f"snapshot {snapshot.number} of {snapshot.created:%Y-%m-%d %H:%M} UTC, skipping {skip} release numbers"
        audit.record(connection, audit.SERVER, "restore", None, detail, "a move" if move else "")
        if not move:
            reviews, suspended = take_off_offer(connection, later.rollouts), suspend_tokens(connection, later.revoked)
            outcome = replace(outcome, reviews=reviews, suspended=suspended)
    return outcome


def restore_files(folder: Path, location: Location) -> Outcome:
    """Put back the files that a registry has lost. It may be serving, and its rows stay as they are."""
    backup = Backup(folder)
    if not (folder / "blobs").is_dir():
        raise NotFoundError(f"{folder} holds no backup")
    with reading(location) as connection:
        needed = needed_files(connection)
    return _copy_back(backup, needed, stores_of(location))


def _require_final(backup: Backup, snapshot: Snapshot) -> None:
    """Refuse a snapshot that may lack changes, such as a routine one, since a move restores it with no review."""
    if snapshot.number != backup.numbers()[-1]:
        fault = "is not the newest"
    elif not snapshot.open_day:
        fault = "lacks the open day"
    elif datetime.now(UTC) - snapshot.created > MOVE_WITHIN:
        fault = "is over a day old"
    else:
        return
    raise InputError(
        f"snapshot {snapshot.number} {fault}, so a move could lose changes: stop the server and run "
        "`shrinkship backup --open-day` again, or restore without --move"
    )


def _copy_back(backup: Backup, files: list[Needed], stores: dict[Store, Blobs]) -> Outcome:
    copied = []

    def copy(needed: Needed) -> Fault | None:
        if stored_fault(stores[needed.store], needed.file):
            if not backup.blob(needed).is_file():
                return "missing"
            try:
                with backup.blob(needed).open("rb") as stream:
                    stores[needed.store].put(stream, needed.file.sha256)
            except TrustError:
                return "damaged"
            copied.append(needed.file)
        return None

    result = verdict(files, copy)
    return Outcome(result.files, len(copied), _size(copied), result.damage)


def _identity(connection: Connection) -> str:
    app_key = connection.scalar(select(tables.settings.c.value).filter_by(name="app_key")) or ""
    return File.of_bytes(app_key.encode()).sha256


def _size(files: list[File]) -> int:
    return sum(file.size for file in files)
