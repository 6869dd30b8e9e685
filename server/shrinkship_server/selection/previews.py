"""What a change would do, with its effect on each class of device, and warnings of harm."""

from collections.abc import Iterator
from itertools import groupby, product

from msgspec.structs import replace

from shrinkship_bridge.protocol.offer import COHORTS, OfferedRelease
from shrinkship_bridge.protocol.profile import MAX_SPEED, RAM_CLASSES_MB, Profile
from shrinkship_registry import rollouts
from shrinkship_registry.admin.access import TokenInfo
from shrinkship_registry.admin.rollouts import ChangeRequest, Move, Pick, Placement, Preview, Risk, TierRollout
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import read_numbered
from shrinkship_server.guard import harm_found
from shrinkship_server.selection.assumed_device import assumed_device
from shrinkship_server.selection.offers import LiveContract, LiveRelease, make_offer
from shrinkship_server.selection.unserved import newly_unserved

_Run = tuple[tuple[int, int], Placement, Placement]
_LOST = "The server has no release of that number, which a restore skipped. Check that it is the one that devices hold."
_RESTORED = (
    "This ends the stop that a restore made. Devices will forget every withdrawal and denial that the backup lacked, "
    "and may run those releases and variants again. Repeat them first."
)


def preview(registry: Registry, model: str, request: ChangeRequest, actor: TokenInfo) -> Preview:
    plan = rollouts.preview(registry, model, request, actor.name)
    if not plan.detail or not plan.before.tiers:
        return plan
    releases = {each.number: each for each in read_numbered(registry, model, plan.before.offered | plan.after.offered)}
    # No class estimates: they come from trials of the open day, which may be a single device's.
    plain = {n: LiveRelease(info, dict.fromkeys(info.family.public_files, ()), {}) for n, info in releases.items()}
    old, new = LiveContract(plan.before, plain), LiveContract(plan.after, plain)
    device = assumed_device(each.family for each in releases.values())
    warnings = [Risk("no-model", text) for text in newly_unserved(old, new, device)]
    if actor.may("operator"):  # the guard's counts include the open day, which other roles may not see
        warnings += _found_worse(registry, plan)
    warnings += _lowered(plan)
    if any(was.restored and not now.restored for was, now in _pairs(plan)):
        warnings.append(Risk("restored", _RESTORED))
    if rollouts.is_lost(registry, model, request.change):
        warnings.append(Risk("unknown", _LOST))
    moves = tuple(_moves(old, new, device)) if plan.before.rules != plan.after.rules else ()
    return replace(plan, moves=moves, warnings=tuple(warnings))


def _pairs(plan: Preview) -> list[tuple[TierRollout, TierRollout]]:
    """Each tier that outlasts the change, before and after it."""
    before = {each.rule.name: each for each in plan.before.tiers}
    return [(before[each.rule.name], each) for each in plan.after.tiers if each.rule.name in before]


def _found_worse(registry: Registry, plan: Preview) -> Iterator[Risk]:
    """A warning for each harm that the guard has found, in any tier, in a release that the change would spread."""
    spreading = {n for was, now in _pairs(plan) for n in now.held if _cohorts_of(now, n) > _cohorts_of(was, n)}
    for release, state in product(sorted(spreading), plan.before.tiers):
        if harm := harm_found(registry, plan.before, state, release):
            yield Risk("worse", f"The guard calls release {release} worse in {state.rule.name}. {harm}")


def _cohorts_of(state: TierRollout, release: int) -> int:
    if release == state.candidate:
        return 0 if state.paused else state.cohorts
    return COHORTS if release == state.stable else 0


def _lowered(plan: Preview) -> Iterator[Risk]:
    for was, now in _pairs(plan):
        if now.candidate and now.candidate == was.candidate and now.cohorts < was.cohorts:
            shares = f"from {was.percent:g}% to {now.percent:g}%"
            yield Risk("lowers", f"This lowers the share of release {now.candidate} in {now.rule.name} {shares}.")


def _moves(old: LiveContract, new: LiveContract, device: Profile) -> Iterator[Move]:
    def runs(ram_mb: int) -> list[_Run]:
        """The ranges of speed over which this RAM class has one change."""

        def placements(speed: int) -> tuple[Placement, Placement]:
            profile = replace(device, ram_mb=ram_mb, speed=speed)
            return _placement(old, profile), _placement(new, profile)

        grouped = ((pair, list(speeds)) for pair, speeds in groupby(range(MAX_SPEED + 1), placements))
        return [((speeds[0], speeds[-1]), was, now) for (was, now), speeds in grouped if was != now]

    for alike, group in groupby(RAM_CLASSES_MB, runs):
        classes = list(group)
        yield from (Move((classes[0], classes[-1]), *run) for run in alike)


def _placement(live: LiveContract, profile: Profile) -> Placement:
    offer = make_offer(live, profile)
    return Placement(offer.tier, _pick(offer.stable), _pick(offer.candidate))


def _pick(offered: OfferedRelease | None) -> Pick | None:
    if offered is None:
        return None
    return Pick(offered.release, offered.choices[0].variant if offered.choices else None)
