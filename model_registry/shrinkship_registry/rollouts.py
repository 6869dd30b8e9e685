"""Stored rollouts. Every change goes through `_swap`."""

import msgspec
from msgspec.structs import replace
from sqlalchemy import insert, select, update
from sqlalchemy.exc import IntegrityError

from shrinkship_bridge.errors import InputError
from shrinkship_registry import tables, transitions
from shrinkship_registry.admin.rollouts import RollbackRequest, Rollout, RolloutRequest
from shrinkship_registry.errors import ConflictError
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import read_release, require_model
from shrinkship_registry.transitions import Tiers


def read_rollouts(registry: Registry, model: str | None = None) -> list[Rollout]:
    table = tables.rollouts
    query = select(table).order_by(*table.primary_key)
    with registry.database.connect() as connection:
        rows = connection.execute(query if model is None else query.filter_by(model=model))
        return [
            Rollout(row.model, row.contract, row.revision, msgspec.json.decode(row.tiers, type=Tiers)) for row in rows
        ]


def roll_out(registry: Registry, model: str, request: RolloutRequest) -> Rollout:
    release = read_release(registry, model, request.release)
    stored = (each for each in read_rollouts(registry, model) if each.contract == release.contract)
    old = next(stored, Rollout(model, release.contract, 0, ()))
    tiers = transitions.roll_out(
        old.tiers, release.number, release.family.tiers, request.tier, request.percent, _min_releases(registry, model)
    )
    return _swap(registry, old, tiers, request.revision)


def roll_back(registry: Registry, model: str, request: RollbackRequest) -> Rollout:
    require_model(registry, model)
    rollouts = read_rollouts(registry, model)
    if request.release:
        contract = read_release(registry, model, request.release).contract
        rollouts = [each for each in rollouts if each.contract == contract]
    if not rollouts:
        raise InputError(f"nothing of {model!r} is rolled out there, so there is nothing to roll back")
    if len(rollouts) > 1:
        raise InputError(f"{model!r} is rolled out for {len(rollouts)} contracts: name the release to withdraw")
    [old] = rollouts
    number = request.release or transitions.newest_offered(old.tiers, request.tier)
    tiers = transitions.withdraw(old.tiers, number, request.tier, _min_releases(registry, model))
    return _swap(registry, old, tiers, request.revision)


def _swap(registry: Registry, old: Rollout, tiers: Tiers, seen_revision: int | None) -> Rollout:
    conflict = ConflictError(f"someone else has just changed the rollout of {old.model!r}; look at it again")
    if seen_revision is not None and any(each.revision > seen_revision for each in old.tiers if each not in tiers):
        raise conflict
    if tiers == old.tiers:
        return old
    revision = old.revision + 1
    tiers = tuple(each if each in old.tiers else replace(each, revision=revision) for each in tiers)
    key = {"model": old.model, "contract": old.contract}
    values = {"revision": revision, "tiers": msgspec.json.encode(tiers).decode()}
    try:
        with registry.database.begin() as connection:
            swap = update(tables.rollouts).filter_by(**key, revision=old.revision).values(values)
            if not old.revision:
                connection.execute(insert(tables.rollouts).values(key | values))
            elif not connection.execute(swap).rowcount:
                raise conflict
    except IntegrityError as error:
        raise conflict from error
    return replace(old, revision=revision, tiers=tiers)


def _min_releases(registry: Registry, model: str) -> dict[int, int]:
    table = tables.releases
    with registry.database.connect() as connection:
        rows = connection.execute(select(table.c.number, table.c.min_release).filter_by(model=model))
        return {row.number: row.min_release for row in rows}
