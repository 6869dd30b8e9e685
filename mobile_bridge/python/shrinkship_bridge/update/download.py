"""Bring an offer's files into the cache. Nothing enters `files/` before its hash matches."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urljoin

from shrinkship_bridge.disk import read_json, size_of, write_json
from shrinkship_bridge.errors import Deferred, FormatError, NetworkError, PatchError, TrustError
from shrinkship_bridge.local.cache import NoRoomError
from shrinkship_bridge.local.context import ModelContext
from shrinkship_bridge.patch import PATCH_FORMAT, apply_patch
from shrinkship_bridge.protocol import signatures
from shrinkship_bridge.protocol.basics import EMPTY, MB, File
from shrinkship_bridge.protocol.offer import Offer, OfferedRelease, Patch
from shrinkship_bridge.protocol.packed import unpack
from shrinkship_bridge.rules.fetched import Fetched
from shrinkship_bridge.rules.patch_chain import cheapest_chain
from shrinkship_bridge.update.transport import FILE_REDIRECTS, Transport

MAX_MANIFEST_BYTES = 4 * MB
_TRIES = 4


@dataclass(frozen=True)
class Hooks:
    """The app's callbacks for a download. See `Model.update`."""

    allow: Callable[[int], bool] | None
    progress: Callable[[int, int], object] | None
    cancel: threading.Event | None


