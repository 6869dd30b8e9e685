"""A simulated app on a real bridge, in which one release crashes or runs slowly. The bridge has no hook for either."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from shrinkship.fleet import Phone
from shrinkship_bridge import UpdateResult
from shrinkship_bridge.local.cache import Cache
from shrinkship_bridge.local.device import Clock
from shrinkship_bridge.local.space_note import SpaceNote
from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.protocol.config import DeviceConfig


@dataclass(frozen=True)
class Fault:
    """What is wrong with `release` on one device. `files` are its variants' files, by name."""

    release: int
    files: Mapping[str, File]
    crashes: bool = False
    slowdown: float = 1


class _SimulatedCrash(BaseException):
    """Ends the simulated process."""


class _FaultClock(Clock):
    """A clock that works out `slowdown` at each read, which is how faults are injected.

    The bridge reads it as a trial begins, after its state has named the file on trial. So the callback can tell whether
    that file is the faulty one, and slow it down or crash.
    """

    def __init__(self, now: Callable[[], float], slowdown: Callable[[], float]) -> None:
        self._now, self._slowdown = now, slowdown

    @property
    def slowdown(self) -> float:  # type: ignore[override]
        return self._slowdown()


class SimulatedApp:
    """An app that opens the model at each launch, and checks in if that is due. Between launches the model is closed.

    `secret` decides whether the device is in a rollout's share. `exposed` says that the faulty release has run on it,
    or crashed it.
    """

    def __init__(
        self, config: DeviceConfig, model: str, folder: Path, phone: Phone, secret: str, now: Callable[[], float]
    ) -> None:
        self.fault: Fault | None = None
        self.exposed = False
        self.next_check_in = 0.0
        self.release: int | None = None
        self._now, self._phone = now, phone
        self._cache = Cache(folder / model, None, False, config.origin, SpaceNote(None, None))
        self._cache.edit(lambda state: replace(state, secret=secret))
        self._model = phone.open(config, model, folder, _FaultClock(now, self._slowdown))
        self._model.close()

    def launch(self) -> UpdateResult | None:
        """Launch the app, and return the result of its check-in if it made one.

        A crash ends the launch, except in a new install: its user opens it again until it has started once.
        """
        while True:
            try:
                return self._launch_once()
            except _SimulatedCrash:
                self._cache.exit_note.write_bytes(b"")  # a real crash would leave no record of a clean exit
                if self.next_check_in:
                    return None

    def holds(self, release: int) -> bool:
        """Whether it runs the release, or will try it at its next launch."""
        pending = self._cache.state().pending
        return release in (self.release, pending and pending.release)

    def _launch_once(self) -> UpdateResult | None:
        with self._model as model:
            model.reload()
            self._record_running(model.release)
            if self._now() < self.next_check_in:
                return None
            result = model.update()
            if result.status == "pending" and self._is_rollback(result):
                model.reload()
            self._record_running(model.release)
        self.next_check_in = self._now() + result.check_after_s
        return result

    def _is_rollback(self, result: UpdateResult) -> bool:
        return (result.release or 0) < (self.release or 0)

    def _record_running(self, release: int | None) -> None:
        self.release = release
        self.exposed |= self.fault is not None and self.fault.release == release

    def _slowdown(self) -> float:
        state, fault = self._cache.state(), self.fault
        if fault and state.on_trial:
            is_faulty = any(file.sha256 == state.on_trial.file for file in fault.files.values())
            self.exposed |= is_faulty
            if is_faulty and fault.crashes:
                raise _SimulatedCrash
        else:
            is_faulty = bool(fault and state.active and state.active.release == fault.release)
        return self._phone.slowdown * (fault.slowdown if fault and is_faulty else 1)
