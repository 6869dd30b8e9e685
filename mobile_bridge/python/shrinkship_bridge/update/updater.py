"""One update: check in, verify, download, hand over for trial, and report."""

import contextlib
import dataclasses
import random
from collections.abc import Callable

from shrinkship_bridge.cancellation import cancellable
from shrinkship_bridge.errors import Deferred, FormatError, NetworkError, ShrinkshipError, StorageError, TrustError
from shrinkship_bridge.local.cache import BusyError
from shrinkship_bridge.local.context import ModelContext
from shrinkship_bridge.local.installed import Installed, bundled_sets, installed_sets
from shrinkship_bridge.protocol.basics import MB, decode
from shrinkship_bridge.protocol.manifest import SignedVariant
from shrinkship_bridge.protocol.offer import Denied, Offer, OfferedRelease
from shrinkship_bridge.protocol.profile import Profile
from shrinkship_bridge.rules.backoff import next_check_s
from shrinkship_bridge.rules.releases import wanted_releases
from shrinkship_bridge.rules.state import (
    ModelSet,
    State,
    is_allowed,
    is_recalled,
    must_leave,
    needs_consent,
    waives_consent,
)
from shrinkship_bridge.rules.transitions import after_check_in, after_day, after_offer, after_ranking, with_running
from shrinkship_bridge.rules.variants import last_failure, shortlist
from shrinkship_bridge.update import send_reports
from shrinkship_bridge.update.download import Downloader, Hooks
from shrinkship_bridge.update.installer import Installer, Option, with_trusted_keys
from shrinkship_bridge.update.result import Status, UpdateResult
from shrinkship_bridge.update.transport import Transport

MAX_OFFER_BYTES = 4 * MB


