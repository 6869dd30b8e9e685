"""Every feature but compression through Python, the command line, HTTP and the page, at two sizes. It needs Linux.

    python -m benchmarks.features [--cpu]

`--cpu` counts the CPU time of the caller and the server in place of the clock, for a machine that has other work.
"""

import argparse
import itertools
import os
import re
import resource
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
import psutil
import urllib3

from benchmarks.feature_world import MODEL, Size, large_family, make_past, write_export
from shrinkship_bridge import Bridge
from shrinkship_bridge.patch import apply_patch
from shrinkship_registry import backup
from shrinkship_registry.admin.rollouts import ChangeRequest, EditTier, Raise
from shrinkship_registry.backup.verify import verify_registry
from shrinkship_registry.delta import make_patch
from shrinkship_registry.location import Location
from shrinkship_registry.registry import Registry
from shrinkship_server.catalogue import Catalogue
from tests.bridge.app import PROFILE
from tests.servers import Server, phone, serving

Work = Callable[[], object]
# VmHWM starts afresh in a new program; `ru_maxrss` would inherit this process's peak.
TELL_PEAK = "import atexit, sys; atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr))"
COMMAND = "from shrinkship.cli import main; main()"
DEVICE = (
    "from shrinkship_bridge import Bridge\n"
    f"model = Bridge.from_config(sys.argv[1], sys.argv[2], profile={PROFILE}).model('by-python')\n"
    "model.update(); model.reload(); assert model.release == int(sys.argv[3])"
)
VIEWS = {
    "latency": ("tier,variant", "/latency"),
    "latency by chip": ("chip", "/latency?by=chip"),
    "latency by chip and day": ("chip,day", None),
    "histogram": ("release", None),
    "adoption": ("day", None),
    "trials": ("release,variant", "/fleet"),
    "outcomes": ("release", None),
    "savings": ("release", None),
    "lab": ("tier", None),
}


class Feature(NamedTuple):
    name: str
    python: Work | None = None
    command: Work | None = None
    http: Work | None = None
    page: Work | None = None


