"""Saving files that are checked or secret, and scratch folders."""

import errno
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from shrinkship_bridge.disk import atomic_write
from shrinkship_bridge.errors import InputError, TrustError

ABANDONED_S = 24 * 3600  # far longer than any upload or publish that is still alive
_SCRATCH = "shrinkship-scratch-"


def save_verified(stream: IO[bytes], sha256: str, target: Path, mode: int = 0o600) -> None:
    """Copy `stream` to `target`, which is left alone unless the content has the hash `sha256`."""
    _make_folder_for(target)
    with atomic_write(target, mode=0o600) as draft:
        digest = hashlib.sha256()
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
            draft.write(chunk)
        check_hash(digest.hexdigest(), sha256)
        Path(draft.name).chmod(mode)


def check_hash(found: str, sha256: str) -> None:
    if found != sha256:
        raise TrustError(f"file {sha256[:12]} is damaged: its content does not match its hash")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=_SCRATCH) as folder:
        yield Path(folder)


def sweep_scratch() -> None:
    """Remove the scratch folders of processes that were killed."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*"):
        with suppress(FileNotFoundError):
            if time.time() - folder.lstat().st_mtime > ABANDONED_S:
                shutil.rmtree(folder, ignore_errors=True)  # it may be another user's


def save_secret(data: bytes, target: Path) -> None:
    """Write a new file that only its owner can read. If `target` exists, raise FileExistsError."""
    _make_folder_for(target)
    with atomic_write(target, mode=0o600, replace=False) as draft:
        draft.write(data)


def _make_folder_for(target: Path) -> None:
    if target.is_dir():
        raise InputError(f"{target} is a folder; give the path of a file")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:  # callers take this one to mean the target
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), error.filename) from error
