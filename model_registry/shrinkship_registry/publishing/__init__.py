"""Publishing: blobs first, then patches, then one transaction that makes the release exist."""

import logging
from collections.abc import Collection
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from sqlalchemy import insert, select, update
from sqlalchemy.exc import IntegrityError

from shrinkship_bridge.errors import InputError, TrustError
from shrinkship_bridge.protocol.basics import EMPTY, File
from shrinkship_bridge.protocol.manifest import Manifest
from shrinkship_bridge.protocol.profile import MAX_SPEED, major_minor
from shrinkship_registry import audit
from shrinkship_registry.admin.common import check_model_name
from shrinkship_registry.admin.releases import Draft, Plan, Publication, ReleaseInfo
from shrinkship_registry.errors import ConflictError
from shrinkship_registry.files import sweep_scratch
from shrinkship_registry.meaning import list_files
from shrinkship_registry.publishing.contracts import as_released
from shrinkship_registry.publishing.precedence import is_overtaken
from shrinkship_registry.publishing.signers import require_known_key, signers_in, signers_of
from shrinkship_registry.records import FamilyRecord
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import newest_contracts, read_release, read_releases
from shrinkship_registry.releases.numbering import latest_releases, spent_numbers
from shrinkship_registry.releases.patch_routes import plausible_bases
from shrinkship_registry.releases.patches import build_patches, read_patches, record_patches
from shrinkship_registry.rollouts import read_rollouts
from shrinkship_registry.storage import tables
from shrinkship_registry.storage.database import insert_missing
from shrinkship_registry.tiers import check_tiers

MAX_VARIANTS = MAX_ASSETS = 64


class _Checked(NamedTuple):
    """A draft, checked against the model's releases.

    `family` has the contract that it will be released under, and is None until its labels and vocabulary are uploaded.
    `reusable` are the releases of this same family, which a retry may return.
    """

    number: int
    missing: tuple[File, ...]
    family: FamilyRecord | None
    reusable: list[ReleaseInfo]


def plan(registry: Registry, model: str, draft: Draft) -> Plan:
    """Check a draft before its large files are uploaded."""
    checked = _check(registry, model, draft, draft.signers)
    return Plan(checked.number, checked.missing, checked.family.contract.meaning if checked.family else None)


def publish(registry: Registry, model: str, publication: Publication, actor: str) -> ReleaseInfo:
    """The new release, or the one that an earlier try of the same publication made."""
    manifest, own = _read_signed(publication.manifest), publication.draft.family
    signers = signers_in(publication.manifest)
    number, missing, family, reusable = _check(registry, model, publication.draft, signers)
    signed = replace(own, contract=replace(own.contract, meaning=manifest.contract.meaning))
    if manifest != signed.manifest(model, manifest.release, manifest.min_release):
        raise TrustError(f"the signed manifest does not describe this family of {model!r}")
    if manifest.min_release > manifest.release:
        raise InputError(f"min_release {manifest.min_release} is above this release's own number, {manifest.release}")
    if missing or family is None:
        raise InputError(f"file {missing[0].sha256[:12]} of the family has not been uploaded")
    for each in reusable:
        same = (each.contract, each.min_release) == (manifest.contract_hash, manifest.min_release)
        if same and signers <= signers_of(registry, each):
            return _repeat(registry, each, publication.bundled, actor)
    taken = ConflictError(f"release {manifest.release} is not the next release of {model!r}; publish again")
    if manifest.release != number:
        raise taken
    if manifest.contract != family.contract:
        raise InputError(
            "this family's labels, vocabulary or order of outputs give it another contract than the one that was "
            "signed; upgrade Shrinkship where you publish"
        )

    recent = latest_releases(model, registry.patch_releases)
    older = [release.family for release in read_releases(registry, model, recent | tables.releases.c.bundled)]
    patches = build_patches(registry, model, plausible_bases(family, older))
    envelope = registry.public.put_bytes(publication.manifest)
    teacher = family.teacher and family.teacher.weights.sha256
    release = insert(tables.releases).values(
        model=model,
        number=manifest.release,
        family=family.hash,
        contract=manifest.contract_hash,
        min_release=manifest.min_release,
        manifest=envelope.sha256,
        manifest_size=envelope.size,
        bundled=publication.bundled,
        created=datetime.now(UTC),
    )
    try:
        with registry.database.begin() as connection:
            if teacher:
                insert_missing(connection, tables.teachers, [{"sha256": teacher, "record": _json(family.teacher)}])
            row = {"sha256": family.hash, "teacher": teacher, "parent": family.parent, "record": _json(family)}
            insert_missing(connection, tables.families, [row])
            connection.execute(release)  # before the patches, so that a rival publish waits here and locks none
            record_patches(connection, model, patches)
            variants = ", ".join(variant.signed.name for variant in family.variants)
            audit.record(connection, actor, audit.PUBLISH, model, f"release {manifest.release}, with {variants}")
    except IntegrityError as error:
        raise taken from error
    return read_release(registry, model, manifest.release)


def sweep(registry: Registry) -> None:
    """Remove what killed uploads and publishes left behind. Whole files stay, and spare the next try its upload."""
    sweep_scratch()
    try:
        registry.public.sweep()
        registry.private.sweep()
    except OSError as error:  # no reason to refuse a release
        logging.getLogger(__name__).warning("cannot remove abandoned uploads: %s", error)


