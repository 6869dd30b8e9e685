"""Writing a file so that it appears whole and durable, or not at all."""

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

from shrinkship_bridge.disk import sync
from shrinkship_bridge.errors import InputError, TrustError

DRAFT_SUFFIX = ".part"
ABANDONED_S = 24 * 3600  # far longer than any upload or publish that is still alive
_SCRATCH = "shrinkship-scratch-"


def save_verified(stream: IO[bytes], sha256: str, target: Path, mode: int = 0o600) -> None:
    """Copy `stream` to `target`, which is left alone unless the content has the hash `sha256`."""
    with _draft(target) as draft:
        digest = hashlib.sha256()
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
            draft.write(chunk)
        check_hash(digest.hexdigest(), sha256)
        Path(draft.name).chmod(mode)
        _flush(draft)
        Path(draft.name).replace(target)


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
    with tempfile.NamedTemporaryFile(dir=target.parent, suffix=DRAFT_SUFFIX, delete=False) as draft:
        try:
            yield draft
        finally:
            Path(draft.name).unlink(missing_ok=True)
    sync(target.parent)


def _flush(draft: IO[bytes]) -> None:
    draft.flush()
    os.fsync(draft.fileno())
