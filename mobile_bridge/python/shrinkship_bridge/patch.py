"""Apply a patch."""

import zlib
from pathlib import Path

from shrinkship_bridge.errors import PatchError
from shrinkship_bridge.wire import EMPTY, File

PATCH_FORMAT = 1


def apply_patch(base: Path | None, patch: Path, out: Path, expected: File | None = None) -> File:
    """Write the patch's target to `out`. A base of None is the empty file."""
    data = patch.read_bytes()
    if data[:32].hex() != (File.of(base) if base else EMPTY).sha256:
        raise PatchError("the patch was made for another base file")
    try:
        result = zlib.decompress(data[64:], -15, 1 << 16)
    except zlib.error as error:
        raise PatchError(f"the patch is damaged: {error}") from error
    target = File.of_bytes(result)
    if target.sha256 != data[32:64].hex() or expected not in (None, target):
        raise PatchError("the patch is damaged, or makes another file than the expected one")
    partial = out.with_name(out.name + ".partial")
    partial.write_bytes(result)
    partial.replace(out)
    return target
