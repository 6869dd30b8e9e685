"""The log: one JSON object a line, on standard error. It has no line for a device's request."""

import logging
import traceback
from collections import Counter
from time import monotonic
from typing import Any

from flask import Response, request
from pythonjsonlogger.json import JsonFormatter

from shrinkship_bridge.redaction import redacted

REPEATS = 5  # of one warning or error in a second

_requests = logging.getLogger("shrinkship_server.requests")


class JsonLines(JsonFormatter):
    """Formats a record as JSON, without the data that an error may quote, such as a device's profile or report.

    A message is cut after its first line, since a database quotes rows after that. A traceback has only types and code.
    """

    def __init__(self) -> None:
        names = {"levelname": "level", "name": "logger", "process": "pid", "exc_info": "traceback"}
        super().__init__(["levelname", "name", "process", "message"], rename_fields=names, timestamp="time")

    def process_log_record(self, log_data: dict[str, Any]) -> dict[str, Any]:
        return log_data | {"message": redacted(log_data["message"].partition("\n")[0])}

    def formatException(self, ei: Any) -> str:
        return _trace(ei[1])


def _trace(error: BaseException) -> str:
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else filter(None, [error.__cause__])
    return "".join([*map(_trace, inner), *traceback.format_tb(error.__traceback__), f"{type(error).__name__}\n"])


class RepeatFilter(logging.Filter):
    """Limits repeats of a warning or error. A database outage fails thousands of requests a second, all alike."""

    def __init__(self) -> None:
        super().__init__()
        self._second, self._seen = 0, Counter[str]()

    def filter(self, record: logging.LogRecord) -> bool:
        if (second := int(monotonic())) != self._second:
            self._second, self._seen = second, Counter()
        self._seen[str(record.msg)] += 1
        return record.levelno < logging.WARNING or self._seen[str(record.msg)] <= REPEATS


def configure() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    handler.addFilter(RepeatFilter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("shrinkship_server").setLevel(logging.INFO)


def log_request(response: Response) -> Response:
    """Log an admin or dashboard request by its route's pattern, since the path or query may hold a profile."""
    fields = {"method": request.method, "route": str(request.url_rule), "status": response.status_code}
    _requests.info("request", extra=fields)
    return response
