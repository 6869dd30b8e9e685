"""The server as a child process."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import urllib3

from shrinkship_registry.errors import ServerError
from shrinkship_registry.location import Location
from shrinkship_server.processes.port import LOOPBACK, free_address, url_of

START_S, STOP_S = 90, 10


@contextmanager
def running(location: Location | str | Path, port: int = 0) -> Iterator[str]:
    """Run `shrinkship serve` on loopback, and yield its URL once it answers. It writes to `server.log` in the home.

    It has one worker, so an offer shows a rollout as soon as the call that made the rollout returns. It ends with
    this process, even if that is killed.
    """
    host, port = free_address(LOOPBACK, port)
    if not isinstance(location, Location):
        location = Location(Path(location))
    log = location.home / "server.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    options = [f"--home={location.home}", f"--host={host}", f"--port={port}", "--workers=1", f"--parent={os.getpid()}"]
    # Not options, which other users can read. An empty value counts as none, so the caller's own do not leak in.
    settings = {
        "SHRINKSHIP_DATABASE": location.database or "",
        "SHRINKSHIP_BLOBS": location.blobs or "",
        "SHRINKSHIP_FILES_URL": location.files_url or "",
        "SHRINKSHIP_ADMIN_TOKEN": "",
    }
    with log.open("ab") as output:
        command = [sys.executable, "-P", "-m", "shrinkship.cli", "serve", *options]
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=os.environ | settings
        )
    try:
        _wait_until_up(child, url_of(host, port), log)
        yield url_of(host, port)
    finally:
        _stop(child)


def _wait_until_up(child: subprocess.Popen[bytes], url: str, log: Path) -> None:
    deadline = time.monotonic() + START_S
    with urllib3.PoolManager(retries=False, timeout=5) as http:
        while child.poll() is None and time.monotonic() < deadline:
            with suppress(urllib3.exceptions.HTTPError):
                if http.request("GET", f"{url}/health").status == 200:
                    return
            time.sleep(0.05)
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    raise ServerError(f"the server did not start: {last_line} (see {log})")


def _stop(child: subprocess.Popen[bytes]) -> None:
    child.terminate()
    try:
        child.wait(STOP_S)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
