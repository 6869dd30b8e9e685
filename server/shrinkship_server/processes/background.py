"""What a worker does between requests: refresh its catalogue, run the guard, and close days.

Every worker of every replica does all three, with no leader. That is safe because the guard stops a release by
compare-and-swap, and a row of an open day is counted only by the process that deletes it.
"""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from shrinkship_registry.admin.rollouts import Rollout
from shrinkship_registry.field.sums import close_days, today
from shrinkship_registry.registry import Registry
from shrinkship_registry.rollouts import read_rollouts
from shrinkship_server.catalogue import REFRESH_S, Catalogue
from shrinkship_server.guard import run_guard
from shrinkship_server.monitoring import metrics

ROUND_S = 1.0
CLOSE_S = 60.0

_log = logging.getLogger(__name__)


def start_background_tasks(registry: Registry, catalogue: Catalogue) -> Callable[[], None]:
    """Start the tasks on threads. Returns a function that stops them, and waits for any that is running."""
    stopping = threading.Event()
    # A thread each, so that closing a large day holds up neither of the others.
    threads = [
        threading.Thread(target=_repeat, args=(name, task, wait_s, stopping), name=name, daemon=True)
        for name, task, wait_s in (
            ("reading the rollouts", catalogue.read, REFRESH_S),
            ("the guard", partial(_guard_all, registry, catalogue), ROUND_S),
            ("closing days", lambda: close_days(registry, today()), CLOSE_S),
        )
    ]
    for thread in threads:
        thread.start()

    def stop() -> None:
        stopping.set()
        for thread in threads:
            thread.join()

    return stop


def _repeat(name: str, task: Callable[[], None], wait_s: float, stopping: threading.Event) -> None:
    failing, took_s = False, 0.0
    # However many candidates there are, a task takes at most a fifth of the worker's time.
    while not stopping.wait(max(wait_s, min(4 * took_s, CLOSE_S))):
        started = time.thread_time()  # not the clock, or a database that hung would also delay the recovery
        try:
            task()
        except Exception as error:  # a thread that ended here would leave rollouts unguarded in silence
            metrics.TASK_FAILURES.labels(name).inc()
            if not failing:
                _log.exception("%s failed, and will be tried again until it works: %s", name, error)
            failing = True
        else:
            if failing:
                _log.warning("%s works again", name)
            failing = False
        took_s = time.thread_time() - started


def _guard_all(registry: Registry, catalogue: Catalogue) -> None:
    failures: dict[Rollout, Exception] = {}
    for rollout in read_rollouts(registry):
        try:
            if run_guard(registry, rollout):
                catalogue.refresh()
        except Exception as error:  # one model's trouble must not leave the others unguarded
            failures[rollout] = error
    if failures:
        raise ExceptionGroup(f"guarding {', '.join(each.model for each in failures)}", list(failures.values()))
