"""Admission control: which threads answer each kind of request, and how many of a kind may be under way.

Each kind has threads of its own, so one that waits for the database or the disk holds up no other. Only the `transfer`
threads wait for a client, and uploads may hold only half of them.
"""

import functools
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from shrinkship_server.http_server import transfers
from shrinkship_server.http_server.answers import Answer, refusal
from shrinkship_server.http_server.connection import Connection
from shrinkship_server.http_server.gateway import Gateway
from shrinkship_server.http_server.requests import Request
from shrinkship_server.monitoring import metrics

THREADS = {
    "check_in": 2,
    "probe": 2,
    "report": 16,
    "file": 8,
    "publish": 8,
    "admin": 16,
    "dashboard": 16,
    "transfer": 2 * transfers.AT_ONCE,
}

_PROBES = ("/health", "/ready", "/metrics")
_BLOBS = "/v1/admin/blobs/"

_log = logging.getLogger(__name__)

FastPath = Callable[[Request], Awaitable[Answer | None]]


def kind_of(method: str, path: str) -> str:
    if path.startswith("/v1/offers/"):
        return "check_in"
    if path == "/v1/reports":
        return "report"
    if path.startswith("/v1/files/"):
        return "file"
    if path.startswith("/v1/admin/"):
        # Apart from the other admin routes, so that a rollback gets through while publishes pile up.
        slow = path.startswith(_BLOBS) or (method == "POST" and path.endswith(("/drafts", "/releases")))
        return "publish" if slow else "admin"
    return "probe" if path in _PROBES else "dashboard"


class Admission:
    """The handler of every request. It tries the kind's fast path on the event loop, and then the app on a thread."""

    def __init__(self, gateway: Gateway, fast_paths: Mapping[str, FastPath], connections: int) -> None:
        self._gateway, self._fast_paths = gateway, fast_paths
        self._threads = {kind: ThreadPoolExecutor(count, kind) for kind, count in THREADS.items()}
        self._under_way, self._limit = Counter[str](), connections // 4

    async def __call__(self, request: Request, connection: Connection) -> Answer:
        kind, started = kind_of(request.method, request.path), time.perf_counter()
        if self._under_way[kind] >= self._limit:
            metrics.SHED.labels(kind).inc()
            answer: Answer | None = refusal(
                503, f"the server has too many {kind} requests under way; try again shortly"
            )
        else:
            self._under_way[kind] += 1
            try:
                answer = await self._fast_paths[kind](request) if kind in self._fast_paths else None
                if answer is None:
                    streams = not request.complete or request.path.startswith(_BLOBS)
                    answer = await self._gateway.answer(
                        request, connection, self._threads["transfer" if streams else kind]
                    )
            except Exception:
                _log.exception("%s failed", kind)
                answer = refusal(500, "the server failed; its log has more")
            finally:
                self._under_way[kind] -= 1
        assert answer
        _timer(kind, answer.status)(time.perf_counter() - started)
        return answer


@functools.cache
def _timer(kind: str, status: int) -> Callable[[float], None]:
    return metrics.REQUESTS.labels(kind, status).observe
