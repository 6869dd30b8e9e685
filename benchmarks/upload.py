"""Publish a family with a 1 GB teacher, and follow the server's memory: on a folder, and on PostgreSQL and S3.

python -m benchmarks.upload [--mb 1000]
"""

import argparse
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from msgspec.structs import replace

from shrinkship.family import Family
from shrinkship_bridge.protocol.basics import File
from tests import backends, servers
from tests.families import make_family


def with_teacher(folder: Path, mb: int) -> Family:
    family, path = make_family(folder), folder / "teacher"
    with path.open("wb") as stream:
        for _ in range(mb):
            stream.write(os.urandom(10**6))
    teacher = replace(family.record.teacher, weights=File.of(path))
    return Family(replace(family.record, teacher=teacher), family.paths | {teacher.weights.sha256: path})


def watch(name: str, processes: list[psutil.Process], work: Callable[[], object]) -> None:
    """Print the resident memory of all the processes before the work, and its peak in each fifth of it."""
    samples, done = [], threading.Event()

    def sample() -> None:
        samples.append(sum(process.memory_info().rss for process in processes) / 1e6)

    def follow() -> None:
        while not done.wait(0.01):
            sample()

    sample()
    follower, started = threading.Thread(target=follow), time.monotonic()
    follower.start()
    try:
        work()
    finally:
        done.set()
        follower.join()
    seconds, count = time.monotonic() - started, len(samples)
    peaks = [max(samples[count * fifth // 5 : count * (fifth + 1) // 5 + 1]) for fifth in range(5)]
    print(f"| {name} | {seconds:.1f} s | {samples[0]:.0f} | {', '.join(f'{peak:.0f}' for peak in peaks)} |", flush=True)


def measure(name: str, folder: Path, family: Family) -> None:
    others = set(psutil.Process().children())
    with servers.serving(folder) as server:
        [parent] = set(psutil.Process().children()) - others
        processes, teacher = [parent, *parent.children(recursive=True)], family.record.teacher.weights.sha256
        server.publish("warm", make_family(folder / "warm"))
        watch(f"{name}: publish", processes, lambda: server.publish("large", family))
        watch(f"{name}: publish again", processes, lambda: server.publish("large", family))
        watch(f"{name}: download", processes, lambda: server.client.download_teacher(teacher, folder / "back"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=1000)
    with TemporaryDirectory() as shared:
        family = with_teacher(Path(shared), parser.parse_args().mb)
        print("| Step | Time | Server's MB before | Peak MB in each fifth |\n|---|---|---|---|")
        with TemporaryDirectory() as name:
            measure("Folder", Path(name), family)
        with (
            TemporaryDirectory() as name,
            backends.postgres(Path(name)) as database,
            backends.seaweedfs(Path(name)) as store,
        ):
            servers.BACKENDS[:] = database, store
            measure("S3", Path(name), family)


if __name__ == "__main__":
    main()
