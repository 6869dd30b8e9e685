"""One model's folder on the device, with the release bundled in the app as a read-only part of it."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from shrinkship_bridge.cancellation import stop_if_cancelled
from shrinkship_bridge.disk import newer_format, read_json, size_of, write_file, write_json
from shrinkship_bridge.errors import FormatError, StorageError
from shrinkship_bridge.local.recalls import Recalls
from shrinkship_bridge.local.space_note import SpaceNote
from shrinkship_bridge.protocol.basics import MB, File
from shrinkship_bridge.protocol.manifest import manifest_in
from shrinkship_bridge.rules.journal import Journal
from shrinkship_bridge.rules.state import ModelSet, State
from shrinkship_bridge.rules.transitions import after_open

BUNDLE_MANIFEST = "manifest.json"
# The system may suspend a process that holds a lock, for any length of time.
EDIT_WAIT_S = 4
_POLL_S = 0.05


class NoRoomError(StorageError):
    """`missing` is how many more bytes it would take."""

    def __init__(self, message: str, missing: float) -> None:
        super().__init__(message)
        self.missing = missing


class BusyError(OSError):
    """Another thread or process has held a lock of the cache for too long."""


class Cache:
    """Readers take no lock. `state.lock` guards short edits and trials, and `update.lock` guards the file folders.

    `origin` stands for the app's server.
    """

    def __init__(self, folder: Path, bundle: Path | None, durable: bool, origin: str, space: SpaceNote) -> None:
        self._durable = durable
        self._origin = origin
        self._space = space
        self.folder = folder
        self.bundle = bundle
        self.files = folder / "files"
        self.partial = folder / "partial"
        self.exit_note = folder / "trial.exit"
        self.recalls = Recalls(folder)
        self._state_file = folder / "state.json"
        self._journal_file = folder / "reports.json"

    def refusal(self) -> str | None:
        """Why the folder must stay as it is, if a newer Shrinkship wrote it. `editing` and `updating` then raise."""
        return newer_format(self._state_file) or newer_format(self._journal_file)

    def state(self) -> State:
        stored = self._stored()
        state = after_open(stored, self._origin, self._bundle_hash() if self._is_foreign(stored) else None)
        if state.space:
            self._space.set(state.space)
        recalled = [] if self._is_foreign(stored) else self.recalls.all()
        denied = tuple(dict.fromkeys((*state.denied, *recalled)))
        return replace(state, denied=denied, space=state.space or self._space.get())

    def save(self, state: State) -> State:
        """The caller holds `editing`."""
        if self._is_foreign(self._stored()):
            self.drop_journal()
            self.recalls.remove(self.recalls.all())
        write_json(self._state_file, state, self._durable)
        if state.space:
            self._space.set(state.space)
        return state

    def note_space(self, space: str) -> None:
        """Remember the templates' embedding space when the state cannot be saved."""
        self._space.set(space)

    def edit(self, change: Callable[[State], State]) -> State:
        with self.editing():
            return self.save(change(self.state()))

    def journal(self) -> Journal:
        return read_json(self._journal_file, Journal) or Journal()

    def save_journal(self, journal: Journal) -> None:
        """The caller holds `editing`. Durable, or a power cut could bring back a report that was sent."""
        write_json(self._journal_file, journal, self._durable)

    def drop_journal(self) -> None:
        self._journal_file.unlink(missing_ok=True)

    def editing(self) -> contextlib.AbstractContextManager[None]:
        return self._locked("state.lock", EDIT_WAIT_S)

    def updating(self, wait_s: float) -> contextlib.AbstractContextManager[None]:
        return self._locked("update.lock", wait_s)

    def find(self, sha256: str) -> Path | None:
        """Where the file with this hash is, if it is whole."""
        for folder in filter(None, (self.files, self.bundle)):
            with contextlib.suppress(OSError):
                if File.of(folder / sha256).sha256 == sha256:
                    return folder / sha256
        return None

    def put(self, file: File, content: bytes | Path) -> None:
        """Also makes the names of the files that came before it durable. The caller holds `updating`."""
        write_file(self.files / file.sha256, content, self._durable)

    def signed_manifest(self, file: File) -> bytes | None:
        for path in filter(None, (self.files / file.sha256, self.bundle and self.bundle / BUNDLE_MANIFEST)):
            with contextlib.suppress(OSError):
                if File.of_bytes(signed := path.read_bytes()) == file:
                    return signed
        return None

    def require_room(self, size: int, max_cache_mb: float | None) -> None:
        """The quota covers every model in the cache."""
        free = shutil.disk_usage(self.folder).free
        needed = size + sum(map(size_of, self.folder.parent.glob("*/*/*"))) if max_cache_mb else 0
        if max_cache_mb and (over := needed - max_cache_mb * MB) > max(size - free, 0):
            raise NoRoomError(f"the cache would need {needed / MB:.3g} MB, and its quota is {max_cache_mb:g} MB", over)
        if size > free:
            message = f"the update needs {size / MB:.3g} MB, and the disk has {free / MB:.3g} MB free"
            raise NoRoomError(message, size - free)

    def files_of(self, sets: Iterable[ModelSet]) -> set[str]:
        """The hashes of the sets' manifests, variants and assets."""
        hashes: set[str] = set()
        for held in sets:
            with contextlib.suppress(FormatError):
                manifest = manifest_in(self.signed_manifest(held.manifest) or b"")
                variants = (each.file for each in manifest.variants if each.name == held.variant)
                hashes |= {file.sha256 for file in (held.manifest, *variants, *manifest.assets.values())}
        return hashes

    def all_but(self, files: Collection[str], partial: Collection[str]) -> list[Path]:
        """What the cache holds besides the named files and unfinished downloads. The caller holds both locks."""
        folders = ((self.files, files), (self.partial, partial))
        others = (path for folder, kept in folders for path in folder.iterdir() if path.name not in kept)
        return [*others, *self.folder.glob("*.tmp")]

    def _stored(self) -> State:
        return read_json(self._state_file, State) or State(secret=os.urandom(32).hex())

    def _bundle_hash(self) -> str | None:
        with contextlib.suppress(OSError):
            if self.bundle:
                return File.of(self.bundle / BUNDLE_MANIFEST).sha256
        return None

    def _is_foreign(self, stored: State) -> bool:
        return stored.origin not in (None, self._origin)

    @contextlib.contextmanager
    def _locked(self, name: str, wait_s: float) -> Iterator[None]:
        from filelock import FileLock, Timeout  # slow to import, and a plain open takes no lock

        for folder in (self.files, self.partial):
            folder.mkdir(parents=True, exist_ok=True)
        lock, deadline = FileLock(self.folder / name), time.monotonic() + wait_s
        while True:
            with contextlib.suppress(Timeout):
                acquired = lock.acquire(timeout=_POLL_S)
                break
            stop_if_cancelled()
            if time.monotonic() > deadline:
                raise BusyError(f"another thread or process has held {name} for over {wait_s:g} s")
        with acquired:
            if refusal := self.refusal():
                raise PermissionError(refusal)
            yield
