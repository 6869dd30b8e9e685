"""Files by their SHA-256, in a folder."""

import re
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import IO

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.wire import File
from shrinkship_registry.errors import NotFoundError
from shrinkship_registry.files import save_verified


@dataclass(frozen=True)
class Blobs:
    folder: Path

    def put(self, stream: IO[bytes], sha256: str) -> None:
        save_verified(stream, sha256, self._place(sha256))

    def put_bytes(self, data: bytes) -> File:
        file = File.of_bytes(data)
        self.put(BytesIO(data), file.sha256)
        return file

    def has(self, file: File) -> bool:
        """Whether the file is here and intact. A damaged copy counts as missing, so that it gets written again."""
        place = self._place(file.sha256)
        return place.is_file() and File.of(place) == file

    def path(self, sha256: str) -> Path:
        place = self._place(sha256)
        if not place.is_file():
            raise NotFoundError(f"there is no file {sha256}")
        return place

    def _place(self, sha256: str) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", sha256):
            raise InputError("a file's name is its SHA-256, as 64 hex digits in lower case")
        return self.folder / sha256
