"""Make patches."""

import zlib
from pathlib import Path

from shrinkship_bridge.wire import EMPTY, File


def make_patch(base: Path | None, target: Path, out: Path) -> File:
    """Write the patch from `base` (None is the empty file) to `target`, and return the patch's own hash and size."""
    header = bytes.fromhex((File.of(base) if base else EMPTY).sha256 + File.of(target).sha256)
    out.write_bytes(header + zlib.compress(target.read_bytes(), 9, -15))
    return File.of(out)
