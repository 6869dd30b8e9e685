"""Building a new release's patches, and reading a model's."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from sqlalchemy import Connection, delete, select

from shrinkship_bridge.patch import PATCH_FORMAT
from shrinkship_bridge.protocol.basics import EMPTY, File
from shrinkship_bridge.protocol.offer import Patch
from shrinkship_registry.delta import make_patch
from shrinkship_registry.files import scratch_folder
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables
from shrinkship_registry.storage.database import insert_missing


def read_patches(registry: Registry, model: str) -> list[Patch]:
    table = tables.patches
    with registry.database.connect() as connection:
        rows = connection.execute(select(table).filter_by(model=model).order_by(*table.primary_key))
        return [
            Patch(row.base, File(row.target, row.target_size), File(row.sha256, row.size), row.format) for row in rows
        ]


def build_patches(registry: Registry, model: str, bases: Mapping[File, set[str]]) -> list[Patch]:
    """Write the full download of each file, and each patch that beats it. Nothing refers to them yet."""
    recorded = read_patches(registry, model)
    # Only a file that devices were given can be a base. A patch from any other might show what is in it.
    shipped = [patch.target for patch in recorded if patch.base == EMPTY.sha256]
    known = {
        (each.base, each.target): each for each in recorded if each.target in bases and registry.public.has(each.file)
    }
    built: list[Patch | None] = []
    for target, hashes in bases.items():
        full = known.get((EMPTY.sha256, target))
        wanted = [base for base in shipped if base.sha256 in hashes and (base.sha256, target) not in known]
        if full and not wanted:
            built.append(full)
            continue
        with registry.private.on_disk(target) as path:
            full = full or _build(registry, EMPTY, target, path, None)
            built.append(full)
            for base in wanted:
                if full and registry.private.has(base):
                    built.append(_build(registry, base, target, path, full.file.size))
    return [patch for patch in built if patch]


def record_patches(connection: Connection, model: str, patches: list[Patch]) -> None:
    for patch in patches:  # one that was lost and built again by a newer encoder has other bytes
        key = {"model": model, "target": patch.target.sha256, "base": patch.base, "format": patch.format}
        connection.execute(delete(tables.patches).filter_by(**key))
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


def _build(registry: Registry, base: File, target: File, path: Path, size_to_beat: int | None) -> Patch | None:
    with scratch_folder() as folder, nullcontext() if base == EMPTY else registry.private.on_disk(base) as source:
        file = make_patch(source, path, folder / "patch")
        if size_to_beat is not None and file.size >= size_to_beat:
            return None
        with (folder / "patch").open("rb") as stream:
            registry.public.put(stream, file.sha256)
    return Patch(base.sha256, target, file, PATCH_FORMAT)
