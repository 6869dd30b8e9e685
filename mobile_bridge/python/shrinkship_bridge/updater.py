"""One update: check in, verify, download, hand over for trial, and report."""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from shrinkship_bridge import reporter, trust
from shrinkship_bridge.cache import NoRoomError, manifest_in
from shrinkship_bridge.choice import last_failure, shortlist
from shrinkship_bridge.decisions import check_manifest, next_check_s, wanted_releases
from shrinkship_bridge.disk import size_of
from shrinkship_bridge.download import Downloader, Hooks
from shrinkship_bridge.errors import Deferred, FormatError, NetworkError, ShrinkshipError, StorageError, TrustError
from shrinkship_bridge.holdings import Holding, holdings
from shrinkship_bridge.manifest import Manifest
from shrinkship_bridge.offer import Offer, OfferedRelease
from shrinkship_bridge.profile import Profile
from shrinkship_bridge.result import Status, UpdateResult
from shrinkship_bridge.settings import Settings
from shrinkship_bridge.state import (
    ModelSet,
    State,
    after_check_in,
    after_day,
    after_key_removal,
    after_manifest,
    after_offer,
    in_good_standing,
    without_previous,
    worth_keeping,
)
from shrinkship_bridge.transport import Transport
from shrinkship_bridge.wire import MB, File, decode

MAX_OFFER_BYTES = 4 * MB


