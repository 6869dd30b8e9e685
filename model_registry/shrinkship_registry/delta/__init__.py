"""The patch encoder, whose patches `shrinkship_bridge.patch.apply_patch` applies. See `docs/reference/patches.md`."""

from pathlib import Path
from tempfile import TemporaryDirectory

from shrinkship_bridge.disk import atomic_write
from shrinkship_bridge.patch import apply_patch
from shrinkship_bridge.protocol.basics import File
from shrinkship_registry.delta.blocks import plan_blocks
from shrinkship_registry.delta.layout import read_layout
from shrinkship_registry.delta.writer import Writer

__all__ = ["make_patch"]


def make_patch(base: Path | None, target: Path, out: Path) -> File:
    """Write a patch that turns one file into another.

    In ExecuTorch and ONNX files, each tensor is coded against its counterpart in the base. Any other file, or a damaged
    one, is patched as plain bytes. Both files are read into memory. `out` is written atomically, and only after the
    patch has been applied and has given the target.

    Args:
        base: The file that the device has. None makes a full download, which is a patch from the empty file.
        target: The file that the patch must give.
        out: Where to write the patch, in a folder that exists. A file that is there is replaced.

    Returns:
        The patch's own SHA-256 and size.

    Raises:
        OSError: If a file cannot be read or written.
        PatchError: If the check fails, as when the disk has no room for a copy of the target.
    """
    writer, old, wanted = _planned(base, target)
    with atomic_write(out) as stream, TemporaryDirectory(dir=out.parent, prefix=".") as folder:
        stream.writelines(writer.finish(old, wanted))
        stream.flush()
        apply_patch(base, Path(stream.name), Path(folder, "result"), wanted)
        return File.of(Path(stream.name))


def _planned(base: Path | None, target: Path) -> tuple[Writer, File, File]:
    """The blocks of the patch, and both files' hashes. The files are freed on return, before DEFLATE needs memory."""
    old, new, writer = base.read_bytes() if base else b"", target.read_bytes(), Writer()
    for block in plan_blocks(read_layout(old), read_layout(new)):
        writer.add(block)
    return writer, File.of_bytes(old), File.of_bytes(new)
