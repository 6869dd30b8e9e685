"""Prometheus metrics. Every label has a few fixed values, so none can name a model, a chip or a device.

Each of several workers writes to its own file in the folder that `FOLDER` names, and any of them adds them up.
"""

import os

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

FOLDER = "PROMETHEUS_MULTIPROC_DIR"

_own = CollectorRegistry()

REQUESTS = Histogram(
    "shrinkship_request_seconds",
    "Time in the app until the answer starts.",
    ["kind", "status"],
    buckets=(0.001, 0.005, 0.025, 0.1, 0.3, 1, 5, 30),
    registry=_own,
)
SHED = Counter("shrinkship_shed_requests", "Requests refused as their kind was at its limit.", ["kind"], registry=_own)
DROPPED = Counter("shrinkship_dropped_connections", "Connections that the server ended.", ["cause"], registry=_own)
OFFERS_MADE = Counter("shrinkship_offers_made", "Check-ins that the worker's cache could not answer.", registry=_own)
REPORTS = Counter("shrinkship_reports", "Reports that were stored, dropped or failed.", ["result"], registry=_own)
COMMITS = Histogram(
    "shrinkship_report_commit_seconds",
    "Transactions that add reports.",
    buckets=(0.005, 0.025, 0.1, 0.3, 1, 5),
    registry=_own,
)
TASK_FAILURES = Counter("shrinkship_chore_failures", "Failed rounds of background work.", ["chore"], registry=_own)
CATALOGUE_READ = Gauge(
    "shrinkship_catalogue_read_timestamp_seconds",
    "When the worker that is furthest behind last read the rollouts.",
    multiprocess_mode="livemin",
    registry=_own,
)


def exposition() -> bytes:
    if FOLDER not in os.environ:
        return generate_latest(_own)
    workers = CollectorRegistry()
    multiprocess.MultiProcessCollector(workers)  # type: ignore[no-untyped-call]
    return generate_latest(workers)
