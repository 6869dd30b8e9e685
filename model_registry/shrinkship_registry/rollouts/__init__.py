"""Reading and changing the stored rollouts. Every change is one compare-and-swap, in `_swap`."""

from datetime import UTC, datetime

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import insert, select, update
from sqlalchemy.exc import IntegrityError

from shrinkship_bridge.errors import InputError
from shrinkship_registry import audit
from shrinkship_registry.admin.rollouts import (
    Change,
    ChangeRequest,
    Denial,
    Deny,
    Pause,
    Preview,
    RollBack,
    Rollout,
    Withdraw,
)
from shrinkship_registry.errors import ConflictError, NotFoundError
from shrinkship_registry.field import evidence
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import read_numbered, read_release, read_releases, require_model
from shrinkship_registry.releases.numbering import spent_numbers
from shrinkship_registry.rollouts import changes, history, transitions
from shrinkship_registry.rollouts.history import Entry, History
from shrinkship_registry.rollouts.transitions import Tiers
from shrinkship_registry.storage import tables

# How often to try a swap that keeps losing to changes in other tiers.
_ATTEMPTS = 16


class _Stored(Struct):
    tiers: Tiers
    denials: tuple[Denial, ...]
    edited: bool
    left_withdrawn: tuple[int, ...] = ()


class _WithHistory(_Stored):
    history: History = ()


def read_rollouts(registry: Registry, model: str | None = None) -> list[Rollout]:
    table = tables.rollouts
    query = select(table).order_by(*table.primary_key)
    with registry.database.connect() as connection:
        rows = connection.execute(query if model is None else query.filter_by(model=model))
        return [
            Rollout(row.model, row.contract, row.revision, **asdict(msgspec.json.decode(row.state, type=_Stored)))
            for row in rows
        ]


def preview(registry: Registry, model: str, request: ChangeRequest, actor: str) -> Preview:
    """What `apply` would do now, or its refusal."""
    old = target(registry, model, request)
    if request.revision is not None and changes.is_stale(old, request.change, request.revision):
        raise history.stale_error(old, _history(registry, old), request.change, request.revision, actor)
    new = changes.changed(old, request.change, _releases_for(registry, old, request.change))
    return Preview(old, old, "") if new == old else Preview(old, changes.stamped(old, new), changes.describe(old, new))


def apply(registry: Registry, model: str, request: ChangeRequest, actor: str) -> Rollout:
    action, asked = str(request.change.__struct_config__.tag), history.fingerprint(request.change)
    for _ in range(_ATTEMPTS):
        plan = preview(registry, model, request, actor)
        if plan.after == plan.before or _swap(registry, plan, actor, action, request.reason, asked):
            return plan.after
        if request.revision is None and not isinstance(request.change, Pause):
            request = replace(request, revision=plan.before.revision)
    raise _conflict(model)


def made_already(registry: Registry, model: str, request: ChangeRequest, actor: str) -> Entry | None:
    """The change, if `actor` has made this very one since the request's revision, and it still stands."""
    if request.revision is None:
        return None
    old = target(registry, model, request)
    return history.find_repeat(old, _history(registry, old), request.change, request.revision, actor)


def stop_candidate(registry: Registry, rollout: Rollout, tier: str, why: str, *, withdraw: bool) -> Rollout:
    """Pause or withdraw a tier's candidate for the guard, unless the tier has changed since `rollout` was read."""
    [checked] = transitions.named(rollout.tiers, tier)
    for _ in range(_ATTEMPTS):
        old = _of_contract(registry, rollout.model, rollout.contract)
        if checked not in old.tiers:
            break
        new = replace(old, tiers=transitions.stop(old.tiers, tier, why, withdraw))
        plan = Preview(old, changes.stamped(old, new), changes.describe(old, new))
        if new == old:
            return old
        if _swap(registry, plan, audit.GUARD, "rollback" if withdraw else "pause", why):
            return plan.after
    raise _conflict(rollout.model)


def is_lost(registry: Registry, model: str, change: Change) -> bool:
    """Whether the change withdraws a number that a restore skipped. Devices may hold it, and no release will get it."""
    if not isinstance(change, RollBack | Withdraw) or not change.release:
        return False
    with registry.database.connect() as connection:
        spent = spent_numbers(connection)
    return change.release <= spent and not read_numbered(registry, model, [change.release])


def target(registry: Registry, model: str, request: ChangeRequest) -> Rollout:
    """The rollout that a request is about."""
    prefix, lost = request.contract or "", is_lost(registry, model, request.change)
    if not lost and (number := getattr(request.change, "release", None)):
        contract = read_release(registry, model, number).contract
        if not contract.startswith(prefix):
            raise InputError(f"release {number} has the contract {contract[:12]}, not {prefix}")
        return _of_contract(registry, model, contract)
    require_model(registry, model)
    found = [each for each in read_rollouts(registry, model) if each.contract.startswith(prefix)]
    if len(found) > 1:
        contracts = ", ".join(each.contract[:12] for each in found)
        advice = "name the lost release's contract, or each in turn" if lost else "name the release or the contract"
        raise InputError(f"{model!r} is rolled out for the contracts {contracts}: {advice}")
    if not found and prefix:
        raise NotFoundError(f"{model!r} is rolled out for no contract {prefix}")
    if not found:
        raise InputError(f"nothing of {model!r} has been rolled out yet")
    return found[0]


def _releases_for(registry: Registry, old: Rollout, change: Change) -> changes.Releases:
    """The releases that a change can depend on. They are few, however many the model has."""
    table, named = tables.releases, getattr(change, "release", None)
    conditions = [table.c.contract == old.contract]
    if named or not isinstance(change, Deny):  # a denial for every release may name any release's variant
        conditions.append(table.c.number.in_(old.offered | {named or 0}) | (table.c.min_release > 0))
    return {each.number: each for each in read_releases(registry, old.model, *conditions)}


def _of_contract(registry: Registry, model: str, contract: str) -> Rollout:
    stored = (each for each in read_rollouts(registry, model) if each.contract == contract)
    return next(stored, Rollout(model, contract, 0, ()))


def _history(registry: Registry, rollout: Rollout) -> History:
    query = select(tables.rollouts.c.state).filter_by(model=rollout.model, contract=rollout.contract)
    with registry.database.connect() as connection:
        state = connection.scalar(query)
    return msgspec.json.decode(state, type=_WithHistory).history if state else ()


def _swap(registry: Registry, plan: Preview, actor: str, action: str, reason: str, asked: str = "") -> bool:
    """Store the plan, unless the rollout has changed since it was made."""
    old, new = plan.before, plan.after
    key = {"model": old.model, "contract": old.contract}
    latest = history.extended(
        _history(registry, old), Entry(new.revision, datetime.now(UTC), actor, plan.detail, asked)
    )
    stored = msgspec.json.encode(_WithHistory(new.tiers, new.denials, new.edited, new.left_withdrawn, latest)).decode()
    values = {"revision": new.revision, "state": stored}
    try:
        with registry.database.begin() as connection:
            swap = update(tables.rollouts).filter_by(**key, revision=old.revision).values(values)
            if not old.revision:
                connection.execute(insert(tables.rollouts).values(key | values))
            elif not connection.execute(swap).rowcount:
                return False
            for release, tier in transitions.overruled(old.tiers, new.tiers):
                evidence.forget_evidence(connection, old.model, release, tier)
            audit.record(connection, actor, action, old.model, plan.detail, reason)
    except IntegrityError:
        return False
    return True


def _conflict(model: str) -> ConflictError:
    return ConflictError(f"someone else has just changed the rollout of {model!r}; look at it again")
