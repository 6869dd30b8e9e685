"""Reading releases, and the families and teachers behind them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Row, select

from shrinkship_bridge.offer import Patch
from shrinkship_bridge.wire import EMPTY, File
from shrinkship_registry.admin.releases import Download, ReleaseInfo, TeacherInfo
from shrinkship_registry.errors import NotFoundError
from shrinkship_registry.records import FamilyRecord, TeacherRecord
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases.patches import read_patches
from shrinkship_registry.storage import tables


def read_releases(registry: Registry, model: str, *conditions: ColumnElement[bool]) -> list[ReleaseInfo]:
    """A model's releases, oldest first."""
    table = tables.releases
    query = select(table, tables.families.c.record).join(tables.families).where(table.c.model == model, *conditions)
    with registry.database.connect() as connection:
        rows = connection.execute(query.order_by(table.c.number)).all()
    into: dict[File, list[Patch]] = defaultdict(list)
    for patch in read_patches(registry, model) if rows else ():
        into[patch.target].append(patch)
    return [_info(row, into) for row in rows]


def read_release(registry: Registry, model: str, number: int) -> ReleaseInfo:
    for release in read_releases(registry, model, tables.releases.c.number == number):
        return release
    raise NotFoundError(f"model {model!r} has no release {number}")


def newest_contracts(registry: Registry) -> dict[str, str]:
    """Each model, with the contract of its newest release."""
    table = tables.releases
    with registry.database.connect() as connection:
        rows = connection.execute(select(table.c.model, table.c.contract).order_by(table.c.model, table.c.number))
        return {row.model: row.contract for row in rows}


def require_model(registry: Registry, model: str) -> None:
    if model not in newest_contracts(registry):
        raise NotFoundError(f"there is no model {model!r}")


def read_teachers(registry: Registry) -> list[TeacherInfo]:
    """Every teacher, in the order of their first releases."""
    table = tables.releases
    query = select(tables.teachers.c.record, table.c.model, table.c.number).select_from(
        tables.teachers.join(tables.families).join(table)
    )
    made: dict[str, list[tuple[str, int]]] = defaultdict(list)
    with registry.database.connect() as connection:
        for record, model, number in connection.execute(query.order_by(table.c.created)):
            made[record].append((model, number))
    return [TeacherInfo(msgspec.json.decode(record, type=TeacherRecord), tuple(made[record])) for record in made]


def _info(row: Row[*tuple[Any, ...]], into: dict[File, list[Patch]]) -> ReleaseInfo:
    family = msgspec.json.decode(row.record, type=FamilyRecord)
    return ReleaseInfo(
        model=row.model,
        number=row.number,
        contract=row.contract,
        min_release=row.min_release,
        manifest=File(row.manifest, row.manifest_size),
        bundled=row.bundled,
        created=row.created,
        family=family,
        downloads=tuple(_download(each.signed.name, into[each.signed.file]) for each in family.variants),
    )


def _download(variant: str, patches: Sequence[Patch]) -> Download:
    full = min(patch.file.size for patch in patches if patch.base == EMPTY.sha256)
    return Download(variant, full, min((each.file.size for each in patches if each.base != EMPTY.sha256), default=None))
