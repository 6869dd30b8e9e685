"""Where a search keeps its progress: a folder in the user's cache that the same call finds again."""

import contextlib
import hashlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import platformdirs

from shrinkship.compression.graph.network import Network
from shrinkship_bridge.errors import InputError, ShrinkshipError


@contextlib.contextmanager
def work_folder(networks: Sequence[Network], options: object) -> Iterator[Path]:
    """It stays only if the search is cut short: by Ctrl-C, a kill, or an error in the user's own code."""
    digest = hashlib.sha256(repr(options).encode())
    for network in networks:
        for tensor in network.tensors.values():
            digest.update(tensor.float().numpy().tobytes())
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
