"""The model as an app sees it."""

import contextlib
import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Self

from shrinkship_bridge import runtimes
from shrinkship_bridge.errors import InputError, NotReadyError, StorageError
from shrinkship_bridge.local.activation import Loaded, activate
from shrinkship_bridge.local.context import ModelContext
from shrinkship_bridge.local.installed import Installed, installed_sets
from shrinkship_bridge.protocol.contract import Contract
from shrinkship_bridge.protocol.report import SAMPLES
from shrinkship_bridge.rules.journal import Meter, Subject, with_usage
from shrinkship_bridge.rules.state import must_leave, stale_space
from shrinkship_bridge.rules.transitions import after_consent, after_use
from shrinkship_bridge.runtimes.inputs import Array, check_inputs
from shrinkship_bridge.update.result import UpdateResult

_models: "weakref.WeakSet[Model]" = weakref.WeakSet()


class Model:
    """A model that runs offline, and that `update` keeps current. `Bridge.model` makes one.

    It is safe to use from several threads, whose calls take turns, and after a fork. As a context manager, it closes at
    the end of the block.
    """

    def __init__(self, context: ModelContext) -> None:
        self._context = context
        self._lock = threading.RLock()
        self._loaded: Loaded | None = None
        self._meter: Meter | None = None
        self._save_meter: weakref.finalize[..., Model] | None = None
        self._reasons: dict[str, str] = {}
        self._closed = False
        self._loading = False
        _models.add(self)
        if not context.reporting:
            with contextlib.suppress(OSError):
                context.cache.drop_journal()
        self.reload()

    @property
    def ready(self) -> bool:
        """Whether a model is loaded, so that `run` can be called. If not, see `reason`."""
        return self._installed() is not None

    @property
    def reason(self) -> str:
        """Why the model is not ready, or why a better one was passed over at the last open or reload."""
        with self._lock:
            if self._closed:
                return "it was closed"
            reasons = self._context.device.explain(self._reasons)
            return reasons or ("" if self._loaded else "no release has been downloaded; call update()")

    @property
    def release(self) -> int | None:
        """The number of the loaded release, or None."""
        return installed.set.release if (installed := self._installed()) else None

    @property
    def variant(self) -> str | None:
        """The name of the loaded variant, or None."""
        return installed.variant.name if (installed := self._installed()) else None

    @property
    def stepped_down(self) -> str | None:
        """The lower tier whose floor the variant meets, if it misses that of the device's own tier."""
        return installed.set.stepped_down if (installed := self._installed()) else None

    @property
    def assets(self) -> dict[str, Path]:
        """The release's other files, such as labels. Read them again after `reload()`."""
        return dict(installed.assets) if (installed := self._installed()) else {}

    @property
    def contract(self) -> Contract:
        """The names, types, shapes and ranges of the inputs and outputs. Raises NotReadyError if none is loaded."""
        return self._require().installed.manifest.contract

    @property
    def space(self) -> str | None:
        """The embedding space of the outputs. Store it with each enrolled template."""
        return installed.variant.space if (installed := self._installed()) else None

    @property
    def threshold(self) -> float | None:
        """The match threshold against the app's enrolled templates, for a model that has one."""
        with self._lock:
            return self.threshold_for(self._require().enrolled_space or self.space) if self.ready else None

    @property
    def stale_space(self) -> str | None:
        """The embedding space of the app's templates, if a withdrawal has brought a variant that cannot match them.

        `threshold` is then None, until the app calls `accept_space(model.space)` and has its users enrol again.
        """
        with self._lock:
            loaded = self._loaded if self._installed() else None
            return stale_space(loaded.enrolled_space, loaded.installed.variant) if loaded else None

    def threshold_for(self, space: str | None) -> float | None:
        """The match threshold against templates enrolled in `space`, or None if they cannot be matched.

        Raises:
            NotReadyError: If no model is loaded.
        """
        variant = self._require().installed.variant
        return variant.threshold if variant.space in (space, None) else variant.cross_thresholds.get(space or "")

    def accept_space(self, space: str) -> None:
        """Allow variants of another embedding space. Once one runs, users must enrol again.

        Args:
            space: The `space` of a result whose status is "needs_consent".

        Raises:
            StorageError: If the consent cannot be saved.
        """
        with self._lock:
            try:
                state = self._context.cache.edit(lambda state: after_consent(state, str(space), self.space))
            except OSError as error:
                raise StorageError(f"the cache cannot be written: {error}") from error
            if self._loaded and space == self.space:
                self._loaded = dataclasses.replace(self._loaded, enrolled_space=state.space)

    def run(self, *inputs: object) -> list[Array]:
        """Run the model, with no network.

        Args:
            inputs: One array for each of the contract's inputs, in its order.

        Returns:
            One NumPy array for each output. Later calls do not change them.

        Raises:
            InputError: If a shape, type or value is outside the contract.
            NotReadyError: If no model is loaded.
            EngineError: If the runtime fails.
        """
        with self._lock:
            loaded = self._loaded or self._require()
            arrays = check_inputs(loaded.installed.manifest.contract, inputs)
            started = perf_counter()
            outputs = loaded.engine(arrays)
            seconds = perf_counter() - started
            (self._meter or self._start_meter(loaded)).add_call(seconds)
            return outputs

    def record_outcome(self, name: str, value: bool = True) -> None:
        """Note whether an outcome came true. A sample of each day's values is reported.

        Args:
            name: One of the contract's `outcomes`, such as "accepted".
            value: Whether it came true.

        Raises:
            InputError: If the contract has no such outcome.
            NotReadyError: If no model is loaded.
        """
        with self._lock:
            if name not in (declared := self.contract.outcomes):
                raise InputError(f"the contract has no outcome {name!r}; it has {', '.join(declared) or 'none'}")
            if self._context.reporting:
                (self._meter or self._start_meter(self._require())).add_outcome(str(name), value)

    def update(
        self,
        *,
        allow: Callable[[int], bool] | None = None,
        progress: Callable[[int, int], object] | None = None,
        cancel: threading.Event | None = None,
    ) -> UpdateResult:
        """Check in, download what is new, and send reports. This is the only call that uses the network.

        It blocks, and `run` goes on meanwhile. A new release waits for `reload()`, unless none is loaded or the one
        that runs has been withdrawn.

        Args:
            allow: Gets a download's size in bytes beforehand, and returns False to decline it.
            progress: Gets the bytes done and the total.
            cancel: Setting it ends the update soon. The next one resumes the download.

        Returns:
            What happened. A failure of the network, a signature or the disk is in the result, and is not raised.

        Raises:
            NotReadyError: If the model was closed.
        """
        from shrinkship_bridge.update.download import Hooks  # these bring in the network and crypto libraries
        from shrinkship_bridge.update.updater import Update

        with self._lock:
            if self._closed:
                self._require()
            self._stop_meter()
        result = Update(self._context, Hooks(allow, progress, cancel), self._installed(), self._ensure_loaded).run()
        if result.status == "pending":
            with self._lock:
                if self._loaded and must_leave(self._context.cache.state(), self._loaded.installed.set):
                    self.reload()
        return result

    def reload(self) -> bool:
        """Unload the model, then load the best one held, trying a pending one first. Returns `ready`."""
        with self._lock:
            self._stop_meter()
            self._closed = False
            return self._is_only_copy() or self._load() is not None

    def close(self) -> None:
        """Free the model's memory, and save the day's samples. `reload()` opens it again."""
        with self._lock:
            self._stop_meter()
            self._loaded = None
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ensure_loaded(self) -> Installed | None:
        with self._lock:
            return self._installed() or (None if self._closed else self._load())

    def _is_only_copy(self) -> bool:
        """Whether the cache has been cleared under the loaded model, so that unloading it would leave none."""
        context, is_gone = self._context, self._loaded is not None and not self._loaded.installed.path.exists()
        return is_gone and not any(installed_sets(context, context.cache.state(), {}))

    def _load(self) -> Installed | None:
        self._loading, self._loaded, self._reasons = True, None, {}
        try:
            self._loaded = activate(self._context, self._reasons)
        finally:
            self._loading = False
        return self._installed()

    def _installed(self) -> Installed | None:
        with self._lock:
            if self._loading:  # on a thread that a fork has left behind
                self._load()
            return self._loaded.installed if self._loaded else None

    def _after_fork(self) -> None:
        """Only the forking thread lives on, so a lock that another held would stay locked."""
        if self._save_meter:  # the parent saves the calls so far
            self._save_meter.detach()
        self._meter = self._save_meter = None
        if self._lock.acquire(blocking=False):
            self._lock.release()
            return
        self._lock = threading.RLock()
        if self._loaded:
            self._loaded = dataclasses.replace(self._loaded, engine=_loaded_again(self._loaded))

    def _require(self) -> Loaded:
        with self._lock:
            self._installed()
            if self._loaded is None:
                raise NotReadyError(f"the model {self._context.model!r} is not ready: {self.reason}")
            return self._loaded

    def _start_meter(self, loaded: Loaded) -> Meter:
        clock = self._context.clock
        self._meter = Meter(Subject.of(loaded.installed.set), clock.today(), 1000 * clock.slowdown)
        reporting = self._context.reporting and not loaded.installed.set.foreign
        # Also runs at exit, for the many apps that never call close().
        self._save_meter = weakref.finalize(self, _save, self._context, self._meter, reporting)
        return self._meter

    def _stop_meter(self) -> None:
        if self._save_meter:
            self._save_meter()
        self._meter = self._save_meter = None


def _loaded_again(loaded: Loaded) -> runtimes.Engine:
    """For an engine that was in the middle of a call. It is kept, since freeing it is no safer than calling it."""
    load = functools.cache(lambda: runtimes.load(loaded.installed.variant.runtime, loaded.installed.path))
    return lambda inputs: load()(inputs)


def _after_fork() -> None:
    for model in _models:
        model._after_fork()


os.register_at_fork(after_in_child=_after_fork)


def _save(context: ModelContext, meter: Meter, reporting: bool) -> None:
    """The state learns how many calls were slow, whether or not the app reports."""
    cache, usage = context.cache, meter.usage()
    budget = context.latency_budget(cache.state())
    if not budget and not reporting:
        return
    with contextlib.suppress(OSError), cache.editing():
        if budget:
            about, calls = usage.subject, usage.times_ms.count
            slow = calls * usage.times_ms.above(budget) / SAMPLES
            cache.save(after_use(cache.state(), about.release, about.variant, usage.day, calls, slow))
        if reporting:
            cache.save_journal(with_usage(cache.journal(), usage, context.clock.today()))
