"""Files that change whole or not at all, and the JSON in them."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
from msgspec import Struct

from shrinkship_bridge.errors import FormatError, NewerFormatError
from shrinkship_bridge.protocol.basics import decode

T = TypeVar("T")

DRAFT_SUFFIX = ".part"


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def read_json(path: Path, kind: type[T]) -> T | None:
    """None if the file is missing or damaged, and the device then starts afresh; or if it has a `newer_format`."""
    try:
        return decode(path.read_bytes(), kind, path.name)
    except (OSError, FormatError):
        return None


def newer_format(path: Path) -> str | None:
    """Why the file must be left alone, if a newer Shrinkship wrote it."""
    with contextlib.suppress(OSError, FormatError):
        try:
            decode(path.read_bytes(), msgspec.Raw, path.name)
        except NewerFormatError as error:
            return str(error)
    return None


def write_json(path: Path, value: Struct, durable: bool) -> None:
    """Write `value`, unless the file has it already, as after most check-ins."""
    if read_json(path, type(value)) != value:
        write_file(path, msgspec.json.encode(value), durable)


def write_file(path: Path, content: bytes | Path, durable: bool) -> None:
    """Write a file atomically. The caller holds its lock, so the draft has one name and kills leave no pile of them."""
    with atomic_write(path, durable=durable, draft=path.with_suffix(".tmp")) as stream:
        if isinstance(content, bytes):
            stream.write(content)
        else:
            with content.open("rb") as source:
                shutil.copyfileobj(source, stream)


@contextlib.contextmanager
def atomic_write(
    path: Path, *, durable: bool = True, mode: int = 0o666, replace: bool = True, draft: Path | None = None
) -> Iterator[BinaryIO]:
    """A draft that becomes `path` whole or not at all; if `durable`, even when the power goes.

    Without `replace`, an existing file is a FileExistsError. Windows renames no open file, so `path` must be closed.
    """
    draft = draft or path.with_name(f".{os.urandom(8).hex()}{DRAFT_SUFFIX}")
    try:
        with open(draft, "w+b", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        if replace:
            draft.replace(path)
        elif sys.platform == "win32":  # its rename never replaces, and not all its disks have links
            draft.rename(path)
        else:
            path.hardlink_to(draft)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Wait until the names in a folder would outlast a power cut. Windows cannot open a folder for that."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
