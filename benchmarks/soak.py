"""The fleet of locustfile.py at a fixed rate, against two replicas on PostgreSQL and S3 behind the shipped nginx.

    python -m benchmarks.soak [--minutes 20] [--rate 80]

The exit status is 1 if a request fails, or if the reports that are stored are not exactly those acknowledged.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
import psutil
from sqlalchemy import select

from shrinkship import keys
from shrinkship.client import Client
from shrinkship_registry.field import sums
from shrinkship_registry.location import Location
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables
from shrinkship_server.processes.admin_token import admin_token
from shrinkship_server.processes.child import running
from tests.backends import postgres, seaweedfs
from tests.deploy.image import wait_for
from tests.deploy.nginx import nginx
from tests.families import CONTRACT, Spec, make_family
from tests.servers import phone

MODEL, REPLICAS, SAMPLE_S = "digits", 2, 5
SPECS = (Spec("small", 512, 0.91), Spec("large", 2048, 0.96))  # 150 and 600 kB


@contextmanager
def deployment(folder):
    with ExitStack() as stack:
        database = stack.enter_context(postgres(folder)).fresh()
        location = Location(folder / "home", database, stack.enter_context(seaweedfs(folder)).fresh())
        replicas = [stack.enter_context(running(location)) for _ in range(REPLICAS)]
        yield location, replicas, stack.enter_context(nginx(folder / "nginx", replicas))


def workers_of(replicas):
    for url in replicas:
        port = f"--port={url.rpartition(':')[2]}"
        [worker] = [child for child in psutil.Process().children() if port in child.cmdline()]
        yield worker


def cpu_seconds():
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def stored_reports(location):
    registry = Registry.open(location)
    with registry.database.connect() as connection:
        stored = sum(json.loads(each)["reports"] for each in connection.scalars(select(tables.open_sums.c.totals)))
    registry.close()
    return stored


def watch(locust, workers, seconds):
    """Rows of minutes, CPU seconds of all processes, and each worker's resident MiB."""
    started, rows, shown = time.monotonic(), [], 0
    print("minute", *(f"worker {number} MiB" for number in range(1, len(workers) + 1)), sep="  ")
    while locust.poll() is None:
        elapsed, memory = time.monotonic() - started, [worker.memory_info().rss / 2**20 for worker in workers]
        rows.append([elapsed / 60, cpu_seconds(), *memory])
        if elapsed >= shown:
            print(f"{elapsed / 60:6.1f}", *(f"{each:12.1f}" for each in memory), sep="  ", flush=True)
            shown += seconds / 20
        with suppress(subprocess.TimeoutExpired):
            locust.wait(SAMPLE_S)
    return np.array(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=int, default=80, help="phones' visits a second")
    options = parser.parse_args()
    seconds, day = round(options.minutes * 60), sums.today()
    if (datetime.now(UTC) + timedelta(seconds=seconds, minutes=2)).date() != day:
        sys.exit("A day would close during the run and take its reports out of the count: start after midnight UTC")
    with TemporaryDirectory() as name, deployment(folder := Path(name)) as (location, replicas, proxy):
        os.environ |= {"SSL_CERT_FILE": str(proxy.certificate), "SHRINKSHIP_TOKEN": admin_token(location.home)}
        client, key = Client(proxy.url, admin_token(location.home)), keys.make_key(folder / "signing.pem")
        for version in (1, 2):
            client.publish(MODEL, make_family(folder / f"v{version}", version, SPECS), signing_key=key, quiet=True)
        client.rollout(MODEL, 1)
        for url in replicas:  # or nginx would keep one's empty offers for a minute
            wait_for(f"{url}/v1/offers/{MODEL}/{CONTRACT.hash}/{phone().to_segment()}", holding=b'"release":1')
        (folder / "device.json").write_bytes(msgspec.json.encode(client.device_config([MODEL], trusted_keys=key)))
        command = [sys.executable, "-m", "locust", "-f", Path(__file__).with_name("locustfile.py").resolve()]
        command += ["--headless", "--only-summary", "--loglevel=WARNING", "--stop-timeout=30", f"--run-time={seconds}"]
        command += [f"--users={options.rate}", "--spawn-rate=20", "--candidate=2", "--counts=counts.json"]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.STDOUT) as locust:
            try:
                rows = watch(locust, list(workers_of(replicas)), seconds)
            finally:
                locust.terminate()
        counts = Counter(json.loads((folder / "counts.json").read_text()))
        counts["stored reports"] = stored_reports(location)
    reports = [f"{state} reports" for state in ("sent", "acknowledged", "stored")]
    for name in ("requests", "errors", "empty offers", "profiles", *reports):
        print(f"{name}: {counts[name]:,}")
    minutes, cpu, *memories = rows[len(rows) // 2 :].T
    print(f"Over the second half, all processes together used {np.polyfit(minutes, cpu, 1)[0] / 60:.2f} cores")
    for number, memory in enumerate(memories, 1):
        slope = np.polyfit(minutes, memory, 1)[0]
        print(f"worker {number}: {memory[0]:.1f} to {memory[-1]:.1f} MiB, slope {slope:+.3f} MiB a minute")
    if sums.today() != day:
        sys.exit("A day closed during the run and took its reports out of the count: run it again")
    sys.exit(int(bool(locust.returncode) or len({counts[name] for name in reports}) > 1))


if __name__ == "__main__":
    main()
