"""Which new devices a change would leave with no model. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from msgspec.structs import replace

from shrinkship_bridge.protocol.offer import Offer
from shrinkship_bridge.protocol.profile import MAX_SPEED, RAM_CLASSES_MB, Profile
from shrinkship_registry.admin.rollouts import Denial, Rollout, normalized
from shrinkship_server.selection.assumed_device import ABI_32_BIT
from shrinkship_server.selection.coverage import why_nothing
from shrinkship_server.selection.offers import LiveContract, make_offer

_NAMED = 3
_NONE, _A_SHARE, _ALL = range(3)

_Cell = tuple[int, int]  # a RAM class and a speed class
_Denied = frozenset[tuple[bool, str, int | None]]  # whether after the change, a variant and its release


class _Hardware(NamedTuple):
    chip: str | None = None
    os: str | None = None


def newly_unserved(old: LiveContract, new: LiveContract, device: Profile) -> Iterator[str]:
    """A sentence for each group of such devices. `device` can run every variant, and has no denial.

    Devices with a denial, and 32-bit ones, are named only where others are not left out as well.
    """
    if _serving_state(old.rollout) == _serving_state(new.rollout):
        return
    had = {each.rule.name for each in old.rollout.tiers if each.stable}
    emptied = [each.rule.name for each in new.rollout.tiers if each.rule.name in had and not each.stable]
    yield from (f"Tier {name} will have no stable release, so new devices there get no model." for name in emptied)
    cells, told = _alike_cells(old, new), dict[tuple[_Hardware, str], set[_Cell]]()
    for kinds, abi in product(_alike_hardware(old.rollout, new.rollout, device), (device.abi, ABI_32_BIT)):
        wider = product((_Hardware(), kinds[0]), (device.abi, abi))
        known = {cell for each in wider for cell in told.get(each, ())}
        lost: dict[str | None, list[_Cell]] = defaultdict(list)
        why = {}  # by tier, for the device with the most RAM and speed that it leaves out
        for ram_mb, speed in sorted(cells.keys() - known):
            profile = replace(_with(device, kinds[0]), abi=abi, ram_mb=ram_mb, speed=speed)
            after = make_offer(new, profile)
            if after.tier not in emptied and _reach(after) < _ALL and _reach(after) < _reach(make_offer(old, profile)):
                lost[after.tier] += cells[ram_mb, speed]
                why[after.tier] = why_nothing(after)
                told.setdefault((kinds[0], abi), set()).add((ram_mb, speed))
        for reason in dict.fromkeys(why.values()):
            classes = [cell for tier in lost if why[tier] == reason for cell in lost[tier]]
            yield f"{_who(kinds, abi != device.abi, classes)} will get no model ({reason})."


def _serving_state(rollout: Rollout) -> object:
    """The parts of a rollout that decide whether a new device gets any model."""
    return [(each.rule, each.stable or each.candidate) for each in rollout.tiers], rollout.denials


def _reach(offer: Offer) -> int:
    """Whether all, a share or none of the devices with this offer get a model."""
    if offer.stable and offer.stable.choices:
        return _ALL
    return _A_SHARE if offer.candidate and offer.candidate.choices else _NONE


def _alike_cells(old: LiveContract, new: LiveContract) -> dict[_Cell, list[_Cell]]:
    """The classes that no rule tells apart, by the first of each group. Latency budgets tell all speeds apart."""
    rules = [*old.rollout.rules, *new.rollout.rules]
    timed = any(rule.max_p95_ms for rule in rules)
    rules += [rule for release in new.releases.values() for rule in release.info.family.tiers]
    ram_edges, speed_edges = {rule.min_ram_mb for rule in rules}, {rule.min_speed for rule in rules}
    groups = defaultdict(list)
    for ram_mb, speed in product(RAM_CLASSES_MB, range(MAX_SPEED + 1)):
        speed_step = speed if timed else sum(edge <= speed for edge in speed_edges)
        groups[sum(edge <= ram_mb for edge in ram_edges), speed_step].append((ram_mb, speed))
    return {group[0]: group for group in groups.values()}


def _alike_hardware(old: Rollout, new: Rollout, device: Profile) -> Iterable[list[_Hardware]]:
    """Groups that are denied the same variants, starting with those that are denied none."""

    in_force = [
        (side is new, each) for side in (old, new) for each in side.denials if each.release in (None, *side.offered)
    ]

    def denied(kind: _Hardware) -> _Denied:
        profile = _with(device, kind)
        return frozenset((after, each.variant, each.release) for after, each in in_force if each.covers(profile))

    groups: dict[_Denied, list[_Hardware]] = defaultdict(list, {frozenset(): [_Hardware()]})
    spelled = {normalized(each.devices): _Hardware(each.chip, each.os) for each in (*old.denials, *new.denials)}
    for kind in spelled.values():
        groups[denied(kind)].append(kind)
    # A chip and an OS may each be denied some of the variants, and a device that has both all of them.
    chips = [(key, [each.chip for each in group if not each.os]) for key, group in groups.items() if key]
    systems = [(key, [each.os for each in group if not each.chip]) for key, group in groups.items() if key]
    for (of_chip, own_chips), (of_os, own_systems) in product(chips, systems):
        if not (of_chip <= of_os or of_os <= of_chip):
            for pair in product(own_chips, own_systems):
                groups[of_chip | of_os].append(_Hardware(*pair))
    return groups.values()


def _with(profile: Profile, kind: _Hardware) -> Profile:
    return replace(profile, chip=kind.chip or "", os=kind.os or "")


def _who(kinds: Sequence[_Hardware], narrow: bool, cells: Sequence[_Cell]) -> str:
    names = [Denial("", *each).devices for each in dict.fromkeys(kinds) if any(each)]
    sizes, speeds = zip(*cells, strict=True)
    traits = [" or ".join(names[:_NAMED]) + (f" or {len(names) - _NAMED} more" if len(names) > _NAMED else "")]
    if len(set(sizes)) < len(RAM_CLASSES_MB):
        traits.append(f"{_span(sizes)} MB of RAM")
    if len(set(speeds)) <= MAX_SPEED:
        traits.append(f"speed class {_span(speeds)}")
    having = " and ".join(filter(None, traits))
    some = len(cells) < len(set(sizes)) * len(set(speeds))
    return f"{'Some new' if some else 'New'} {'32-bit ' if narrow else ''}devices{having and f' with {having}'}"


def _span(values: Sequence[int]) -> str:
    return " to ".join(map(str, dict.fromkeys((min(values), max(values)))))