def replace_signatures(registry: Registry, model: str, number: int, signed: bytes, actor: str) -> ReleaseInfo:
    release = read_release(registry, model, number)
    if _read_signed(signed) != release.family.manifest(model, number, release.min_release):
        raise TrustError(f"that is not the manifest of release {number}, and a release never changes")
    envelope = registry.public.put_bytes(signed)
    return _update(
        registry, model, number, actor, audit.SIGN_AGAIN, manifest=envelope.sha256, manifest_size=envelope.size
    )


def mark_bundled(registry: Registry, model: str, number: int, actor: str) -> ReleaseInfo:
    read_release(registry, model, number)
    return _update(registry, model, number, actor, audit.MARK_BUNDLED, bundled=True)


def _check(registry: Registry, model: str, draft: Draft, signers: Collection[str]) -> _Checked:
    check_model_name(model)
    _check_family(draft.family)
    # The number comes from the same reading as the checks, so a rival that passes them too fails on the number.
    releases, rollouts = read_releases(registry, model), read_rollouts(registry, model)
    with registry.database.connect() as connection:
        spent = spent_numbers(connection)
        records = connection.scalars(select(tables.families.c.record))
        private = {file for each in records for file in msgspec.json.decode(each, type=FamilyRecord).private_files}
    for other in newest_contracts(registry).keys() - {model}:
        if other.lower() == model.lower():  # a device names a folder after the model, and some disks ignore case
            raise InputError(f"there is already a model {other!r}, and {model!r} differs from it only in case")
    if private.union(draft.family.private_files).intersection(draft.family.public_files):
        raise InputError("a teacher or training state cannot also be a variant or an asset: devices would get it")
    number = max([spent, *(each.number for each in releases)]) + 1
    files = dict.fromkeys(draft.family.public_files + draft.family.private_files)
    missing = tuple(file for file in files if not registry.private.has(file))
    if set(missing).intersection(list_files(draft.family).values()):
        return _Checked(number, missing, None, [])

    family = as_released(registry, draft, releases, rollouts)
    contract, sha256 = family.contract.hash, family.hash
    earlier = [each for each in releases if each.contract == contract]
    if signers and not draft.new_key:
        require_known_key(registry, signers, earlier)
    # A release from before a restore is not reused: devices may hold a higher number, and would ignore it.
    same = (each for each in earlier[::-1] if each.number > spent and each.family.hash == sha256)
    return _Checked(number, missing, family, [each for each in same if not is_overtaken(each, releases, rollouts)])


def _repeat(registry: Registry, release: ReleaseInfo, bundled: bool, actor: str) -> ReleaseInfo:
    """Finish a retry of a publication, and rebuild any of the release's patches that have been lost."""
    model, recorded = release.model, read_patches(registry, release.model)
    patches = [each for each in recorded if each.base != EMPTY.sha256]
    bases = {file: {each.base for each in patches if each.target == file} for file in release.family.public_files}
    if rebuilt := [each for each in build_patches(registry, model, bases) if each not in recorded]:
        with registry.database.begin() as connection:
            record_patches(connection, model, rebuilt)
            audit.record(connection, actor, audit.PUBLISH, model, f"release {release.number} again, with new patches")
    if bundled and not release.bundled:
        return mark_bundled(registry, model, release.number, actor)
    return read_release(registry, model, release.number)


def _update(registry: Registry, model: str, number: int, actor: str, action: str, **values: object) -> ReleaseInfo:
    with registry.database.begin() as connection:
        connection.execute(update(tables.releases).filter_by(model=model, number=number).values(values))
        audit.record(connection, actor, action, model, f"release {number}")
    return read_release(registry, model, number)


def _check_family(family: FamilyRecord) -> None:
    if {tier.name for tier in check_tiers(family.tiers)} != family.floors.keys():
        raise InputError("a family needs one floor for each of its tiers")
    if not 0 < len(family.variants) <= MAX_VARIANTS or len(family.assets) > MAX_ASSETS:
        raise InputError(f"a family has 1 to {MAX_VARIANTS} variants, and at most {MAX_ASSETS} assets")
    if len({variant.signed.name for variant in family.variants}) < len(family.variants):
        raise InputError("two variants have the same name")
    for signed in (variant.signed for variant in family.variants):
        # Selection computes with the version and the lab speed, so a bad one would fail every check-in.
        try:
            major_minor(signed.runtime_version)
        except ValueError as error:
            raise InputError(f"variant {signed.name!r} has a bad runtime version: {error}") from error
        if abs(signed.lab_speed) > 2 * MAX_SPEED:
            raise InputError(f"variant {signed.name!r} has a lab speed that no machine has: {signed.lab_speed:g}")


def _read_signed(signed: bytes) -> Manifest:
    from shrinkship_bridge.protocol.signatures import (
        read_unverified,  # its library imports boto3, wherever that is installed
    )

    manifest = read_unverified(signed)
    if not signers_in(signed):
        raise TrustError("the manifest has no signature")
    return manifest


def _json(record: object) -> str:
    return msgspec.json.encode(record).decode()