class Update:
    """`running` is the set in use. `ensure_loaded` activates the best one if there is none, and returns that in use."""

    def __init__(
        self,
        context: ModelContext,
        hooks: Hooks,
        running: Installed | None,
        ensure_loaded: Callable[[], Installed | None],
    ) -> None:
        self._context = context
        self._cache = context.cache
        self._hooks = hooks
        self._was_idle = running is None
        self._running = running
        self._ensure_loaded = ensure_loaded
        self._transport = Transport(context.config.server, context.allow_http, context.timeout_s, hooks.cancel)
        self._offer: Offer | None = None
        self._downloader: Downloader | None = None
        self._rejected: dict[str, str] = {}
        self._awaiting_consent: list[Option] = []

    def run(self) -> UpdateResult:
        if left := self._cache.state().pause.left(self._context.clock.now()):
            result = self._result("deferred", f"the server asked for a pause, of which {left:.0f} s are left")
            return dataclasses.replace(self._going_back(result), check_after_s=left)
        with contextlib.closing(self._transport), cancellable(self._hooks.cancel):
            try:
                if refusal := self._cache.refusal():  # before the speed probe, which writes to the cache
                    raise StorageError(f"the cache cannot be written: {refusal}")
                result = self._attempt(self._context.profile())
            except Deferred as deferred:
                result = self._result("deferred", str(deferred))
            except ShrinkshipError as error:
                result = self._failure(error)
            return self._scheduled(self._going_back(result))

    def _attempt(self, profile: Profile) -> UpdateResult:
        try:
            with self._cache.updating(self._context.timeout_s):
                return self._attempt_locked(profile)
        except OSError as error:
            if not self._cache.refusal():
                self._note_recalls(profile)
            if isinstance(error, BusyError):
                raise Deferred(str(error)) from error
            raise StorageError(f"the cache cannot be written: {error}") from error

    def _attempt_locked(self, profile: Profile) -> UpdateResult:
        context, clock, segment = self._context, self._context.clock, profile.to_segment()
        running = self._running.set if self._running else None
        self._cache.edit(lambda state: with_trusted_keys(context, with_running(state, running)))
        noted, offer = self._cache.recalls.all(), self._check_in(profile)

        def told(state: State) -> State:
            return after_day(after_ranking(after_offer(state, offer, clock.now()), offer, profile), clock.today())

        self._cache.edit(told)
        self._cache.recalls.remove(noted)
        if context.reporting:
            # Before any download or trial, which may never end: the rollout guard is waiting for these.
            send_reports.send_trials(context, self._transport, segment)
            send_reports.send_usage(context, self._transport, segment)
        self._downloader = Downloader(context, self._transport, offer, self._url(profile), self._hooks)
        installer = Installer(context, self._downloader, profile)
        try:
            result = self._follow(offer, profile, installer)
        except Deferred as deferred:
            result = self._result("deferred", str(deferred))
        except NetworkError as error:
            if error.ends_update:  # trial reports can wait for a better connection
                raise
            result = self._failure(error)
        with contextlib.suppress(Deferred, BusyError):  # the next update does both
            if context.reporting:
                send_reports.send_trials(context, self._transport, segment)
            installer.delete_unneeded(self._running)
        return result

    def _check_in(self, profile: Profile) -> Offer:
        self._offer = decode(self._transport.get(self._url(profile), MAX_OFFER_BYTES), Offer, "the offer")
        return self._offer

    def _url(self, profile: Profile) -> str:
        context = self._context
        server = context.config.server.rstrip("/")
        return f"{server}/v1/offers/{context.model}/{context.contract}/{profile.to_segment()}"

    def _note_recalls(self, profile: Profile) -> None:
        """A withdrawal holds even where the state cannot be saved."""
        offer = self._offer or self._check_in(profile)
        held = [*self._cache.state().sets, *([self._running.set] if self._running else [])]
        held += bundled_sets(self._context, {})
        self._cache.recalls.add(Denied(each.variant, each.release) for each in held if is_recalled(offer, each))

    def _follow(self, offer: Offer, profile: Profile, installer: Installer) -> UpdateResult:
        """Take the candidate if it is meant for this device and works on it, and otherwise the stable release."""
        self._running = self._ensure_loaded()
        state = self._cache.state()
        best = next(installed_sets(self._context, state, {}), None)
        good = best.set if best and is_allowed(state, best.set) and not best.set.foreign else None
        error: ShrinkshipError | None = None
        reason = "" if good else offer.note or "the server offers no release that this device may use"
        for offered in wanted_releases(offer, state, self._context.model, profile, good):
            held = good if good and good.manifest == offered.manifest else None
            try:
                if result := self._install(self._options(offered, held, profile, installer), profile, installer):
                    return result
            except (FormatError, StorageError, TrustError) as refused:
                error = error or refused
                continue
            if not held:
                why = self._context.device.explain(self._rejected)
                reason = f"no variant of release {offered.release} fits this device: {why}"
        leaving = not good and waives_consent(state, self._context.contract)
        if leaving and (result := self._install(self._awaiting_consent, profile, installer)):
            return result
        return self._failure(error) if error else self._unchanged(best, reason)

    def _options(
        self, offered: OfferedRelease, held: ModelSet | None, profile: Profile, installer: Installer
    ) -> list[Option]:
        """What to try of a release. `held` is the variant of it that the device has already."""
        rejected = dict(offered.rejected)
        if not held or not self._rejected:  # why a newer release lost matters more
            self._rejected = rejected
        if not offered.choices:
            return []
        manifest = installer.verified(offered)
        listed = shortlist(offered.choices, manifest, self._cache.state(), profile, held, self._context.clock.now())
        rejected |= listed.rejected
        self._awaiting_consent += [Option(offered, manifest, *each) for each in listed.awaiting_consent]
        return [Option(offered, manifest, *each) for each in listed.tries]

    def _install(self, options: list[Option], profile: Profile, installer: Installer) -> UpdateResult | None:
        """Install the first that passes. A device that runs a model leaves the trial to its next reload."""
        for option in options:
            new = installer.make_pending(option, self._running)
            if self._running:
                return self._about("pending", "", new, option.variant)
            self._running = self._ensure_loaded()
            if self._running:
                return self._result("activated")
            failure = last_failure(self._cache.state(), option.variant, profile)
            self._rejected[option.variant.name] = failure.reason if failure else "could not be tried"
        return None

    def _unchanged(self, best: Installed | None, reason: str) -> UpdateResult:
        """The result of an update that installed nothing."""
        running = self._running
        if best and running and not best.set.is_same(running.set):
            return self._about("pending", reason, best.set, best.variant)
        waiting = [(each.offered.release, each.variant) for each in self._awaiting_consent]
        if running and needs_consent(self._cache.state(), running.variant):
            waiting.append((running.set.release, running.variant))
        if waiting:
            release, variant = waiting[0]
            reason = f"release {release} does not match the enrolled templates; accept_space() allows that"
            return dataclasses.replace(self._result("needs_consent", reason), space=variant.space)
        if running is None:
            return self._result("unavailable", reason or "the model that the device holds could not be loaded")
        return self._result("activated" if self._was_idle else "unavailable" if reason else "current", reason)

    def _going_back(self, result: UpdateResult) -> UpdateResult:
        """Whatever else went wrong, a device that runs a withdrawn set and holds another has that one pending."""
        state, running = self._cache.state(), self._running
        if result.status in ("deferred", "failed") and running and must_leave(state, running.set):
            best = next(installed_sets(self._context, state, {}), None)
            if best and not best.set.is_same(running.set):
                pending = self._about("pending", result.reason, best.set, best.variant)
                return dataclasses.replace(pending, error=result.error)
        return result

    def _scheduled(self, result: UpdateResult) -> UpdateResult:
        pause = result.error.retry_after_s if isinstance(result.error, NetworkError) else 0
        failed, now, failures = result.error is not None, self._context.clock.now(), 1
        asked = self._offer.check_after_s if self._offer and not failed else pause
        try:
            failures = self._cache.edit(lambda state: after_check_in(state, failed, pause, now)).failed_updates
        except (OSError, Deferred):
            asked = pause
        return dataclasses.replace(result, check_after_s=next_check_s(asked, failures, random.SystemRandom().random()))

    def _failure(self, error: ShrinkshipError) -> UpdateResult:
        return dataclasses.replace(self._result("failed", str(error)), error=error)

    def _result(self, status: Status, reason: str = "") -> UpdateResult:
        if self._running:
            return self._about(status, reason, self._running.set, self._running.variant)
        return self._about(status, reason, None, None)

    def _about(self, status: Status, reason: str, held: ModelSet | None, variant: SignedVariant | None) -> UpdateResult:
        state = self._cache.state()
        return UpdateResult(
            status,
            release=held.release if held else None,
            variant=held.variant if held else None,
            tier=self._offer.tier if self._offer else None,
            downloaded_bytes=self._downloader.received if self._downloader else 0,
            patched=self._downloader.patched if self._downloader else False,
            reason=reason,
            rejected=self._rejected,
            stale_space=state.space if variant and needs_consent(state, variant) else None,
        )
