"""A backup on disk, which every later Shrinkship must read. `docs/reference/backup.md` states the layout."""

import gzip
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct

from shrinkship_bridge.disk import sync_folder
from shrinkship_bridge.errors import FormatError, InputError
from shrinkship_bridge.protocol.basics import Count, File, Name, Sha256, decode
from shrinkship_registry.errors import ConflictError, NotFoundError
from shrinkship_registry.files import save_secret

T = TypeVar("T")
Store = Literal["public", "private"]

INDEX, FILE_LIST = "snapshot.json", "files.jsonl.gz"
_OWN_NAMES = {"blobs", "snapshots", "lock", "lost+found"}
_BATCH_BYTES = 2**20


class Needed(Struct, frozen=True):
    """A file that the database refers to. `releases` are those that need it, as (model, number)."""

    store: Store
    file: File
    kind: str
    releases: tuple[tuple[str, int], ...]


class SavedTable(Struct, frozen=True):
    """`file` has a line for each row: a JSON array of its values, in the order of `columns`."""

    name: Name
    columns: tuple[str, ...]
    rows: Count
    file: File

    @property
    def file_name(self) -> str:
        return table_file(self.name)


class Snapshot(Struct, frozen=True, kw_only=True):
    """`schema` is the migration that the tables were at. `registry` is the hash of its app key."""

    number: Count
    created: datetime
    shrinkship: str
    schema: Name
    registry: Sha256
    open_day: bool
    tables: tuple[SavedTable, ...]
    file_list: File
    format: int = 1


def table_file(name: str) -> str:
    return f"table-{name}.jsonl.gz"


def write_lines(values: Iterable[object], path: Path) -> tuple[File, int]:
    """Write one JSON value a line. The result has the number of lines."""
    count, encode = 0, msgspec.json.Encoder().encode
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as raw:
        with gzip.GzipFile("", "wb", 3, raw, mtime=0) as zipped:
            for value in values:
                zipped.write(encode(value) + b"\n")
                count += 1
        raw.flush()
        os.fsync(raw.fileno())
    return File.of(path), count


def read_lines(path: Path, kind: type[T]) -> Iterator[list[T]]:
    """The values of a file whose hash has been checked, about a megabyte at a time."""
    decoder = msgspec.json.Decoder(kind)
    with gzip.open(path) as zipped:
        while lines := zipped.readlines(_BATCH_BYTES):
            try:
                yield [decoder.decode(line) for line in lines]
            except msgspec.DecodeError as error:
                raise FormatError(f"{path} is not valid: {error}") from error


@dataclass(frozen=True)
class Backup:
    """Numbered snapshots of a database, and the files that they share."""

    folder: Path

    def blob(self, needed: Needed) -> Path:
        return self.folder / "blobs" / needed.store / needed.file.sha256

    def place(self, number: int) -> Path:
        return self.folder / "snapshots" / f"{number:06}"

    def numbers(self) -> list[int]:
        """The numbers of the finished snapshots, oldest first."""
        return sorted(int(each.name) for each in self.folder.glob("snapshots/*") if each.name.isdecimal())

    def snapshot(self, number: int | None = None) -> Snapshot:
        """The snapshot with this number, or the newest."""
        if not (numbers := self.numbers()):
            raise NotFoundError(f"{self.folder} holds no finished backup that this user can read")
        if number is not None and number not in numbers:
            raise NotFoundError(f"{self.folder} has no snapshot {number}, only {', '.join(map(str, numbers))}")
        index = self.place(numbers[-1] if number is None else number) / INDEX
        snapshot = decode(index.read_bytes(), Snapshot, str(index))
        if self.place(snapshot.number) != index.parent:
            raise FormatError(f"{index} is that of snapshot {snapshot.number}; give its folder that number again")
        return snapshot

    def needed(self, snapshot: Snapshot) -> Iterator[Needed]:
        for batch in read_lines(self.place(snapshot.number) / FILE_LIST, Needed):
            yield from batch

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Be the only writer, and clear away what a killed one left."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if not (self.folder / "snapshots").is_dir() and {each.name for each in self.folder.iterdir()} - _OWN_NAMES:
            raise InputError(f"{self.folder} holds other things than a backup; give a new or empty folder")
        try:
            lock = FileLock(self.folder / "lock", timeout=0).acquire()
        except Timeout as error:
            raise ConflictError(f"another backup is being written to {self.folder}") from error
        with lock:
            # The folder itself may be a volume that belongs to someone else, so it is these that keep others out.
            for name in ("snapshots", "blobs"):
                (self.folder / name).mkdir(0o700, exist_ok=True)
                (self.folder / name).chmod(0o700)
            for draft in self.folder.glob("snapshots/*.part"):
                shutil.rmtree(draft)
            for draft in self.folder.glob("blobs/*/*.part"):
                draft.unlink()
            yield

    def draft(self, number: int) -> Path:
        return self.place(number).with_suffix(".part")

    def finish(self, snapshot: Snapshot) -> None:
        """Write a snapshot's index and rename its folder, which makes the snapshot exist all at once."""
        draft = self.draft(snapshot.number)
        save_secret(msgspec.json.format(msgspec.json.encode(snapshot)) + b"\n", draft / INDEX)
        draft.rename(self.place(snapshot.number))
        sync_folder(draft.parent)

    def remove(self, number: int) -> None:
        shutil.rmtree(self.place(number).rename(self.draft(number)))
