"""How much longer a phone and an operator wait on a server with 2,000 stalled connections than on an idle one.

    python -m benchmarks.stalls [--connections 2000] [--rounds 15] [--only WORD ...]

The two servers have the default settings and no proxy, start with a soft limit of 1,024 open files, and take turns.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
import psutil
import urllib3

from shrinkship_bridge import Bridge
from shrinkship_bridge.protocol.report import SAMPLES, Reports, UsageReport
from tests.families import CONTRACT, make_family
from tests.servers import Server, phone, serving
from tests.stalls import Stall, Stalls, log_in, requests_that_stall

MODEL, TARGET, SETTLE_S = "digits", 2, 2
STEPS = ("install", "report", "login")


def steps_of(server: Server, folder: Path) -> list[Callable[[], object]]:
    """Each opens a new connection, and fails unless the server did what was asked."""
    config = server.device_json(folder / "device.json", MODEL)
    about = {"model": MODEL, "contract": CONTRACT.hash, "release": 1, "variant": "small"}
    usage = UsageReport(**about, profile=phone().to_segment(), samples=(90,) * SAMPLES)
    body = msgspec.json.encode(Reports(msgspec.json.decode(config.read_bytes())["app_key"], (usage,)))

    def install() -> None:
        result = Bridge.from_config(config, tempfile.mkdtemp(dir=folder)).model(MODEL).update()
        assert result.status == "activated", result

    def report() -> None:
        with urllib3.PoolManager(retries=False, timeout=60) as http:
            assert http.request("POST", f"{server.url}/v1/reports", body=body).status == 204

    return [install, report, lambda: log_in(server.url, server.token)]


def hold(url: str, kinds: list[Stall], count: int, pipe: Connection) -> None:
    with Stalls(url, kinds, count) as stalls:
        pipe.send("open")
        while not pipe.poll(1):
            stalls.drip()


@contextmanager
def stalled(url: str, kinds: list[Stall], count: int) -> Iterator[None]:
    """In another process, so that dripping takes no turns with what is timed."""
    ours, theirs = multiprocessing.Pipe()
    holder = multiprocessing.get_context("spawn").Process(target=hold, args=(url, kinds, count, theirs), daemon=True)
    holder.start()
    theirs.close()
    ours.recv()
    time.sleep(SETTLE_S)
    yield
    ours.send("close")
    holder.join()


def timed_ms(step: Callable[[], object]) -> float:
    started = time.perf_counter()
    step()
    return (time.perf_counter() - started) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connections", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", nargs="+", default=[""], help="the kinds with one of these words")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        steps = []
        for name in ("idle", "stalled"):
            (folder := Path(root, name)).mkdir()
            others = set(psutil.Process().children())
            server = stack.enter_context(serving(folder))
            [worker] = set(psutil.Process().children()) - others
            server.ship(MODEL, make_family(folder / "family"))
            steps.append(steps_of(server, folder))
            for step in steps[-1]:
                step()
        kinds = requests_that_stall(server)
        mixes = {name: [kind] for name, kind in kinds.items()} | {"all of them, mixed": [*kinds.values()]}
        print(f"Milliseconds, idle and stalled. The worker starts at {worker.memory_info().rss / 1e6:.0f} MB.\n")
        print(f"{'':30}" + "".join(f"{name:>22}" for name in STEPS) + f"{'open files':>12}{'MB':>6}")
        worst = 0.0
        for name, mix in mixes.items():
            if not any(word in name for word in arguments.only):
                continue
            line = f"{name:30}"
            with stalled(server.url, mix, arguments.connections):
                for pair in zip(*steps, strict=True):
                    rounds = [[timed_ms(step) for step in pair] for _ in range(arguments.rounds)]
                    idle, slowed = map(statistics.median, zip(*rounds, strict=True))
                    line += f"{idle:8.1f}{slowed:7.1f} ({slowed / idle:4.2f})"
                    worst = max(worst, slowed / idle)
                print(f"{line}{worker.num_fds():12,}{worker.memory_info().rss / 1e6:6.0f}", flush=True)
        assert "traceback" not in (server.home / "server.log").read_text()
    print(f"\nThe worst ratio is {worst:.2f}; target {TARGET}: {'met' if worst <= TARGET else 'MISSED'}")


if __name__ == "__main__":
    main()
