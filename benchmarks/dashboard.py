"""How long the dashboard's pages take to render, with the sums of a large simulated fleet.

    python -m benchmarks.dashboard [--home DIR]

The fleet is that of `benchmarks.analytics`, and a home that is already filled is used as it is.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.analytics import MODEL, fill
from shrinkship_registry import rollouts, tokens
from shrinkship_registry.admin.rollouts import ChangeRequest, RollOut
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import newest_contracts
from shrinkship_server.app import create_app
from shrinkship_server.catalogue import Catalogue
from shrinkship_server.processes.admin_token import admin_token

PAGES = (
    "",
    "/releases/7",
    "/explain",
    "/changes/edit-tier?name=mid&min_ram_mb=6000&review=1",
    "/latency",
    "/latency?by=release",
    "/latency?by=chip",
    "/latency?chip=chip-007&days=45",
    "/fleet",
    "/fleet?by=chip",
    "/compare?base=6&candidate=7&by=tier",
    "/compare?base=6&candidate=7&by=chip",
)


def time_pages(registry: Registry, token: str) -> None:
    http = create_app(registry, Catalogue(registry)).test_client()
    with http.session_transaction("/dashboard/") as session:
        session["login"] = tokens.log_in(registry, token)
    print("| Page | kB | Median of 7, ms | CPU, ms |\n|---|---|---|---|")
    for page in PAGES:
        times = []
        for _ in range(7):
            start, used = time.perf_counter(), time.thread_time()
            response = http.get(f"/dashboard/models/{MODEL}{page}", buffered=True)
            times.append((time.perf_counter() - start, time.thread_time() - used))
        assert response.status_code == 200, response.text
        wall, cpu = (1000 * statistics.median(each) for each in zip(*times, strict=True))
        print(f"| `{page or '/'}` | {len(response.data) / 1000:.0f} | {wall:.0f} | {cpu:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        home = arguments.home or Path(folder)
        registry = Registry.open(home)
        if MODEL not in newest_contracts(registry):
            fill(registry)
        for step in (RollOut(6), RollOut(7, percent=10)):
            rollouts.apply(registry, MODEL, ChangeRequest(step), "benchmark")
        tokens.adopt_admin_token(registry, admin_token(home))
        time_pages(registry, admin_token(home))


if __name__ == "__main__":
    main()
