"""A release as a folder to ship inside an app: `manifest.json`, and each file under its SHA-256."""

from collections.abc import Callable, Collection
from pathlib import Path
from tempfile import TemporaryDirectory

from shrinkship_bridge.disk import write_file
from shrinkship_bridge.errors import FormatError, InputError
from shrinkship_bridge.local.cache import BUNDLE_MANIFEST
from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.protocol.manifest import Manifest, manifest_in


def bundled_files(manifest: Manifest, variants: Collection[str]) -> list[File]:
    """The assets and the named variants. With no names, each runtime's smallest variant that meets some floor."""
    by_name = {each.name: each.file for each in manifest.variants}
    if unknown := [name for name in variants if name not in by_name]:
        raise InputError(f"release {manifest.release} has no variant {unknown[0]!r}; it has {', '.join(by_name)}")
    usable = [each for each in manifest.variants if each.metric >= manifest.lowest_floor]
    smallest = {each.runtime: each.file for each in sorted(usable, key=lambda each: -each.file.size)}
    return [*([by_name[name] for name in variants] or smallest.values()), *manifest.assets.values()]


def write_bundle(
    folder: Path, signed: bytes, variants: Collection[str], download: Callable[[File, Path], Path]
) -> None:
    """Replace the bundle in `folder`. The manifest comes last, so a failure leaves the earlier bundle working."""
    manifest = manifest_in(signed)
    files, earlier = bundled_files(manifest, variants), _earlier_files(folder, manifest.model)
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as scratch:
        for file in files:
            write_file(folder / file.sha256, download(file, Path(scratch, file.sha256)), durable=True)
    write_file(folder / BUNDLE_MANIFEST, signed, durable=True)
    for file in set(earlier) - set(files):
        (folder / file.sha256).unlink(missing_ok=True)


def _earlier_files(folder: Path, model: str) -> list[File]:
    path = folder / BUNDLE_MANIFEST
    if not path.exists():
        return []
    try:
        earlier = manifest_in(path.read_bytes())
    except FormatError as error:
        raise InputError(f"{path} is not a bundle's manifest, and would be lost; choose another folder") from error
    if earlier.model != model:
        raise InputError(f"{folder} holds a bundle of the model {earlier.model!r}; each model needs its own folder")
    return [*(each.file for each in earlier.variants), *earlier.assets.values()]
