"""How the tier rules of a rollout change: by an operator's edit, or to those of a family. No I/O."""

from collections.abc import Sequence

from msgspec import UNSET
from msgspec.structs import asdict, replace

from shrinkship_bridge.errors import InputError
from shrinkship_registry.admin.rollouts import EditTier, Rollout, TierRollout
from shrinkship_registry.rollouts.transitions import Tiers, named
from shrinkship_registry.tiers import Tier, check_tiers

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
    return replace(rollout, tiers=_with_rules(rollout.tiers, rules), edited=False)


def take_over(rollout: Rollout, release: int, rules: Sequence[Tier]) -> Rollout:
    """Adopt the `rules` of `release` once it is stable in every tier. Edited rules take only its floors."""
    if not all(each.stable == release and each.candidate is None for each in rollout.tiers):
        return rollout
    if rollout.edited:
        floors = {rule.name: {name: getattr(rule, name) for name in FLOORS} for rule in rules}
        rules = [replace(each.rule, **floors.get(each.rule.name, {})) for each in rollout.tiers]
    return replace(rollout, tiers=_with_rules(rollout.tiers, rules))


def _edited(rollout: Rollout, rules: Sequence[Tier]) -> Rollout:
    tiers = _with_rules(rollout.tiers, rules)
    return rollout if tiers == rollout.tiers else replace(rollout, tiers=tiers, edited=True)


def _with_rules(tiers: Tiers, rules: Sequence[Tier]) -> Tiers:
    names = {rule.name for rule in rules}
    for each in tiers:
        if each.candidate and each.rule.name not in names:
            raise InputError(f"tier {each.rule.name!r} has the candidate {each.candidate}: complete it or roll it back")
    return tuple(replace(_predecessor(tiers, rule), rule=rule) for rule in check_tiers(rules))


def _predecessor(tiers: Tiers, rule: Tier) -> TierRollout:
    """The tier whose history a new rule takes over: its namesake, or the one that its least devices were in."""
    namesakes = [each for each in tiers if each.rule.name == rule.name]
    held = [each for each in tiers if each.rule.min_ram_mb <= rule.min_ram_mb and each.rule.min_speed <= rule.min_speed]
    return (namesakes or held or tiers[:1])[-1]
