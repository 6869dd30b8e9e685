"""Reading releases, and the families and teachers behind them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Connection, Row, case, func, select, tuple_

from shrinkship_bridge.protocol.basics import EMPTY, File
from shrinkship_registry.admin.releases import Download, ReleaseInfo, TeacherInfo
from shrinkship_registry.errors import NotFoundError
from shrinkship_registry.meaning import declared
from shrinkship_registry.records import FamilyRecord, TeacherRecord
from shrinkship_registry.registry import Registry
from shrinkship_registry.storage import tables

_Sizes = dict[str, tuple[int, int | None]]  # of a file's full download and its smallest patch
# Past this many files it is cheaper to read all of a model's patches than to name them.
_MOST_NAMED = 500

_earlier, _its_family = tables.releases.alias(), tables.families.alias()
_RECORD_BEFORE = (
    select(_its_family.c.record)
    .select_from(_earlier.join(_its_family))
    .where(_earlier.c.model == tables.releases.c.model, _earlier.c.number < tables.releases.c.number)
    .order_by(_earlier.c.number.desc())
    .limit(1)
    .label("record_before")
)
_WITH_RECORDS = select(tables.releases, tables.families.c.record, _RECORD_BEFORE).join(tables.families)


class Listed(NamedTuple):
    """What is known of a release without reading its family's record. `families` and `parent` are hashes.

    A family whose contract was marked at publishing has two: the registry's, and that of the publisher's own copy.
    """

    number: int
    contract: str
    families: set[str]
    parent: str | None


def list_releases(registry: Registry, model: str) -> list[Listed]:
    """A model's releases, newest first."""
    table, record = tables.releases, tables.families.c.record
    marked = case((record.like('%"meaning":"% #%'), record))
    query = select(table.c.number, table.c.contract, table.c.family, tables.families.c.parent, marked).join_from(
        table, tables.families
    )
    with registry.database.connect() as connection:
        rows = connection.execute(query.where(table.c.model == model).order_by(table.c.number.desc()))
        return [
            Listed(number, contract, {family, _unmarked_hash(text) if text else family}, parent)
            for number, contract, family, parent, text in rows
        ]


def read_releases(registry: Registry, model: str, *conditions: ColumnElement[bool]) -> list[ReleaseInfo]:
    """A model's releases, oldest first."""
    table = tables.releases
    query = _WITH_RECORDS.where(table.c.model == model, *conditions)
    with registry.database.connect() as connection:
        rows = connection.execute(query.order_by(table.c.number)).all()
        records = {record for row in rows for record in (row.record, row.record_before) if record}
        families = {record: msgspec.json.decode(record, type=FamilyRecord) for record in records}
        files = {variant.signed.file.sha256 for row in rows for variant in families[row.record].variants}
        sizes = _download_sizes(connection, model, files) if files else {}
    return [_info(row, families[row.record], families.get(row.record_before), sizes) for row in rows]


def read_numbered(registry: Registry, model: str, numbers: Iterable[int]) -> list[ReleaseInfo]:
    return read_releases(registry, model, tables.releases.c.number.in_(set(numbers)))


def read_release(registry: Registry, model: str, number: int) -> ReleaseInfo:
    for release in read_numbered(registry, model, [number]):
        return release
    raise NotFoundError(f"model {model!r} has no release {number}")


def newest_contracts(registry: Registry) -> dict[str, str]:
    """Each model, with the contract of its newest release."""
    table = tables.releases
    newest = select(table.c.model, func.max(table.c.number)).group_by(table.c.model).correlate(None)
    query = select(table.c.model, table.c.contract).where(tuple_(*table.primary_key).in_(newest))
    with registry.database.connect() as connection:
        return dict(connection.execute(query.order_by(table.c.model)).all())


def require_model(registry: Registry, model: str) -> None:
    with registry.database.connect() as connection:
        if not connection.scalar(select(tables.releases.c.number).filter_by(model=model).limit(1)):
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


def _unmarked_hash(record: str) -> str:
    family = msgspec.json.decode(record, type=FamilyRecord)
    return replace(family, contract=declared(family.contract)).hash


def _download_sizes(connection: Connection, model: str, files: set[str]) -> _Sizes:
    table = tables.patches
    kinds = (table.c.base == EMPTY.sha256, table.c.base != EMPTY.sha256)
    query = select(table.c.target, *(func.min(table.c.size).filter(kind) for kind in kinds)).filter_by(model=model)
    if len(files) <= _MOST_NAMED:
        query = query.where(table.c.target.in_(files))
    return {target: (full, patch) for target, full, patch in connection.execute(query.group_by(table.c.target))}


def _info(row: Row[*tuple[Any, ...]], family: FamilyRecord, before: FamilyRecord | None, sizes: _Sizes) -> ReleaseInfo:
    downloads = []
    for signed in (each.signed for each in family.variants):
        full, patch = sizes[signed.file.sha256]
        downloads.append(Download(signed.name, full, 0 if before and signed.file in before.public_files else patch))
    return ReleaseInfo(
        model=row.model,
        number=row.number,
        contract=row.contract,
        min_release=row.min_release,
        manifest=File(row.manifest, row.manifest_size),
        bundled=row.bundled,
        created=row.created,
        family=family,
        downloads=tuple(downloads),
    )
