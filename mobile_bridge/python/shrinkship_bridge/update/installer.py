"""An update's work on the cache: verify a manifest, make room for a variant's files, and make it the pending set."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from shrinkship_bridge.disk import size_of
from shrinkship_bridge.errors import ShrinkshipError
from shrinkship_bridge.local.cache import NoRoomError
from shrinkship_bridge.local.context import ModelContext
from shrinkship_bridge.local.installed import Installed
from shrinkship_bridge.protocol import signatures
from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.protocol.manifest import Manifest, SignedVariant, manifest_in
from shrinkship_bridge.protocol.offer import Choice, OfferedRelease
from shrinkship_bridge.protocol.profile import Profile
from shrinkship_bridge.rules.releases import check_manifest
from shrinkship_bridge.rules.state import ModelSet, State, sets_to_keep
from shrinkship_bridge.rules.transitions import after_download, after_key_removal, without_previous
from shrinkship_bridge.update.download import Downloader


class Option(NamedTuple):
    """A variant that the device could install."""

    offered: OfferedRelease
    manifest: Manifest
    choice: Choice
    variant: SignedVariant


class Installer:
    """The caller holds the cache's `updating` lock."""

    def __init__(self, context: ModelContext, downloader: Downloader, profile: Profile) -> None:
        self._context = context
        self._cache = context.cache
        self._downloader = downloader
        self._profile = profile
        self._signed: dict[File, bytes] = {}

    def verified(self, offered: OfferedRelease) -> Manifest:
        context = self._context
        signed = self._signed[offered.manifest] = self._downloader.manifest(offered)
        manifest = signatures.verify(signed, context.config.trusted_keys)
        min_release = self._cache.state().min_releases.get(context.contract, 0)
        check_manifest(manifest, context.model, context.contract, offered.release, min_release)
        return manifest

    def make_pending(self, option: Option, running: Installed | None) -> ModelSet:
        offered, manifest, choice, variant = option
        cost = self._fetch([variant.file, *manifest.assets.values()], offered, running)
        self._cache.put(offered.manifest, self._signed[offered.manifest])
        new = ModelSet(
            manifest.contract_hash,
            manifest.release,
            variant.name,
            offered.manifest,
            choice.stepped_down,
            downloaded_bytes=cost,
        )
        if running and (running.set.release, running.variant.file) == (manifest.release, variant.file):
            # Only the signatures differ, and a failed trial would block the file that runs.
            new = replace(new, passed_on=running.set.passed_on, p95_ms=running.set.p95_ms)
        self._cache.edit(lambda state: after_download(state, new, self._profile, self._context.clock.now()))
        return new

    def delete_unneeded(self, running: Installed | None) -> None:
        with self._cache.editing():
            _delete(self._all_but(sets_to_keep(self._cache.state()), running))

    def _fetch(self, files: Sequence[File], offered: OfferedRelease, running: Installed | None) -> int:
        """Short of room, delete leftovers, then failed sets, then the previous set: the least that makes enough."""
        try:
            return self._downloader.fetch(files, offered.patches)
        except NoRoomError as error:
            with self._cache.editing():
                whole = self._cache.state()
                reduced = without_previous(whole)
                for state, kept in ((whole, sets_to_keep(whole)), (whole, whole.sets), (reduced, reduced.sets)):
                    if sum(map(size_of, spare := self._all_but(kept, running))) >= error.missing:
                        _delete(spare)  # first, as a full disk has no room for a new state file either
                        self._cache.save(state)
                        break
                else:
                    raise
        return self._downloader.fetch(files, offered.patches)

    def _all_but(self, sets: Sequence[ModelSet], running: Installed | None) -> list[Path]:
        """The files that none of these needs. The caller holds `editing`."""
        kept = self._cache.files_of([*sets, *([running.set] if running else [])])
        return self._cache.all_but(kept | self._downloader.staged, self._downloader.unfinished)


def with_trusted_keys(context: ModelContext, state: State) -> State:
    """Note the keys that the app trusts. If it has dropped one, judge the held sets again."""
    trusted = context.config.trusted_keys
    keys = tuple(sorted(File.of_bytes("".join(pem.split()).encode()).sha256 for pem in trusted))
    if set(state.keys) - set(keys):
        still_signed = {}
        for held in state.sets:
            with contextlib.suppress(ShrinkshipError):
                signed = context.cache.signed_manifest(held.manifest) or b""
                manifest = manifest_in(signed) if held.bundled else signatures.verify(signed, trusted)
                still_signed[held.manifest.sha256] = manifest
        state = after_key_removal(state, still_signed)
    return replace(state, keys=keys)


def _delete(paths: Sequence[Path]) -> None:
    for path in paths:
        path.unlink()
