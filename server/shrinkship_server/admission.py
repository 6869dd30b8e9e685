"""Around every request: limits on how many of a kind run at once, `Retry-After`, and the count of answers.

A request that waits for the database, for its body or for a slow reader holds a thread. Each such kind has a share of
the worker's threads, and the rest are left for check-ins and probes, which wait for nothing.
"""

import functools
import time
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug.wsgi import ClosingIterator

from shrinkship_registry.admin.common import Problem
from shrinkship_server import metrics
from shrinkship_server.bodies import json_response

AT_ONCE = {"report": 512, "file": 64, "publish": 8, "admin": 16, "dashboard": 16}
THREADS = sum(AT_ONCE.values()) + 8
RETRY_AFTER_S = 5

_PROBES = ("/health", "/ready", "/metrics")


def kind_of(method: str, path: str) -> str:
    if path.startswith("/v1/offers/"):
        return "check_in"
    if path == "/v1/reports":
        return "report"
    if path.startswith("/v1/files/"):
        return "file"
    if path.startswith("/v1/admin/"):
        # Apart from the other admin routes, so that a rollback gets through while uploads pile up.
        slow = path.startswith("/v1/admin/blobs/") or (method == "POST" and path.endswith(("/drafts", "/releases")))
        return "publish" if slow else "admin"
    return "probe" if path in _PROBES else "dashboard"


class Admission:
    def __init__(self, app: WSGIApplication) -> None:
        self._app = app
        self._places = {kind: _free_places(count) for kind, count in AT_ONCE.items()}

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        kind, started = kind_of(environ["REQUEST_METHOD"], environ["PATH_INFO"]), time.perf_counter()

        def start(status: str, headers: list[tuple[str, str]], *error: Any) -> Callable[[bytes], object]:
            if status.startswith("503"):
                headers.append(("Retry-After", str(RETRY_AFTER_S)))
            _timer(kind, status[:3])(time.perf_counter() - started)
            return start_response(status, headers, *error)

        places = self._places.get(kind)
        if places is None:
            return self._app(environ, start)
        try:
            places.get_nowait()
        except Empty:
            metrics.SHED.labels(kind).inc()
            refusal = Problem(f"the server has too many {kind} requests under way; try again shortly")
            return json_response(refusal, 503)(environ, start)
        try:
            body = self._app(environ, start)
        except BaseException:
            places.put(None)
            raise
        if isinstance(body, list):
            places.put(None)
            return body
        return ClosingIterator(body, lambda: places.put(None))


def _free_places(count: int) -> SimpleQueue[None]:
    """A semaphore that is cheaper than `threading`'s."""
    places = SimpleQueue[None]()
    for _ in range(count):
        places.put(None)
    return places


@functools.cache
def _timer(kind: str, status: str) -> Callable[[float], None]:
    return metrics.REQUESTS.labels(kind, status).observe
