"""Make patches that know tensors, which `shrinkship_bridge.patch` applies. See `docs/reference/patches.md`."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from shrinkship_bridge.patch import apply_patch
from shrinkship_bridge.protocol.basics import File
from shrinkship_registry.delta.blocks import plan_blocks
from shrinkship_registry.delta.layout import read_layout
from shrinkship_registry.delta.writer import Writer

__all__ = ["make_patch"]


def make_patch(base: Path | None, target: Path, out: Path) -> File:
    """Write the patch from `base` (None is the empty file) to `target`, and return the patch's own hash and size.

    `out` appears only after the patch has been applied and has given the target.
    """
    writer, old, wanted = _planned(base, target)
    with TemporaryDirectory(dir=out.parent, prefix=".") as folder:
        patch = Path(folder, "patch")
        with patch.open("wb") as stream:
            stream.writelines(writer.finish(old, wanted))
            stream.flush()
            os.fsync(stream.fileno())
        apply_patch(base, patch, Path(folder, "result"), wanted)
        made = File.of(patch)
        patch.replace(out)
    return made


def _planned(base: Path | None, target: Path) -> tuple[Writer, File, File]:
    """Both files leave memory when this returns, before compression needs its own."""
    old, new, writer = base.read_bytes() if base else b"", target.read_bytes(), Writer()
    for block in plan_blocks(read_layout(old), read_layout(new)):
        writer.add(block)
    return writer, File.of_bytes(old), File.of_bytes(new)
