"""How close check-ins and reports come to an empty Flask route, with the server on one core and wrk on another.

    python -m benchmarks.server [--postgres] [--seconds 4] [--rounds 3] [--only NAME ...]

It needs wrk and nginx. The first run installs MLflow and Granian into build/ with uv. The devices are simulated.
"""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.environments import environment
from benchmarks.traffic import MODEL, PROFILES, publish, write_requests
from shrinkship_registry.field.sums import close_simulated_day
from shrinkship_registry.registry import Registry
from shrinkship_server.processes.port import LOOPBACK, free_address, url_of
from tests import backends, servers
from tests.deploy.nginx import nginx

ROOT = Path(__file__).parents[1]
SCRIPT = Path(__file__).with_name("requests.lua")
SERVER_CORE, LOAD_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
CONNECTIONS, REPORT_CONNECTIONS = 32, 504
LOADS = ("empty", "health", "check-in", "report", "trial", "uncached", "mlflow", "nginx", "handshake")


@dataclass
class Load:
    """`requests` is a file for requests.lua, and `process` is the one whose CPU time counts, with its children's."""

    url: str
    process: psutil.Process
    requests: Path | None = None
    connections: int = CONNECTIONS
    mode: str = ""


@dataclass
class Run:
    answered: int
    per_second: float
    cpu_us: float
    p99_ms: float
    bytes_each: float


def cpu_s(process: psutil.Process) -> float:
    while True:
        with suppress(psutil.NoSuchProcess):  # a child has just ended, and its time is now in its parent's
            return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children(recursive=True)))
        if not process.is_running():
            raise SystemExit(f"process {process.pid} has ended")


def drive(load: Load, seconds: int) -> Run:
    before = cpu_s(load.process)
    command = ["wrk", "-t1", f"-c{load.connections}", f"-d{seconds}s", "--timeout=30s", "-s", str(SCRIPT), load.url]
    output = subprocess.check_output([*command, "--", str(load.requests or ""), load.mode], text=True)
    answered, micros, size, p99, failed = map(float, re.findall(r"^result (.*)", output, re.MULTILINE)[0].split())
    if failed or not answered:
        raise SystemExit(f"{failed:.0f} requests to {load.url} failed, and {answered:.0f} were answered:\n{output}")
    used = cpu_s(load.process) - before
    time.sleep(0.3)  # for the requests that wrk left open
    return Run(int(answered), answered / micros * 1e6, used / answered * 1e6, p99 / 1000, size / answered)


@contextmanager
def on_server_core() -> Iterator[None]:
    """Processes started here stay on that core."""
    os.sched_setaffinity(0, {SERVER_CORE})
    try:
        yield
    finally:
        os.sched_setaffinity(0, {LOAD_CORE})


@contextmanager
def started(command: list[str], folder: Path, **environment: str) -> Iterator[tuple[str, psutil.Process]]:
    """A server that takes its port last and has /health."""
    _, port = free_address(LOOPBACK, 0)
    log = folder / f"{port}.log"
    with on_server_core(), log.open("wb") as output:
        child = psutil.Popen(
            [*command, str(port)], cwd=ROOT, env=os.environ | environment, stdout=output, stderr=output
        )
    try:
        while not answers(f"{url_of(LOOPBACK, port)}/health"):
            if child.poll() is not None:
                raise SystemExit(log.read_text())
            time.sleep(0.2)
        yield url_of(LOOPBACK, port), child
    finally:
        family = [child, *child.children(recursive=True)]
        child.terminate()
        for left in psutil.wait_procs(family, timeout=10)[1]:
            left.kill()


def answers(url: str) -> bool:
    with suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", url, retries=False, timeout=5).status == 200
    return False


def installed(program: str, *requirements: str) -> str:
    return str(environment(program, *requirements) / program)