class Ways:
    """The ways in to one server, and a stopwatch."""

    def __init__(self, server: Server, cpu: bool) -> None:
        self.server, self.cpu = server, cpu
        self.worker = max(psutil.Process().children(recursive=True), key=lambda each: each.memory_info().rss).pid
        self._pool = urllib3.PoolManager(retries=False)
        self._headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "application/json"}
        self._cookie = ""
        form = {"token": server.token, "csrf_token": _form_token(self._browse("/login"))}
        self._browse("/login", form)

    def milliseconds(self, work: Work) -> float:
        started = self._now()
        work()
        return 1000 * (self._now() - started)

    def child(self, code: str, *arguments: object) -> float:
        """Run a program, and return its peak memory in MB."""
        settings = {"SHRINKSHIP_URL": self.server.url, "SHRINKSHIP_TOKEN": self.server.token}
        settings["PYTHONDONTWRITEBYTECODE"] = ""  # an installed copy has its bytecode
        line = [sys.executable, "-c", f"{TELL_PEAK}\n{code}", *map(str, arguments)]
        done = subprocess.run(line, env=os.environ | settings, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return _peak_mb(done.stderr)

    def command(self, *arguments: object) -> Work:
        return partial(self.child, COMMAND, *arguments)

    def http(self, path: str, body: object = None) -> Work:
        def ask() -> None:
            url = path if "://" in path else f"{self.server.url}/v1/admin/{path}"
            data = None if body is None else msgspec.json.encode(body)
            answer = self._pool.request("POST" if data else "GET", url, body=data, headers=self._headers)
            assert answer.status == 200, answer.data

        return ask

    def page(self, path: str) -> Work:
        return partial(self._browse, path)

    def _browse(self, path: str, form: dict[str, str] | None = None) -> str:
        url, headers = f"{self.server.url}/dashboard{path}", {"Cookie": self._cookie}
        answer = self._pool.request("POST" if form else "GET", url, fields=form, headers=headers)
        assert answer.status == (303 if form else 200), answer.data
        self._cookie = answer.headers.get("Set-Cookie", self._cookie).partition(";")[0]
        return answer.data.decode()

    def _now(self) -> float:
        if not self.cpu:
            return time.perf_counter()
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        workers_clock = ~self.worker << 3 | 2  # as clock_getcpuclockid(3) makes it
        return time.process_time() + children.ru_utime + children.ru_stime + time.clock_gettime(workers_clock)


def _form_token(page: str) -> str:
    return re.search('name="csrf_token" value="(.*?)"', page)[1]


def _peak_mb(status: str) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def requests(ways: Ways, folder: Path, size: Size) -> Iterator[Feature]:
    client, api, last = ways.server.client, f"models/{MODEL}", size.releases
    command, http = ways.command, ways.http

    def page(path: str) -> Work:
        return ways.page(f"/models/{MODEL}{path}")

    def alike(name: str, python: Work, word: str, path: str, shown: Work | None) -> Feature:
        return Feature(name, python, command(word, MODEL), http(path), shown)

    yield Feature("`--help`", command=command("--help"))
    yield Feature("models", client.models, command("models"), http("app"), ways.page("/"))
    yield alike("releases", lambda: client.releases(MODEL), "releases", f"{api}/releases", page("/releases"))
    one = f"/releases/{last}"
    yield Feature("one release", lambda: client.release(MODEL, last), None, http(api + one), page(one))
    yield alike("status", lambda: client.rollouts(MODEL), "status", f"{api}/rollouts", page(""))
    yield Feature("tier rules", command=command("tiers", "list", MODEL), page=page("/rules"))
    shares = itertools.count(11)  # so that each call changes something
    yield Feature(
        "raise a rollout",
        lambda: client.raise_rollout(MODEL, next(shares)),
        lambda: command("raise", MODEL, next(shares))(),
        lambda: http(f"{api}/changes", ChangeRequest(Raise(next(shares))))(),
        page("/changes/raise?percent=50&review=1"),
    )
    yield Feature(
        "preview a tier edit",
        lambda: client.preview_tier(MODEL, "tier-1", min_ram_mb=4000),
        command("tiers", "edit", MODEL, "tier-1", "--min-ram-mb=4000", "--dry-run"),
        http(f"{api}/previews", ChangeRequest(EditTier("tier-1", min_ram_mb=4000))),
        page("/changes/edit-tier?name=tier-1&min_ram_mb=4000&review=1"),
    )
    explain = http(f"{api}/explain", {})
    yield Feature("explain", lambda: client.explain(MODEL), command("explain", MODEL), explain, page("/explain"))
    export = write_export(folder / "devices.csv", size)
    yield Feature("coverage", lambda: client.coverage(MODEL, export), command("coverage", MODEL, export))
    yield alike("guard", lambda: client.guard(MODEL), "guard", f"{api}/guard", None)
    yield alike("audit", lambda: client.audit(MODEL), "audit", f"audit?model={MODEL}", ways.page("/audit"))
    yield alike("filters", lambda: client.filter_values(MODEL), "filters", f"{api}/filters", None)
    for name, (by, shown) in VIEWS.items():
        view, query = name.split()[0], "&".join(f"by={each}" for each in by.split(","))
        whole = None if by == "chip,day" else http(f"{api}/{view}?{query}")  # a large fleet's takes several requests
        python = partial(getattr(client, view), MODEL, by)
        yield Feature(name, python, command(view, MODEL, "--by", by), whole, shown and page(shown))
    pair = f"/compare?base={last - 1}&candidate={last}&by=chip"
    compare = command("compare", MODEL, last - 1, last, "--by=chip")
    yield Feature(
        "compare", lambda: client.compare(MODEL, last - 1, last, "chip"), compare, http(api + pair), page(pair)
    )
    chips = (phone(chip=f"new-{each}") for each in itertools.count())
    yield Feature("check-in, not cached", http=lambda: http(ways.server.offer_url(MODEL, next(chips)))())
    registry = Registry.open(ways.server.location)
    yield Feature("catalogue, first reading", partial(Catalogue, registry))
    yield Feature("catalogue, refresh", Catalogue(registry).read)
    registry.close()


def transfers(ways: Ways, folder: Path, size: Size) -> Iterator[Feature]:
    """Each builds on those before it, so it runs once. The two ways work on models and folders of their own."""
    server, command, client, key = ways.server, ways.command, ways.server.client, ways.server.signing_key
    for number, kind in ((1, "the first release"), (2, "an update")):
        family = large_family(folder / f"v{number}", size, number)
        publish = command("publish", "by-command", folder / f"v{number}", "--signing-key", key)
        yield Feature(f"publish {kind}", partial(server.publish, "by-python", family), publish)
        client.rollout("by-python", number)
        config = server.device_json(folder / "device.json", "by-python")

        def update(config: Path = config, number: int = number) -> None:
            model = Bridge.from_config(config, folder / "cache", profile=PROFILE).model("by-python")
            model.update()
            model.reload()
            assert model.release == number

        yield Feature(f"a device takes {kind}", update, partial(ways.child, DEVICE, config, folder / "other", number))
    download = command("download", "by-command", 2, "-o", folder / "down")
    yield Feature("download", lambda: client.download("by-python", 2), download)
    bundle = command("bundle", "by-command", 2, "-o", folder / "bundle-2", "--trusted-key", key)
    yield Feature("bundle", lambda: client.bundle("by-python", 2, folder / "bundle-1", trusted_keys=key), bundle)
    old, new = (next((folder / each).rglob("*.onnx")) for each in ("v1", "v2"))
    patch, result = folder / "patch", folder / "result"
    yield Feature("delta make", lambda: make_patch(old, new, patch), command("delta", "make", old, new, "-o", patch))
    apply = command("delta", "apply", old, patch, "-o", result)
    yield Feature("delta apply", lambda: apply_patch(old, patch, result), apply)
    here, saved = server.location, folder / "backup-1"
    for name in ("backup", "backup again"):
        yield Feature(name, lambda: backup.back_up(here, saved), command("backup", folder / "backup-2", "--home", here))
    yield Feature("verify", lambda: verify_registry(here), command("verify", "--home", here))
    restore = command("restore", saved, "--home", folder / "restored-2")
    yield Feature("restore", lambda: backup.restore(saved, Location(folder / "restored-1")), restore)


def time_request(ways: Ways, feature: Feature) -> list[float | None]:
    runs = (3, 2, 3, 3)
    return [work and min(map(ways.milliseconds, [work] * n)) for work, n in zip(feature[1:], runs, strict=True)]


def time_transfer(ways: Ways, feature: Feature) -> list[float | None]:
    status, peaks = Path(f"/proc/{ways.worker}/status"), []
    status.with_name("clear_refs").write_text("5")  # the peak starts again from the present size
    before = _peak_mb(status.read_text())
    times = ways.milliseconds(feature.python), ways.milliseconds(lambda: peaks.append(feature.command()))
    return [*times, *peaks, max(_peak_mb(status.read_text()) - before, 0)]


def print_table(columns: Sequence[str], rows: dict[str, list[list[float | None]]]) -> None:
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for name, sizes in rows.items():
        cells = (
            "" if None in pair else " / ".join(f"{each:,.0f}" for each in pair) for pair in zip(*sizes, strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    cpu, asked, moved = parser.parse_args().cpu, defaultdict(list), defaultdict(list)
    for size in (Size(), Size().times(10)):
        with TemporaryDirectory() as name:
            make_past(Path(name, "home"), size)
            with serving(Path(name)) as server:
                ways = Ways(server, cpu)
                for feature in requests(ways, Path(name), size):
                    asked[feature.name].append(time_request(ways, feature))
                for feature in transfers(ways, Path(name), size):
                    moved[feature.name].append(time_transfer(ways, feature))
    clock = "of CPU, the caller's and the server's together" if cpu else "on the clock"
    print(f"Each cell has the usual size and then ten times that. Times are milliseconds {clock}.\n")
    print_table(["Request", "Python", "Command", "HTTP", "Page"], asked)
    print()
    print_table(["Work on files", "Python", "Command", "Command's peak, MB", "Server's rise, MB"], moved)


if __name__ == "__main__":
    main()
