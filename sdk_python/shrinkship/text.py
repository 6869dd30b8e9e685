"""Small text files that people write, or that a shell's `>` does: tokens and keys."""

import json
from pathlib import Path

from shrinkship_bridge.errors import InputError

MAX_BYTES = 100_000


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that Windows PowerShell writes, without a byte order mark."""
    with path.expanduser().open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 1000} kB, so it is not the file that was meant")
    return data.decode(json.detect_encoding(data), "replace")
