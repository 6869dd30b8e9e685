"""The variant that each tier of a family is offered first, for reports and pages. No I/O."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from shrinkship_bridge.protocol.profile import MAX_SPEED, Profile
from shrinkship_registry.admin.rollouts import Denial
from shrinkship_registry.records import FamilyRecord, VariantRecord
from shrinkship_registry.tiers import Tier
from shrinkship_server.selection.assumed_device import ABI_32_BIT, assumed_device
from shrinkship_server.selection.ranking import select

ASSUMPTIONS = (
    "What the server offers first to a device that is as fast as the machine that measured the variants, has every "
    "runtime, and sets no budget of its own. Trials on devices can change the order."
)


class Difference(NamedTuple):
    """Some devices of a tier, in words, whose first choice is another `variant` than the usual one, or nothing."""

    devices: str
    variant: str | None


class TierOffer(NamedTuple):
    """`floor` is None for a tier that the family was not made for.

    `stepped_down` names the lower tier whose floor the variant meets, if it misses this one's. `rejected` says why
    each variant that is not on offer is not.
    """

    tier: Tier
    floor: float | None
    variant: VariantRecord | None
    stepped_down: str | None
    rejected: dict[str, str]
    differences: list[Difference]


def tier_offers(family: FamilyRecord, tiers: Sequence[Tier] = (), denials: Sequence[Denial] = ()) -> list[TierOffer]:
    """Each tier's first choice, under ASSUMPTIONS.

    `tiers` are a rollout's rules, and default to the family's own. `denials` are those that apply to its release.
    """
    return [_tier_offer(family, tier, denials) for tier in tiers or family.tiers]


def _tier_offer(family: FamilyRecord, tier: Tier, denials: Sequence[Denial]) -> TierOffer:
    speed = max([tier.min_speed, *(round(each.signed.lab_speed) for each in family.variants)])
    usual = replace(assumed_device([family]), ram_mb=tier.min_ram_mb, speed=speed).coarse()
    choices, rejected = select(family, tier, usual, {})
    name, stepped_down = (choices[0].variant, choices[0].stepped_down) if choices else (None, None)
    variant = next((each for each in family.variants if each.signed.name == name), None)
    differences = [each for each in dict.fromkeys(_other_devices(family, tier, usual, denials)) if each.variant != name]
    return TierOffer(tier, family.floors.get(tier.name), variant, stepped_down, rejected, differences)


def _other_devices(family: FamilyRecord, tier: Tier, usual: Profile, denials: Sequence[Denial]) -> Iterator[Difference]:
    """The first choices of devices that differ from the `usual` one in one way: runtime, ABI, speed or a denial."""

    def first(profile: Profile) -> str | None:
        denied = {each.variant: each.summary for each in denials if each.covers(profile)}
        return next((each.variant for each in select(family, tier, profile, {}, denied).choices), None)

    for runtime in usual.runtimes:
        yield Difference(f"with only {runtime.name}", first(replace(usual, runtimes=(runtime,))))
    yield Difference("in a 32-bit app", first(replace(usual, abi=ABI_32_BIT)))
    speeds = range(tier.min_speed, MAX_SPEED + 1) if tier.max_p95_ms else ()
    for variant, alike in groupby(speeds, lambda speed: first(replace(usual, speed=speed))):
        slowest, *faster = alike
        yield Difference(f"at speed class {slowest}{f' to {faster[-1]}' if faster else ''}", variant)
    for denial in denials:
        yield Difference(f"on {denial.devices}", first(replace(usual, chip=denial.chip or "", os=denial.os or "")))
