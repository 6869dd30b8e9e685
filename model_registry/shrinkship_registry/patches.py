"""Building a new release's patches, and reading a model's."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from sqlalchemy import Connection, select

from shrinkship_bridge.errors import TrustError
from shrinkship_bridge.offer import Patch
from shrinkship_bridge.patch import PATCH_FORMAT
from shrinkship_bridge.wire import EMPTY, File
from shrinkship_registry import tables
from shrinkship_registry.database import insert_missing
from shrinkship_registry.delta import make_patch
from shrinkship_registry.registry import Registry


def read_patches(registry: Registry, model: str) -> list[Patch]:
    table = tables.patches
    with registry.database.connect() as connection:
        rows = connection.execute(select(table).filter_by(model=model).order_by(*table.primary_key))
        return [
            Patch(row.base, File(row.target, row.target_size), File(row.sha256, row.size), row.format) for row in rows
        ]


def build_patches(registry: Registry, model: str, bases: Mapping[File, set[str]]) -> list[Patch]:
    """Write the full download of each file, and each patch that beats it. Nothing refers to them yet."""
    known = {(patch.base, patch.target): patch for patch in read_patches(registry, model)}
    built = []
    for target, hashes in bases.items():
        if not _intact(registry, target):
            raise TrustError(f"the registry's copy of file {target.sha256[:12]} is damaged")
        full = known.get((EMPTY.sha256, target)) or _build(registry, EMPTY.sha256, target, None)
        # Only a file that devices were given can be a base. A patch from any other might show what is in it.
        shipped = [file for base, file in known if base == EMPTY.sha256 and file.sha256 in hashes]
        built.append(full)
        for base in shipped:
            if full and (base.sha256, target) not in known and _intact(registry, base):
                built.append(_build(registry, base.sha256, target, full.file.size))
    return [patch for patch in built if patch]


def record_patches(connection: Connection, model: str, patches: list[Patch]) -> None:
    rows = [
        {
            "model": model,
            "target": patch.target.sha256,
            "base": patch.base,
            "format": patch.format,
            "target_size": patch.target.size,
            "sha256": patch.file.sha256,
            "size": patch.file.size,
        }
        for patch in patches
    ]
    insert_missing(connection, tables.patches, rows)


def _intact(registry: Registry, file: File) -> bool:
    return registry.private.has(file) and File.of(registry.private.path(file.sha256)) == file


def _build(registry: Registry, base: str, target: File, size_to_beat: int | None) -> Patch | None:
    with tempfile.TemporaryDirectory(prefix="shrinkship-") as folder:
        out = Path(folder, "patch")
        source = None if base == EMPTY.sha256 else registry.private.path(base)
        file = make_patch(source, registry.private.path(target.sha256), out)
        if size_to_beat is not None and file.size >= size_to_beat:
            return None
        with out.open("rb") as stream:
            registry.public.put(stream, file.sha256)
    return Patch(base, target, file, PATCH_FORMAT)