@contextmanager
def empty_route(folder: Path) -> Iterator[Load]:
    """On Granian, which calls Flask faster than the server's own HTTP layer does, and so sets the higher ceiling."""
    granian = installed("granian", "granian>=3,<4", f"flask=={version('flask')}")
    options = ["--interface=wsgi", "--http=1", "--no-ws", "--blocking-threads=8", f"--host={LOOPBACK}"]
    with started([granian, *options, "benchmarks.empty_route:app", "--port"], folder) as (url, process):
        yield Load(f"{url}/health", process)


@contextmanager
def mlflow(folder: Path) -> Iterator[Load]:
    stores = [f"--backend-store-uri=sqlite:///{folder}/mlflow.db", f"--artifacts-destination={folder}/artifacts"]
    command = [installed("mlflow", "mlflow>=3,<4"), "server", *stores, "--workers=1", f"--host={LOOPBACK}"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with started([*command, "--uvicorn-opts=--no-access-log", "--port"], folder, **quiet) as (url, process):

        def post(path: str, **body: str) -> Any:
            response = urllib3.request("POST", f"{url}/api/2.0/mlflow/{path}", json=body, timeout=60)
            assert response.status == 200, response.data
            return response.json()

        run = post("runs/create", experiment_id="0")["run"]["info"]
        post("registered-models/create", name=MODEL)
        post("model-versions/create", name=MODEL, run_id=run["run_id"], source=f"{run['artifact_uri']}/model")
        post("registered-models/alias", name=MODEL, alias="stable", version="1")
        print("MLflow", urllib3.request("GET", f"{url}/version").data.decode())
        yield Load(f"{url}/api/2.0/mlflow/registered-models/alias?name={MODEL}&alias=stable", process, connections=8)


def counters(server: servers.Server, worker: psutil.Process, database: backends.Postgres | None) -> dict[str, float]:
    """Running totals, to be read before and after a load of reports."""
    text = urllib3.request("GET", f"{server.url}/metrics").data.decode()
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    total = {
        short: sum(each.value for each in samples if each.name == f"shrinkship_{name}")
        for short, name in (
            ("transactions", "report_commit_seconds_count"),
            ("transaction_s", "report_commit_seconds_sum"),
            ("reports", "reports_total"),
        )
    }
    if not database:
        return total | {"written": worker.io_counters().write_bytes}
    with backends.psycopg.connect(database.url("postgres")) as connection:
        [(written,)] = connection.execute("SELECT pg_current_wal_lsn() - '0/0'")
    return total | {"written": float(written), "database_s": cpu_s(psutil.Process(database.process.pid))}


def stored_reports(server: servers.Server) -> int:
    """Ends the day. Each cell has far more reports than it takes to be shown."""
    registry = Registry.open(server.location)
    close_simulated_day(registry)
    registry.close()
    return int(server.client.latency(MODEL, by=[]).reports.sum())


def start_all(
    stack: ExitStack, folder: Path, wanted: list[str], postgres: bool
) -> tuple[dict[str, Load], servers.Server, partial[dict[str, float]]]:
    database = stack.enter_context(backends.postgres(folder)) if postgres else None  # on wrk's core
    servers.BACKENDS[:] = [database] if database else []
    others = set(psutil.Process().children())
    with on_server_core():
        server = stack.enter_context(servers.serving(folder))
    [process] = set(psutil.Process().children()) - others
    publish(server, folder)
    offers, usage, trials = write_requests(server, folder)
    loads = {
        "health": Load(f"{server.url}/health", process),
        "check-in": Load(server.url, process, offers),
        "uncached": Load(server.url, process, offers, mode="invent"),
        "report": Load(server.url, process, usage, REPORT_CONNECTIONS),
        "trial": Load(server.url, process, trials, REPORT_CONNECTIONS),
    }
    if "empty" in wanted:
        loads["empty"] = stack.enter_context(empty_route(folder))
    if "mlflow" in wanted:
        loads["mlflow"] = stack.enter_context(mlflow(folder))
    if {"nginx", "handshake"} & set(wanted):
        proxy = stack.enter_context(nginx(folder / "nginx", [server.url], cpus=str(SERVER_CORE)))
        loads["nginx"] = Load(proxy.url, psutil.Process(proxy.process.pid), offers)
        loads["handshake"] = Load(proxy.url, psutil.Process(proxy.process.pid), offers, mode="close")
    return {name: loads[name] for name in LOADS if name in wanted}, server, partial(counters, server, process, database)


def warm(load: Load, seconds: int) -> int:
    """Until every profile has been asked for. nginx forgets an offer after a minute."""
    answered = drive(load, 1).answered
    while load.requests and load.requests.name == "offers" and not load.mode and answered < PROFILES:
        answered += drive(load, seconds).answered
    return answered


def show(runs: dict[str, list[Run]], costs: dict[str, dict[str, float]]) -> None:
    def median(name: str, figure: str) -> float:
        return statistics.median(getattr(each, figure) for each in runs[name])

    print(f"\n{'':10} {'a second':>9} {'(range)':>17} {'CPU µs':>8} {'p99 ms':>8} {'bytes back':>11}")
    for name, each in runs.items():
        spread = f"{min(run.per_second for run in each):,.0f} to {max(run.per_second for run in each):,.0f}"
        rate, cpu, p99, size = (median(name, it) for it in ("per_second", "cpu_us", "p99_ms", "bytes_each"))
        print(f"{name:10} {rate:9,.0f} {spread:>17} {cpu:8,.0f} {p99:8.1f} {size:11,.0f}")
    # The ceiling is the faster of a bare Flask app and the server's own emptiest route.
    ceiling = ("empty", "health")
    print()
    for name, bases, target in (
        ("check-in", ceiling, 0.8),
        ("check-in", ("mlflow",), 20),
        ("report", ceiling, 0.4),
        ("trial", ceiling, 0.4),
        ("nginx", ("check-in",), 5),
    ):
        if name in runs and (measured := runs.keys() & bases):
            ratio = median(name, "per_second") / max(median(each, "per_second") for each in measured)
            by_cpu = min(median(each, "cpu_us") for each in measured) / median(name, "cpu_us")
            verdict = "met" if ratio >= target else "MISSED"
            print(f"{name} / {bases[0]}: {ratio:.2f} (by CPU time {by_cpu:.2f}); target {target}: {verdict}")
    for name, cost in costs.items():
        each = {key: value / cost["reports"] for key, value in cost.items()}
        print(
            f"{name}: {1 / each['transactions']:.0f} to a transaction of "
            f"{cost['transaction_s'] / cost['transactions'] * 1000:.0f} ms; {each['written']:,.0f} bytes written each"
            + (
                f" to the log, and {each['database_s'] * 1e6:.0f} µs of PostgreSQL's CPU"
                if "database_s" in each
                else ""
            )
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--seconds", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=LOADS, default=LOADS)
    arguments = parser.parse_args()
    if SERVER_CORE == LOAD_CORE:
        raise SystemExit("this needs two cores")
    os.environ.update(ORT_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1")
    print(f"{'PostgreSQL' if arguments.postgres else 'SQLite'}; load average {os.getloadavg()[0]:.1f} at the start")
    os.sched_setaffinity(0, {LOAD_CORE})
    runs: dict[str, list[Run]] = defaultdict(list)
    costs: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    acknowledged = drives = 0
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        loads, server, read_counters = start_all(stack, Path(folder), arguments.only, arguments.postgres)
        for _ in range(arguments.rounds):  # in turns, so that a slow spell of the machine falls on all of them
            for name, load in loads.items():
                warmed, before = warm(load, 1), read_counters()
                runs[name].append(drive(load, arguments.seconds))
                if name in ("report", "trial"):
                    for key, value in read_counters().items():
                        costs[name][key] += value - before[key]
                if name == "report":
                    acknowledged, drives = acknowledged + warmed + runs[name][-1].answered, drives + 1
        show(runs, costs)
        if drives:
            print(
                f"usage reports: {acknowledged:,} acknowledged, and {(stored := stored_reports(server)):,} in the sums"
            )
            assert stored >= acknowledged, "wrk leaves some unanswered, but no acknowledged report may be missing"


if __name__ == "__main__":
    main()
