"""Where a search keeps its progress: a folder in the user's cache that the same call finds again."""

import contextlib
import hashlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import msgspec
import platformdirs

from shrinkship.compression.graph.network import Network
from shrinkship.compression.search.forecast import Progress
from shrinkship_bridge.disk import write_file
from shrinkship_bridge.errors import InputError, ShrinkshipError

_JOURNAL = "search.json"


class Checkpoint(msgspec.Struct, frozen=True, omit_defaults=True):
    """A student, with the peak learning rate of its kind, and the steps that led to it, its kind first.

    `float_weights` counts its weights if it has yet to be rounded, and is zero if it was trained for a grid.
    """

    progress: Progress = msgspec.field(name="reached")
    rate: float
    history: tuple[str, ...]
    float_weights: int = 0


class Journal(msgspec.Struct):
    """A search's finished cycles, and the `seconds` that they took. A skipped cycle adds no checkpoint."""

    checkpoints: list[Checkpoint] = msgspec.field(name="rungs")
    cycles_done: int = 0
    seconds: float = 0

    @classmethod
    def read(cls, folder: Path) -> "Journal | None":
        path = folder / _JOURNAL
        return msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else None

    def finish_cycle(self, folder: Path, seconds: float, counts: bool = True) -> None:
        """Add a cycle, and save. Its checkpoint's network must be in the folder already."""
        self.cycles_done += counts
        self.seconds += seconds
        write_file(folder / _JOURNAL, msgspec.json.encode(self), durable=False)


def checkpoint_path(folder: Path, index: int) -> Path:
    return folder / f"rung-{index}.safetensors"


@contextlib.contextmanager
def work_folder(networks: Sequence[Network], options: object) -> Iterator[Path]:
    """The folder of the search with these weights and options, locked against other processes.

    It is kept only where a second run could finish: after Ctrl-C, a kill, or an error in the user's own code.
    """
    digest = hashlib.sha256(repr(options).encode())
    for network in networks:
        for tensor in network.tensors.values():
            digest.update(tensor.float().contiguous().numpy().data)
    folder = platformdirs.user_cache_path("shrinkship") / "searches" / digest.hexdigest()[:24]
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    try:
        lock = filelock.FileLock(folder / "lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError("the same search is already running in another process") from None
    try:
        with lock:
            yield folder
    except ShrinkshipError:
        shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)
