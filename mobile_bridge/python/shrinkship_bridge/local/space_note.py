"""The embedding space of the app's templates, kept outside the cache, which may be cleared while they stay."""

import contextlib
import os
from pathlib import Path

from shrinkship_bridge.disk import write_file
from shrinkship_bridge.protocol.basics import File


class SpaceNote:
    """A copy of the state's `space`, in memory and at `path`. A space `given` by the app overrides the stored copy."""

    def __init__(self, path: Path | None, given: str | None) -> None:
        self._path = path
        self._space = given or self._stored()
        self._is_stored = False

    def get(self) -> str | None:
        return self._space

    def set(self, space: str) -> None:
        if space == self._space and self._is_stored:
            return
        self._space = space
        with contextlib.suppress(OSError):  # the cache has it too, and a home folder may be read-only
            if self._path and self._stored() != space:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_file(self._path, space.encode(), durable=True)
            self._is_stored = True

    def _stored(self) -> str | None:
        with contextlib.suppress(OSError):
            if self._path:
                return self._path.read_bytes().decode(errors="replace") or None
        return None


def note_path(cache_folder: Path) -> Path:
    """In the user's state folder, which cleaners leave alone."""
    root = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 (Path's raises with no home)
    return Path(root, "shrinkship", "spaces", File.of_bytes(os.fsencode(cache_folder)).sha256)
