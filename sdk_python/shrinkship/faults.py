"""A simulated app on a real bridge, in which one release crashes or runs slowly. The bridge has no hook for either."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from shrinkship.fleet import Phone
from shrinkship_bridge import UpdateResult
from shrinkship_bridge.cache import Cache
from shrinkship_bridge.config import DeviceConfig
from shrinkship_bridge.device import Clock
from shrinkship_bridge.state import MAX_ATTEMPTS, before_trial
from shrinkship_bridge.wire import File


@dataclass(frozen=True)
class Fault:
    """What is wrong with `release` on one device. `files` are its variants' files, by name."""

    release: int
    files: Mapping[str, File]
    crashes: bool = False
    slowdown: float = 1


class _Clock(Clock):
    """The bridge reads `slowdown` as a trial begins, when the set on trial is the pending one."""

    def __init__(self, now: Callable[[], float], slowdown: Callable[[], float]) -> None:
        self._now, self._slowdown = now, slowdown

    @property
    def slowdown(self) -> float:  # type: ignore[override]
        return self._slowdown()


class App:
    """It opens the model at each launch, and checks in if that is due. Between launches it holds no memory.

    `secret` decides the device's cohorts. `exposed` says that the faulty release has run on it, or crashed it.
    """

    def __init__(
        self, config: DeviceConfig, model: str, folder: Path, phone: Phone, secret: str, now: Callable[[], float]
    ) -> None:
        self.fault: Fault | None = None
        self.exposed = False
        self.due = 0.0
        self.release: int | None = None
        self._now, self._phone = now, phone
        self._cache = Cache(folder / model, None, False, None)
        self._cache.edit(lambda state: replace(state, secret=secret))
        self._model = phone.open(config, model, folder, _Clock(now, self._slowdown))
        self._model.close()

    def launch(self) -> UpdateResult | None:
        """The result of the check-in, if there was one."""
        if self._dies():
            return None
        with self._model as model:
            model.reload()
            self._note(model.release)
            if self._now() < self.due:
                return None
            if not model.ready:
                self._mark_every_file()
            result = model.update()
            if result.status == "pending" and self._is_going_back(result):
                model.reload()
            self._note(model.release)
        self.due = self._now() + result.check_after_s
        return result

    def holds(self, release: int) -> bool:
        """Whether it runs the release, or will try it at its next launch."""
        pending = self._cache.state().pending
        return release in (self.release, pending and pending.release)

    def _dies(self) -> bool:
        """A process that dies in a trial leaves just this: the marker that the bridge wrote beforehand."""
        state, fault = self._cache.state(), self.fault
        if not (fault and state.pending and state.pending.release == fault.release):
            return False
        self.exposed, file = True, fault.files[state.pending.variant]
        if not fault.crashes or state.attempts.get(file.sha256, 0) >= MAX_ATTEMPTS:
            return False
        self._cache.edit(partial(before_trial, file=file))
        return True

    def _mark_every_file(self) -> None:
        """A device with no model tries its download within the update, so its crashes have to be there already."""
        if self.fault and self.fault.crashes:
            markers = {file.sha256: MAX_ATTEMPTS for file in self.fault.files.values()}
            self._cache.edit(lambda state: replace(state, attempts=state.attempts | markers))

    def _is_going_back(self, result: UpdateResult) -> bool:
        return (result.release or 0) < (self.release or 0)

    def _note(self, release: int | None) -> None:
        self.release = release
        if self.fault:
            tried = {release, *(block.set.release for block in self._cache.state().blocks)}
            self.exposed |= self.fault.release in tried

    def _slowdown(self) -> float:
        state = self._cache.state()
        held = state.pending or state.active
        faulty = self.fault.slowdown if self.fault and held and held.release == self.fault.release else 1
        return self._phone.slowdown * faulty
