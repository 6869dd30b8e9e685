"""What a change would do, with its effect on each class of device."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from msgspec.structs import replace

from shrinkship_bridge.offer import OfferedRelease
from shrinkship_bridge.profile import MAX_SPEED, RAM_CLASSES_MB, Profile, Runtime
from shrinkship_registry import rollouts
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.admin.rollouts import ChangeRequest, Move, Pick, Placement, Preview, Rollout
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import read_numbered
from shrinkship_server.selection.offers import LiveContract, LiveRelease, make_offer

_Run = tuple[tuple[int, int], Placement, Placement]


def preview(registry: Registry, model: str, request: ChangeRequest) -> Preview:
    plan = rollouts.preview(registry, model, request)
    if not plan.before.tiers or plan.before.rules == plan.after.rules:
        return plan
    releases = {each.number: each for each in read_numbered(registry, model, plan.before.offered | plan.after.offered)}
    return replace(plan, moves=tuple(_moves(plan.before, plan.after, releases)))


def _moves(before: Rollout, after: Rollout, releases: Mapping[int, ReleaseInfo]) -> Iterator[Move]:
    # No lessons: they come from trials of the open day, which may be a single device's.
    plain = {n: LiveRelease(info, dict.fromkeys(info.family.public_files, ()), {}) for n, info in releases.items()}
    old, new, device = LiveContract(before, plain), LiveContract(after, plain), _able_device(releases)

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


def _able_device(releases: Mapping[int, ReleaseInfo]) -> Profile:
    """A 64-bit phone with every runtime and backend that the releases use, and no budgets of its own."""
    signed = [variant.signed for info in releases.values() for variant in info.family.variants]
    backends = tuple(sorted({backend for each in signed for backend in each.backends}))
    runtimes = tuple(Runtime(name, "9999.0", backends) for name in sorted({each.runtime for each in signed}))
    return Profile(chip="", ram_mb=0, os="", abi="arm64-v8a", runtimes=runtimes, speed=0)


def _placement(live: LiveContract, profile: Profile) -> Placement:
    offer = make_offer(live, profile)
    return Placement(offer.tier, _pick(offer.stable), _pick(offer.candidate))


def _pick(offered: OfferedRelease | None) -> Pick | None:
    if offered is None:
        return None
    return Pick(offered.release, offered.choices[0].variant if offered.choices else None)
