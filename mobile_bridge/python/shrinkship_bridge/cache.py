"""One model's folder on the device, with the release bundled in the app as a read-only part of it."""

import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from shrinkship_bridge.disk import newer_format, read_json, size_of, write_file, write_json
from shrinkship_bridge.errors import FormatError, StorageError
from shrinkship_bridge.manifest import Manifest
from shrinkship_bridge.state import ModelSet, State
from shrinkship_bridge.usage import Journal
from shrinkship_bridge.wire import MB, File, decode

BUNDLE_MANIFEST = "manifest.json"
_FOR_EVER = -1


class _Envelope(Struct):
    payload: bytes


class NoRoomError(StorageError):
    """`missing` is how many more bytes it would take."""

    def __init__(self, message: str, missing: float) -> None:
        super().__init__(message)
        self.missing = missing


class Cache:
    """Readers take no lock. `state.lock` guards short edits and trials, and `update.lock` guards the file folders."""

    def __init__(self, folder: Path, bundle: Path | None, durable: bool, enrolled_space: str | None) -> None:
        self._durable = durable
        self._enrolled_space = enrolled_space
        self.folder = folder
        self.bundle = bundle
        self.files = folder / "files"
        self.partial = folder / "partial"
        self._state_file = folder / "state.json"
        self._journal_file = folder / "reports.json"

    def refusal(self) -> str | None:
        """Why the folder must stay as it is, if a newer Shrinkship wrote it. `editing` and `updating` then raise."""
        return newer_format(self._state_file) or newer_format(self._journal_file)

    def state(self) -> State:
        state = read_json(self._state_file, State) or State(secret=os.urandom(32).hex())
        return replace(state, space=state.space or self._enrolled_space)

    def save(self, state: State) -> State:
        """The caller holds `editing`."""
        write_json(self._state_file, state, self._durable)
        return state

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

    def editing(self, wait_s: float = _FOR_EVER) -> contextlib.AbstractContextManager[None]:
        return self._locked("state.lock", wait_s)

    def updating(self) -> contextlib.AbstractContextManager[None]:
        return self._locked("update.lock", _FOR_EVER)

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
        """What the cache holds besides the named files and unfinished downloads. The caller holds `updating`."""
        folders = ((self.files, files), (self.partial, partial))
        return [path for folder, kept in folders for path in folder.iterdir() if path.name not in kept]

    @contextlib.contextmanager
    def _locked(self, name: str, wait_s: float) -> Iterator[None]:
        from filelock import FileLock  # slow to import, and a plain open takes no lock

        for folder in (self.files, self.partial):
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / name, timeout=wait_s):
            if refusal := self.refusal():
                raise PermissionError(refusal)
            yield


def manifest_in(signed: bytes) -> Manifest:
    """Read a manifest that was verified when it arrived, or came inside the app. Needs no crypto library."""
    return decode(decode(signed, _Envelope, "the signed manifest").payload, Manifest, "the manifest")
