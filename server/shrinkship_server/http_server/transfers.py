"""The limit on bodies that pass through the app while a client sends or reads them: uploads, and downloads from S3."""

from time import monotonic

from shrinkship_server.http_server.connection import Connection
from shrinkship_server.monitoring import metrics

AT_ONCE = 8
YIELD_LAG_S = 2.0
FULL = "the server has too many uploads and downloads under way; try again shortly"


class Transfers:
    """The transfers under way. Each holds buffers, and an upload a thread too. Only a valid token gets this far."""

    def __init__(self) -> None:
        self._under_way: set[Connection] = set()

    def join(self, connection: Connection) -> bool:
        """Whether the connection may transfer. At the limit, one that has stalled is dropped to make room."""
        if connection not in self._under_way and len(self._under_way) >= AT_ONCE:
            now = monotonic()
            lags = {each: each.channel.lag_s(now) for each in self._under_way if each.channel.waiting}
            furthest = max(lags, key=lags.__getitem__, default=None)
            if furthest is None or lags[furthest] < YIELD_LAG_S:
                metrics.SHED.labels("publish").inc()
                return False
            metrics.DROPPED.labels("displaced").inc()
            furthest.channel.drop()
            self.leave(furthest)
        self._under_way.add(connection)
        return True

    def leave(self, connection: Connection) -> None:
        self._under_way.discard(connection)
