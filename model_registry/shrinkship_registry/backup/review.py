"""Taking restored rollouts off offer, until an operator has reviewed them.

A snapshot cannot know what was withdrawn, denied or paused after it. Pausing would not do: an offer that names any
release replaces a device's list of withdrawn ones. An empty offer only adds to it, and the device keeps its model.
"""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select, update

from shrinkship_registry import audit
from shrinkship_registry.admin.rollouts import Rollout, TierRollout
from shrinkship_registry.backup.newer_snapshots import Row
from shrinkship_registry.rollouts.changes import stamped
from shrinkship_registry.storage import tables

_CHANGED = ("tiers", "denials", "left_withdrawn")
_REASON = "a snapshot cannot know what was withdrawn, denied or paused after it"


class Review(Struct, frozen=True):
    """A rollout that offers nothing now. `was` says what it offered, and `commands` would offer that again."""

    model: str
    contract: str
    was: str
    commands: tuple[str, ...]


def take_off_offer(connection: Connection, later: Sequence[Row]) -> tuple[Review, ...]:
    """`later` are the rollouts of newer snapshots, whose withdrawals, denials and pauses hold too."""
    table, reviews = tables.rollouts, []
    for row in connection.execute(select(table).order_by(*table.primary_key)).mappings().all():
        key = {"model": row["model"], "contract": row["contract"]}
        old = _rollout(dict(row))
        known = _with_newer(old, [_rollout(each) for each in later if key.items() <= each.items()])
        new = stamped(old, replace(known, tiers=tuple(map(_off_offer, known.tiers))))
        state = msgspec.json.decode(row["state"]) | {name: getattr(new, name) for name in _CHANGED}
        stored = update(table).filter_by(**key).values(revision=new.revision, state=msgspec.json.encode(state).decode())
        connection.execute(stored)
        if known.offered:
            was = "; ".join(f"{each.rule.name}: {each.summary}" for each in known.tiers)
            reviews.append(Review(old.model, old.contract, was, tuple(_commands(known))))
            detail = f"offers nothing until it is rolled out again (was {was})"
            audit.record(connection, audit.SERVER, "restore", old.model, detail, _REASON)
    return tuple(reviews)


def _rollout(row: Row) -> Rollout:
    columns = {name: row[name] for name in ("model", "contract", "revision")}
    return msgspec.convert(columns | msgspec.json.decode(row["state"]), Rollout)


def _with_newer(rollout: Rollout, later: Sequence[Rollout]) -> Rollout:
    """The rollout with the withdrawals, denials and pauses of its `later` versions added."""

    def tier(state: TierRollout) -> TierRollout:
        # If no later tier has this one's name, any of them may have its devices.
        counterparts = [
            counterpart
            for each in later
            for counterpart in [one for one in each.tiers if one.rule.name == state.rule.name] or each.tiers
        ]
        withdrawn = {number for each in (state, *counterparts) for number in each.withdrawn}
        earlier = [each for each in (*state.earlier, state.stable) if each and each not in withdrawn]
        stable = earlier.pop() if earlier else None
        state = replace(state, stable=stable, earlier=tuple(earlier), withdrawn=tuple(sorted(withdrawn)))
        state = replace(state, replaced=tuple(each for each in state.replaced if each not in withdrawn))
        if state.candidate is None or state.candidate in withdrawn:
            return replace(state, candidate=None, cohorts=0, paused=False)
        same = [each for each in (state, *counterparts) if each.candidate == state.candidate]
        stop = next((each for each in same if each.stopped), state)
        paused = any(each.paused for each in same)
        return replace(state, paused=paused, stopped=stop.stopped, stopped_release=stop.stopped_release)

    denials = dict.fromkeys(denial for each in (rollout, *later) for denial in each.denials)
    left = sorted({number for each in (rollout, *later) for number in each.left_withdrawn})
    return replace(rollout, tiers=tuple(map(tier, rollout.tiers)), denials=tuple(denials), left_withdrawn=tuple(left))


def _off_offer(state: TierRollout) -> TierRollout:
    """The tier with nothing on offer.

    Its stable release joins `earlier`, so that its `min_release` still applies, and rolling out an older one withdraws
    it.
    """
    earlier = (*state.earlier, state.stable) if state.stable else state.earlier
    return replace(state, stable=None, earlier=earlier, candidate=None, cohorts=0, paused=False, restored=True)


def _commands(rollout: Rollout) -> Iterator[str]:
    """The commands that would offer the releases again. A paused candidate is left out: its devices keep it anyway."""
    tiers: dict[str, list[str]] = {}
    for each in rollout.tiers:
        if each.stable:
            tiers.setdefault(str(each.stable), []).append(each.rule.name)
    for each in rollout.tiers:
        if each.candidate and not each.paused:
            tiers.setdefault(f"{each.candidate} --percent {each.percent:g}", []).append(each.rule.name)
    for arguments, names in tiers.items():
        for tier in [""] if len(names) == len(rollout.tiers) else [f" --tier {name}" for name in names]:
            yield f"shrinkship rollout {rollout.model} {arguments}{tier}"
