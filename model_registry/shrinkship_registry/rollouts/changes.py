"""What a requested change makes of a rollout, whether it is stale, and how the audit log words it. No I/O."""

from collections.abc import Iterator, Mapping
from typing import assert_never

from msgspec.structs import asdict, replace

from shrinkship_bridge.errors import InputError
from shrinkship_registry.admin import rollouts as wire
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.admin.rollouts import Change, Rollout, TierRollout
from shrinkship_registry.rollouts import denials, rules, transitions
from shrinkship_registry.rollouts.transitions import Tiers
from shrinkship_registry.tiers import Tier, check_tiers

Releases = Mapping[int, ReleaseInfo]
_Step = (
    wire.RollOut | wire.Raise | wire.Complete | wire.Pause | wire.Resume | wire.RollBack | wire.Withdraw | wire.SetGuard
)


def changed(old: Rollout, change: Change, releases: Releases) -> Rollout:
    """`releases` has those on offer, any that set a `min_release`, and the one that the change names.

    It lacks only a release that was lost in a restore, which can be rolled back or withdrawn and nothing else.
    """
    if not old.tiers:
        if not isinstance(change, wire.RollOut):
            raise InputError(f"nothing of {old.model!r} has been rolled out for that contract yet")
        old = replace(old, tiers=tuple(map(TierRollout, check_tiers(releases[change.release].family.tiers))))
    match change:
        case wire.EditTier():
            return rules.edit(old, change)
        case wire.RemoveTier():
            return rules.remove(old, change.name)
        case wire.ResetTiers():
            return rules.reset(old, releases[_newest(old.tiers)].family.tiers)
        case wire.Deny():
            meant = [releases[change.release]] if change.release else releases.values()
            names = {variant.signed.name for each in meant for variant in each.family.variants}
            act = denials.allow if isinstance(change, wire.Allow) else denials.deny
            return replace(old, denials=act(old.denials, change, names))
    new = replace(old, tiers=_stepped(old.tiers, change, releases))
    stable = new.tiers[0].stable
    if stable and new != old and isinstance(change, wire.RollOut | wire.Raise | wire.Complete):
        return rules.take_over(new, stable, releases[stable].family.tiers)
    return new


def is_stale(old: Rollout, change: Change, seen: int) -> bool:
    """Whether to refuse a change that was made from the revision `seen`, because it could undo a later one."""
    if seen > old.revision:
        return True
    return changed_since(old, change, seen) and type(change) is not wire.Deny  # a new denial undoes nobody's work


def changed_since(old: Rollout, change: Change, seen: int) -> bool:
    """Whether what the change is about has changed since the revision `seen`."""
    if isinstance(change, _Step):
        return bool(old.tiers) and any(each.revision > seen for each in transitions.named(old.tiers, change.tier))
    return seen < old.revision


def stamped(old: Rollout, new: Rollout) -> Rollout:
    """`new` with the next revision number, also on each tier that changed. A change of rules changes every tier."""
    revision, same_rules = old.revision + 1, old.rules == new.rules
    tiers = (each if same_rules and each in old.tiers else replace(each, revision=revision) for each in new.tiers)
    return replace(new, revision=revision, tiers=tuple(tiers))


def describe(old: Rollout, new: Rollout) -> str:
    parts = [*_steps(old, new), *(_rule_changes(old, new) if old.tiers else ())]
    overruled = transitions.overruled(old.tiers, new.tiers)
    parts += [f"overrules the guard on release {release} in {tier}" for release, tier in overruled]
    parts += [f"denies {each.summary}" for each in new.denials if each not in old.denials]
    parts += [f"allows {each.summary}" for each in old.denials if each not in new.denials]
    stables = {each.stable for each in new.tiers}
    if new.edited and len(stables) == 1 and stables != {each.stable for each in old.tiers}:
        parts.append("the edited tier rules stay")
    if old.edited and not new.edited:
        parts.append("tier rules follow the families again")
    return "; ".join(parts)


def _stepped(tiers: Tiers, change: _Step, releases: Releases) -> Tiers:
    min_releases = {number: each.min_release for number, each in releases.items()}
    match change:
        case wire.RollOut():
            return transitions.roll_out(tiers, change, min_releases)
        case wire.Raise() | wire.Complete():
            percent = change.percent if isinstance(change, wire.Raise) else 100
            return transitions.raise_share(tiers, percent, change.tier, min_releases)
        case wire.Pause():
            return transitions.pause(tiers, change.tier)
        case wire.Resume():
            return transitions.resume(tiers, change.tier, change.force)
        case wire.RollBack(candidates=True):
            if change.release:
                raise InputError("roll back either one release or each tier's candidate, not both")
            return transitions.roll_back_candidates(tiers, change.tier)
        case wire.RollBack(release=int(lost)) if lost not in releases:
            return transitions.withdraw(tiers, lost, change.tier, min_releases)
        case wire.RollBack():
            return transitions.roll_back(tiers, change.release, change.tier, min_releases)
        case wire.Withdraw():
            return transitions.withdraw(tiers, change.release, change.tier, min_releases)
        case wire.SetGuard():
            return transitions.set_guard(tiers, change.on, change.tier)
        case _:
            assert_never(change)


def _newest(tiers: Tiers) -> int:
    offered = [each.stable for each in tiers if each.stable] or [each.candidate for each in tiers if each.candidate]
    if not offered:
        raise InputError("no release is on offer, so there are no rules to go back to")
    return max(offered)


def _steps(old: Rollout, new: Rollout) -> list[str]:
    before = {each.rule.name: each for each in old.tiers}
    alike: dict[str, list[str]] = {}
    for each in new.tiers:
        was = before.get(each.rule.name, TierRollout(each.rule))
        if was.summary != each.summary:
            text = f"{each.summary} (was {was.summary})" if each.rule.name in before else each.summary
        elif each.stopped and each.stopped != was.stopped:
            text = f"{each.summary}, now by the guard"
        else:
            continue
        alike.setdefault(text, []).append(each.rule.name)
    return [f"{', '.join(names)}: {text}" for text, names in alike.items()]


def _rule_changes(old: Rollout, new: Rollout) -> Iterator[str]:
    before = {rule.name: rule for rule in old.rules}
    for rule in new.rules:
        was = before.pop(rule.name, None)
        fields = [
            f"{name} {_text(value)}" + (f" (was {_text(getattr(was, name))})" if was else "")
            for name, value in asdict(rule).items()
            if value != getattr(was or Tier(rule.name), name)
        ]
        if fields or not was:
            yield f"{'tier' if was else 'adds tier'} {rule.name}: {', '.join(fields) or 'any device'}"
    yield from (f"removes tier {name}" for name in before)


def _text(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value).lower()