class Update:
    """`running` is the set in use. `ensure_loaded` activates the best one if there is none, and returns that in use."""

    def __init__(
        self, settings: Settings, hooks: Hooks, running: Holding | None, ensure_loaded: Callable[[], Holding | None]
    ) -> None:
        self._settings = settings
        self._cache = settings.cache
        self._hooks = hooks
        self._was_idle = running is None
        self._running = running
        self._ensure_loaded = ensure_loaded
        self._transport = Transport(settings.config.server, settings.allow_http, settings.timeout_s, hooks.cancel)
        self._offer: Offer | None = None
        self._downloader: Downloader | None = None
        self._rejected: dict[str, str] = {}
        self._consent: UpdateResult | None = None

    def run(self) -> UpdateResult:
        try:
            with contextlib.closing(self._transport), self._cache.updating():
                if left := self._cache.state().pause.left(self._settings.clock.now()):
                    result = self._result("deferred", f"the server asked for a pause, of which {left:.0f} s are left")
                    return dataclasses.replace(result, check_after_s=left)
                return self._scheduled(self._attempt())
        except OSError as error:
            result = self._failure(StorageError(f"the cache cannot be written: {error}"))
            return dataclasses.replace(result, check_after_s=next_check_s(0, 1, random.SystemRandom().random()))

    def _attempt(self) -> UpdateResult:
        settings, clock = self._settings, self._settings.clock
        profile = settings.profile()
        segment = profile.to_segment()
        url = f"{settings.config.server.rstrip('/')}/v1/offers/{settings.model}/{settings.contract}/{segment}"
        self._cache.edit(self._with_keys)
        try:
            self._offer = offer = decode(self._transport.get(url, MAX_OFFER_BYTES), Offer, "the offer")
        except ShrinkshipError as error:
            return self._failure(error)
        self._cache.edit(lambda state: after_day(after_offer(state, offer, clock.now()), clock.today()))
        if settings.reporting:
            # Before any download or trial, which may never end: the rollout guard is waiting for these.
            reporter.send_trials(settings, self._transport, segment)
            reporter.send_usage(settings, self._transport, segment)
        self._downloader = downloader = Downloader(settings, self._transport, offer, url, self._hooks)
        try:
            result = self._follow(offer, profile, downloader)
        except Deferred as deferred:
            result = self._result("deferred", str(deferred))
        except NetworkError as error:
            if error.ends_update:  # trial reports can wait for a better connection
                return self._failure(error)
            result = self._failure(error)
        if settings.reporting:
            reporter.send_trials(settings, self._transport, segment)
        with self._cache.editing():
            _delete(self._spare(self._cache.state(), downloader))
        return result

    def _follow(self, offer: Offer, profile: Profile, downloader: Downloader) -> UpdateResult:
        """Take the candidate if it is meant for this device and works on it, and otherwise the stable release."""
        self._running = self._ensure_loaded()
        state = self._cache.state()
        best = next((each.set for each in holdings(self._settings, state, {})), None)
        good = best if best and in_good_standing(state, best) else None
        error: ShrinkshipError | None = None
        reason = "" if good else offer.note or "the server offers no release that this device may use"
        for offered in wanted_releases(offer, state, self._settings.model, profile, best):
            held = good if good and good.release == offered.release else None
            try:
                if result := self._take(offered, held, profile, downloader):
                    return result
            except (FormatError, StorageError, TrustError) as refused:
                error = error or refused
                continue
            if not held:
                why = self._settings.device.explain(self._rejected)
                reason = f"no variant of release {offered.release} fits this device: {why}"
        if error:
            return self._failure(error)
        if best and self._running and not best.is_same(self._running.set):
            return self._result("pending", reason, best)
        if self._consent:
            return self._consent
        if self._running is None:
            return self._result("unavailable", reason or "the model that the device holds could not be loaded")
        return self._result("activated" if self._was_idle else "unavailable" if reason else "current", reason)

    def _take(
        self, offered: OfferedRelease, held: ModelSet | None, profile: Profile, downloader: Downloader
    ) -> UpdateResult | None:
        """Install the first choice that passes. `held` is the variant of this release that the device has already."""
        self._rejected = dict(offered.rejected)
        if not offered.choices:
            return None
        signed, manifest = self._verified(offered, downloader)
        listed = shortlist(offered.choices, manifest, self._cache.state(), profile, held, self._settings.clock.now())
        self._rejected |= listed.rejected
        if listed.consent and not self._consent:
            reason = f"release {offered.release} would void the enrolled templates; accept_space() allows that"
            self._consent = dataclasses.replace(self._result("needs_consent", reason), space=listed.consent)
        for choice, variant in listed.tries:
            cost = self._fetch([variant.file, *manifest.assets.values()], offered, downloader)
            self._cache.put(offered.manifest, signed)
            new = ModelSet(
                manifest.contract_hash,
                manifest.release,
                variant.name,
                offered.manifest,
                choice.stepped_down,
                downloaded_bytes=cost,
            )
            with self._cache.editing():
                self._cache.save(replace(self._cache.state(), pending=new))
            if self._running:
                return self._result("pending", about=new)
            self._running = self._ensure_loaded()
            if self._running:
                return self._result("activated")
            failure = last_failure(self._cache.state(), variant, profile)
            self._rejected[variant.name] = failure.reason if failure else "could not be tried"
        return None

    def _fetch(self, files: Sequence[File], offered: OfferedRelease, downloader: Downloader) -> int:
        """Short of room, delete leftovers, or the previous set too, but only if that makes enough."""
        try:
            return downloader.fetch(files, offered.patches)
        except NoRoomError as error:
            with self._cache.editing():
                for state in (self._cache.state(), without_previous(self._cache.state())):
                    if sum(map(size_of, spare := self._spare(state, downloader))) >= error.missing:
                        _delete(spare)  # first, as a full disk has no room for a new state file either
                        self._cache.save(state)
                        break
                else:
                    raise
        return downloader.fetch(files, offered.patches)

    def _verified(self, offered: OfferedRelease, downloader: Downloader) -> tuple[bytes, Manifest]:
        settings = self._settings
        signed = downloader.manifest(offered)
        manifest = trust.verify(signed, settings.config.trusted_keys)
        min_release = self._cache.state().min_releases.get(settings.contract, 0)
        check_manifest(manifest, settings.model, settings.contract, offered.release, min_release)
        self._cache.edit(lambda state: after_manifest(state, manifest))
        return signed, manifest

    def _with_keys(self, state: State) -> State:
        trusted = self._settings.config.trusted_keys
        keys = tuple(sorted(File.of_bytes("".join(pem.split()).encode()).sha256 for pem in trusted))
        if set(state.keys) - set(keys):
            still_signed = {}
            for held in state.sets:
                with contextlib.suppress(ShrinkshipError):
                    signed = self._cache.signed_manifest(held.manifest) or b""
                    manifest = manifest_in(signed) if held.bundled else trust.verify(signed, trusted)
                    still_signed[held.manifest.sha256] = manifest
            state = after_key_removal(state, still_signed)
        return replace(state, keys=keys)

    def _spare(self, state: State, downloader: Downloader) -> list[Path]:
        """The files that nothing in `state` needs. The caller holds `editing`."""
        kept = self._cache.files_of([*worth_keeping(state), *([self._running.set] if self._running else [])])
        return self._cache.all_but(kept | downloader.staged, downloader.unfinished)

    def _scheduled(self, result: UpdateResult) -> UpdateResult:
        pause = result.error.retry_after_s if isinstance(result.error, NetworkError) else 0
        now = self._settings.clock.now()
        state = self._cache.edit(lambda state: after_check_in(state, result.error is not None, pause, now))
        asked = self._offer.check_after_s if self._offer and not result.error else pause
        wait = next_check_s(asked, state.failed_updates, random.SystemRandom().random())
        return dataclasses.replace(result, check_after_s=wait)

    def _failure(self, error: ShrinkshipError) -> UpdateResult:
        return dataclasses.replace(self._result("failed", str(error)), error=error)

    def _result(self, status: Status, reason: str = "", about: ModelSet | None = None) -> UpdateResult:
        about = about or (self._running.set if self._running else None)
        return UpdateResult(
            status,
            release=about.release if about else None,
            variant=about.variant if about else None,
            tier=self._offer.tier if self._offer else None,
            downloaded_bytes=self._downloader.received if self._downloader else 0,
            patched=self._downloader.patched if self._downloader else False,
            reason=reason,
            rejected=self._rejected,
        )


def _delete(paths: Sequence[Path]) -> None:
    for path in paths:
        path.unlink()
