"""Writing a file so that it appears whole and durable, or not at all."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from shrinkship_bridge.errors import InputError, TrustError
from shrinkship_bridge.wire import File


def save_verified(stream: IO[bytes], sha256: str, target: Path) -> None:
    """Copy `stream` to `target`, which is left alone unless the content has the hash `sha256`."""
    with _draft(target) as draft:
        shutil.copyfileobj(stream, draft, 1 << 20)
        _flush(draft)
        if File.of(Path(draft.name)).sha256 != sha256:
            raise TrustError(f"file {sha256[:12]} is damaged: its content does not match its hash")
        Path(draft.name).replace(target)


def save_secret(data: bytes, target: Path) -> None:
    """Write a new file that only its owner can read. If `target` exists, raise FileExistsError."""
    with _draft(target) as draft:
        draft.write(data)
        _flush(draft)
        target.hardlink_to(draft.name)


@contextmanager
def _draft(target: Path) -> Iterator[IO[bytes]]:
    if target.is_dir():
        raise InputError(f"{target} is a folder; give the path of a file")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:  # callers take this one to mean the target
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), error.filename) from error
    with tempfile.NamedTemporaryFile(dir=target.parent, suffix=".part", delete=False) as draft:
        try:
            yield draft
        finally:
            Path(draft.name).unlink(missing_ok=True)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _flush(draft: IO[bytes]) -> None:
    draft.flush()
    os.fsync(draft.fileno())
