"""Files that change whole or not at all, and the JSON in them."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from shrinkship_bridge.errors import FormatError, NewerFormatError
from shrinkship_bridge.wire import decode

T = TypeVar("T")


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
    """The refusal, if a newer Shrinkship wrote the file."""
    with contextlib.suppress(OSError, FormatError):
        try:
            decode(path.read_bytes(), msgspec.Raw, path.name)
        except NewerFormatError as error:
            return str(error)
    return None


def write_json(path: Path, value: Struct, durable: bool) -> None:
    """Most check-ins change nothing, and write nothing."""
    if read_json(path, type(value)) != value:
        write_file(path, msgspec.json.encode(value), durable)


def write_file(path: Path, content: bytes | Path, durable: bool) -> None:
    """Replace a file whole or not at all; if `durable`, even when the power goes. The caller holds its lock."""
    temporary = path.with_suffix(".tmp")
    try:
        if isinstance(content, bytes):
            temporary.write_bytes(content)
        else:
            shutil.copyfile(content, temporary)
        if durable:
            sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


def sync(path: Path) -> None:
    """Wait until a file, or the names in a folder, would outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