class Downloader:
    """The downloads of one update. All that `transport` has received by now is the check-in.

    `received` counts their bodies as they travelled, with the check-in's if there were any. `unfinished` names the
    patches of a fetch that was cut short.
    """

    def __init__(self, context: ModelContext, transport: Transport, offer: Offer, offer_url: str, hooks: Hooks) -> None:
        self._context = context
        self._cache = context.cache
        self._transport = transport
        self._offer = offer
        self._offer_url = offer_url
        self._hooks = hooks
        self.received = 0
        self.patched = False
        self.unfinished: set[str] = set()
        self._manifests: set[str] = set()
        self._results: set[str] = set()
        self._fetched_file = self._cache.folder / "fetched.json"
        self._check_in_bytes = self._uncharged_check_in = transport.received

    @property
    def staged(self) -> set[str]:
        """The hashes of files to keep for the next update: the offer's manifests, and what a cut fetch completed."""
        return self._manifests | self._results

    def manifest(self, offered: OfferedRelease) -> bytes:
        """The signed manifest, still to be verified. It is kept, so that an app that declines pays for it once."""
        file = offered.manifest
        self._manifests.add(file.sha256)
        if held := self._cache.signed_manifest(file):
            return held
        if file.size > MAX_MANIFEST_BYTES:
            raise FormatError(f"the offered manifest has {file.size} bytes, and the limit is {MAX_MANIFEST_BYTES}")
        signed = self._packed_manifest(file) or self._get(self._url(file), file.size)
        if File.of_bytes(signed) != file:
            raise TrustError("the downloaded manifest does not match its hash")
        signatures.verify(signed, self._context.config.trusted_keys)  # the cache keeps none that is not trusted
        with contextlib.suppress(OSError):  # on a full disk, the installer may still free room
            self._cache.put(file, signed)
        return signed

    def fetch(self, files: Sequence[File], patches: Sequence[Patch]) -> int:
        """Get the files that the cache lacks. Returns all that was downloaded since it last returned, in any update."""
        known = [each for each in patches if each.format == PATCH_FORMAT]
        chains = self._plan(files, known)
        self._results = {each.sha256 for each in files}
        try:
            self._follow(chains)
        except (PatchError, TrustError, NetworkError, NoRoomError) as error:
            offline = isinstance(error, NetworkError) and error.ends_update
            # A full download needs less room than a chain of several patches, and more than a single one.
            cramped = isinstance(error, NoRoomError) and max(map(len, chains)) == 1
            if offline or cramped or all(patch.base == EMPTY.sha256 for chain in chains for patch in chain):
                raise
            self.patched = False
            self._follow(self._plan(files, [each for each in known if each.base == EMPTY.sha256]))
        for file in files:
            # A file that only the bundle has would vanish with the app's next version.
            if (found := self._cache.find(file.sha256)) != self._cache.files / file.sha256:
                self._cache.put(file, found or b"")
        self._results = set()
        if cost := self._fetched().reported:
            write_json(self._fetched_file, Fetched(), durable=False)
            cost, self._uncharged_check_in = cost + self._uncharged_check_in, 0
        return cost

    def _packed_manifest(self, file: File) -> bytes | None:
        """None if the server has none, as one of version 0.1.0 does not, or if it is not the offered manifest."""
        sets = self._cache.state().sets
        held = (self._cache.signed_manifest(sets[0].manifest) if sets else None) or b""
        on_server = f"{self._context.config.server.rstrip('/')}/v1/files/{file.sha256}"
        try:
            signed = unpack(self._get(f"{on_server}/packed/{File.of_bytes(held).sha256}", file.size), held, file.size)
        except (NetworkError, FormatError) as error:
            # A CDN has the plain file while the server is away or busy.
            if isinstance(error, NetworkError) and error.ends_update and self._url(file) == on_server:
                raise
            return None
        return signed if File.of_bytes(signed) == file else None

    def _get(self, url: str, max_bytes: int) -> bytes:
        with self._counting(lambda received: received):
            return self._transport.get(url, max_bytes, FILE_REDIRECTS)

    @contextlib.contextmanager
    def _counting(self, size_of_file: Callable[[int], int]) -> Iterator[None]:
        """Add a download's bytes to `fetched.json`. `size_of_file` gives the size of the file that it completed."""
        before, completed = self._transport.received, 0
        try:
            yield
            completed = size_of_file(self._transport.received - before)
        finally:
            if count := self._transport.received - before:
                self.received = (self.received or self._check_in_bytes) + count
                with contextlib.suppress(OSError):
                    write_json(self._fetched_file, self._fetched().after(count, completed), durable=False)

    def _fetched(self) -> Fetched:
        return read_json(self._fetched_file, Fetched) or Fetched()

    def _plan(self, files: Sequence[File], patches: Sequence[Patch]) -> list[list[Patch]]:
        held = set(filter(self._cache.find, {each.base for each in patches} | {each.sha256 for each in files}))
        chains = []
        for file in files:
            chain = cheapest_chain(patches, held, file)
            if chain is None:
                raise FormatError(f"the offer has no download that this device can use for the file {file.sha256[:12]}")
            chains.append(chain)
            held.add(file.sha256)
        return chains

    def _follow(self, chains: list[list[Patch]]) -> None:
        steps = [patch for chain in chains for patch in chain]
        if not steps:
            return
        self.unfinished = {patch.file.sha256 for patch in steps}
        total = sum(patch.file.size for patch in steps)
        left = sum(max(patch.file.size - size_of(self._cache.partial / patch.file.sha256), 0) for patch in steps)
        # Each intermediate file of a chain is deleted once the next is made, so at most one is on disk.
        passing = {patch.target.sha256: patch.target.size for chain in chains for patch in chain[:-1]}
        room = left + sum(chain[-1].target.size for chain in chains if chain) + max(passing.values(), default=0)
        self._cache.require_room(room, self._context.max_cache_mb)
        if self._hooks.allow and left and not self._hooks.allow(left):
            raise Deferred(f"the app declined a download of {left} bytes")
        done = 0
        for patch in steps:
            path = self._download(patch.file, done, total)
            try:
                base = None if patch.base == EMPTY.sha256 else self._cache.find(patch.base)
                apply_patch(base, path, self._cache.files / patch.target.sha256, expected=patch.target)
            except (PatchError, OSError):
                path.unlink()
                raise
            path.unlink()
            if patch.base in passing:
                (self._cache.files / patch.base).unlink()
            done += patch.file.size
            self.patched |= base is not None

    def _download(self, file: File, done: int, total: int) -> Path:
        """Resume after a cut for as long as each try gets further, and start again if the pieces do not add up."""
        path = self._cache.partial / file.sha256
        path.touch()
        for tries_left in reversed(range(_TRIES)):
            had = size_of(path)
            try:
                if had < file.size:
                    with self._counting(lambda _: size_of(path)):
                        self._append(path, file, done, total)
            except OSError:  # the disk has filled up, and the app needs the room more than a later try does
                path.unlink()
                raise
            except NetworkError as error:
                if error.status in (200, 206, 416):  # too long, or no such range: what is on disk cannot be right
                    path.unlink()
                if error.status is not None or size_of(path) <= had or not tries_left:
                    raise
                continue
            if File.of(path) == file:
                return path
            path.write_bytes(b"")
            if not had:
                break
        path.unlink()
        raise TrustError(f"the download {file.sha256[:12]} does not match its hash")

    def _append(self, path: Path, file: File, done: int, total: int) -> None:
        request = self._transport.get_from(self._url(file), size_of(path), file.size)
        with request as (start, chunks), path.open("ab" if start else "wb") as stream:
            for chunk in chunks:
                stream.write(chunk)
                if self._hooks.progress:
                    self._hooks.progress(done + stream.tell(), total)

    def _url(self, file: File) -> str:
        try:
            return urljoin(self._offer_url, self._offer.urls.get(file.sha256, self._offer.files + file.sha256))
        except ValueError as error:
            raise FormatError(f"the offer has a file URL that is not valid: {error}") from error
