"""How the tier rules of a rollout change: by an operator's edit, or to those of a family. No I/O."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

from msgspec import UNSET
from msgspec.structs import asdict, replace

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.profile import RAM_CLASSES_MB
from shrinkship_registry.admin.rollouts import EditTier, Rollout, TierRollout
from shrinkship_registry.rollouts.transitions import Tiers, named
from shrinkship_registry.tiers import Tier, check_tiers, tier_at

FLOORS = ("max_drop", "min_metric")


def edit(rollout: Rollout, change: EditTier) -> Rollout:
    fields = {name: value for name, value in asdict(change).items() if value is not UNSET}
    del fields["name"], fields["add"]
    if fields.keys() & FLOORS:
        raise InputError("a tier's floor is signed into each release: publish a family that has the new floor")
    rules = rollout.rules
    if change.add:
        if any(each.name.lower() == change.name.lower() for each in rules):
            raise InputError(f"there is a tier {change.name!r} already")
        return _edited(rollout, [*rules, Tier(change.name, **fields)])
    if not fields:
        raise InputError("say what to change in the tier")
    [state] = named(rollout.tiers, change.name)
    return _edited(rollout, [replace(each, **fields) if each == state.rule else each for each in rules])


def remove(rollout: Rollout, name: str) -> Rollout:
    [state] = named(rollout.tiers, name)
    if len(rollout.tiers) == 1:
        raise InputError("the last tier cannot be removed")
    return _edited(rollout, [each.rule for each in rollout.tiers if each != state])


def reset(rollout: Rollout, rules: Sequence[Tier]) -> Rollout:
    return replace(_with_rules(rollout, rules), edited=False)


def take_over(rollout: Rollout, release: int, rules: Sequence[Tier]) -> Rollout:
    """Adopt the `rules` of `release` once it is stable in every tier. Edited rules take only its floors."""
    if not all(each.stable == release and each.candidate is None for each in rollout.tiers):
        return rollout
    if rollout.edited:
        floors = {rule.name: {name: getattr(rule, name) for name in FLOORS} for rule in rules}
        rules = [replace(each.rule, **floors.get(each.rule.name, {})) for each in rollout.tiers]
    return _with_rules(rollout, rules)


def _edited(rollout: Rollout, rules: Sequence[Tier]) -> Rollout:
    new = _with_rules(rollout, rules)
    return rollout if new == rollout else replace(new, edited=True)


def _with_rules(rollout: Rollout, rules: Sequence[Tier]) -> Rollout:
    names, rules = {rule.name for rule in rules}, check_tiers(rules)
    for each in rollout.tiers:
        if each.candidate and each.rule.name not in names:
            raise InputError(f"tier {each.rule.name!r} has the candidate {each.candidate}: complete it or roll it back")
    brought, tiers = _withdrawals_brought(rollout, rules), []
    for rule in rules:
        state = _predecessor(rollout.tiers, rule)
        withdrawn = {*state.withdrawn, *brought[rule]} - state.held
        tiers.append(replace(state, rule=rule, withdrawn=tuple(sorted(withdrawn))))
    return replace(rollout, tiers=tuple(tiers), left_withdrawn=tuple(sorted(brought[None])))


def _withdrawals_brought(old: Rollout, rules: Sequence[Tier]) -> dict[Tier | None, set[int]]:
    """For each new tier, and for None (no tier), the withdrawals in the tiers that its devices come from.

    A device that moves may not have heard of them yet, and an offer that leaves one out lets the release run again.
    """
    withdrawn = {None: old.left_withdrawn} | {each.rule: each.withdrawn for each in old.tiers}
    brought: dict[Tier | None, set[int]] = defaultdict(set)
    for ram_mb, speed in product(RAM_CLASSES_MB, {0, *(rule.min_speed for rule in (*old.rules, *rules))}):
        brought[tier_at(ram_mb, speed, rules)].update(withdrawn[tier_at(ram_mb, speed, old.rules)])
    return brought


def _predecessor(tiers: Tiers, rule: Tier) -> TierRollout:
    """The tier whose history a new rule takes over: the one with its name, or that which held its weakest devices."""
    namesakes = [each for each in tiers if each.rule.name == rule.name]
    held = [each for each in tiers if each.rule.min_ram_mb <= rule.min_ram_mb and each.rule.min_speed <= rule.min_speed]
    return (namesakes or held or tiers[:1])[-1]
