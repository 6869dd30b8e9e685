"""Files by their SHA-256: what any store does with them, and the store that is a folder."""

import hashlib
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import IO

from shrinkship_bridge.disk import DRAFT_SUFFIX
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import File
from shrinkship_registry.errors import NotFoundError
from shrinkship_registry.files import ABANDONED_S, save_verified

ALWAYS_READ_BYTES = 8 * 2**20
FOR_EVER = "public, max-age=31536000, immutable"
SHA256 = re.compile("[0-9a-f]{64}")


class StorageError(OSError):
    """The store failed. `strerror` is fit for anyone to read, and `filename` is for the log."""


class Blobs(ABC):
    """Only a `public` store may be opened to devices. Any failure of a store is an OSError."""

    public: bool

    @abstractmethod
    def put(self, stream: IO[bytes], sha256: str) -> None:
        """Store the stream, in place of any earlier copy. Nothing changes unless its content has this hash."""

    @abstractmethod
    def open(self, sha256: str) -> AbstractContextManager[IO[bytes]]:
        """The stored bytes, unchecked."""

    @abstractmethod
    def size(self, sha256: str) -> int | None:
        """None if the file is not here."""

    @abstractmethod
    def files(self) -> Iterator[File]:
        """Every file, in the order of their hashes."""

    @abstractmethod
    def on_disk(self, file: File) -> AbstractContextManager[Path]:
        """A path at which the file can be read for a while, after a check of its hash."""

    @abstractmethod
    def sweep(self, older_than_s: float = ABANDONED_S) -> int:
        """Remove what uploads that were killed left behind, and say how many there were."""

    @abstractmethod
    def _as_verified(self, file: File) -> bool:
        """Whether the file is known, without reading it, to be the copy whose hash was checked."""

    def presigned_url(self, sha256: str) -> str | None:
        """Where a device can fetch a public file without the server, if the store has such a place."""
        return None

    def check_presigning(self) -> None:
        """Refuse settings with which the server could reach the store, but devices could not."""
        return

    def put_bytes(self, data: bytes) -> File:
        file = File.of_bytes(data)
        self.put(BytesIO(data), file.sha256)
        return file

    def read(self, file: File) -> bytes | None:
        """A small file's content, or None if it is lost or damaged."""
        if self.size(file.sha256) != file.size:
            return None
        with self.open(file.sha256) as stream:
            data = stream.read()
        return data if File.of_bytes(data) == file else None

    def has(self, file: File) -> bool:
        """Like `intact`, but a large file is read only if it may have been written to since it was checked."""
        return (file.size > ALWAYS_READ_BYTES and self._as_verified(file)) or self.intact(file)

    def intact(self, file: File) -> bool:
        """Whether the file is here and whole. A damaged copy counts as missing, so that it gets written again."""
        if self.size(file.sha256) != file.size:
            return False
        digest = hashlib.sha256()
        with self.open(file.sha256) as stream:
            while chunk := stream.read(1 << 20):
                digest.update(chunk)
        return digest.hexdigest() == file.sha256


class FolderBlobs(Blobs):
    """A web server that runs as another user can read a public folder, and no other user a private one."""

    def __init__(self, folder: Path, public: bool) -> None:
        self.folder, self.public = folder, public
        self._verified: dict[File, tuple[int, ...] | None] = {}

    def put(self, stream: IO[bytes], sha256: str) -> None:
        place = self._place(sha256)
        with suppress(FileExistsError):
            self.folder.mkdir(0o755 if self.public else 0o700, parents=True)
        save_verified(stream, sha256, place, 0o644 if self.public else 0o600)
        self._verified[File(sha256, place.stat().st_size)] = self._version(sha256)

    def open(self, sha256: str) -> IO[bytes]:
        return self.path(sha256).open("rb")

    def size(self, sha256: str) -> int | None:
        place = self._place(sha256)
        return place.stat().st_size if place.is_file() else None

    def files(self) -> Iterator[File]:
        paths = sorted(self.folder.glob("*"))
        return (File(path.name, path.stat().st_size) for path in paths if SHA256.fullmatch(path.name))

    @contextmanager
    def on_disk(self, file: File) -> Iterator[Path]:
        path = self.path(file.sha256)
        if not self.intact(file):
            raise damaged(file)
        yield path

    def sweep(self, older_than_s: float = ABANDONED_S) -> int:
        removed = 0
        for draft in self.folder.glob(f"*{DRAFT_SUFFIX}"):
            with suppress(FileNotFoundError):  # its upload ended, or another replica got there first
                if time.time() - draft.stat().st_mtime > older_than_s:
                    draft.unlink()
                    removed += 1
        return removed

    def intact(self, file: File) -> bool:
        version, intact = self._version(file.sha256), super().intact(file)
        if intact:
            self._verified[file] = version
        else:
            self._verified.pop(file, None)
        return intact

    def path(self, sha256: str) -> Path:
        place = self._place(sha256)
        if not place.is_file():
            raise missing(sha256)
        return place

    def _as_verified(self, file: File) -> bool:
        version = self._version(file.sha256)
        return version is not None and self._verified.get(file) == version

    def _version(self, sha256: str) -> tuple[int, ...] | None:
        place = self._place(sha256)
        return ((status := place.stat()).st_ino, status.st_size, status.st_ctime_ns) if place.is_file() else None

    def _place(self, sha256: str) -> Path:
        return self.folder / checked_name(sha256)


def checked_name(sha256: str) -> str:
    """Refuse a name that is not a SHA-256. A path such as "../private/x" would otherwise reach the private files."""
    if not SHA256.fullmatch(sha256):
        raise InputError("a file's name is its SHA-256, as 64 hex digits in lower case")
    return sha256


def missing(sha256: str) -> NotFoundError:
    return NotFoundError(f"there is no file {sha256}")


def damaged(file: File) -> StorageError:
    return StorageError(None, f"the stored file {file.sha256} is damaged: delete it, and publish again")
