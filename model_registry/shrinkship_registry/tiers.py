"""Tiers: rules on device profiles, each with a quality floor and default budgets."""

import math
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import Name, cause_of
from shrinkship_bridge.protocol.profile import Profile

DEFAULT_MAX_DROP = 0.01
MAX_TIERS = 64

_rule = attrgetter("min_ram_mb", "min_speed")
Positive = Annotated[float, Meta(gt=0)]


class Tier(Struct, frozen=True, omit_defaults=True):
    """A class of device, with the quality that its model must reach and the budgets that it must fit.

    A device belongs to the highest tier whose `min_ram_mb` and `min_speed` it meets. Tiers are ordered by RAM, and then
    by speed. Their values are checked when they are used, as by `compress`, which raises `InputError` for a bad one.

    Attributes:
        name: The tier's name, in rollouts and in field figures.
        min_ram_mb: The least RAM of a device in the tier, as the device reports it: rounded up to a class.
        min_speed: The least speed class, which each device measures for itself.
        max_drop: How far the metric may fall below the teacher's: 0.03 is three points. It is 0.01 if neither this nor
            `min_metric` is given.
        min_metric: A fixed floor for the metric, in place of `max_drop`.
        max_download_mb: The largest full download of a variant, or None for no limit.
        max_memory_mb: The most memory that a variant may take. It is also the budget of an app that sets none.
        max_p95_ms: The most that a call may take at the 95th percentile. It is also the budget of an app that sets
            none.
        max_macs: The most multiply-adds in one call, which stand in for battery use.
        prefer: Which of the variants that meet the floor is offered first: the "smallest" download, or the "best"
            metric.
        fallback: Whether a device may be offered variants that meet only a lower tier's floor. If False, a device that
            can run none of this tier's gets nothing.
    """

    name: Name
    min_ram_mb: Annotated[int, Meta(ge=0)] = 0
    min_speed: Annotated[int, Meta(ge=0)] = 0
    max_drop: float | None = None
    min_metric: float | None = None
    max_download_mb: Positive | None = None
    max_memory_mb: Positive | None = None
    max_p95_ms: Positive | None = None
    max_macs: Positive | None = None
    prefer: Literal["smallest", "best"] = "smallest"
    fallback: bool = True

    def floor(self, teacher_metric: float) -> float:
        """The least metric that a variant of this tier must have.

        Args:
            teacher_metric: The teacher's score on the same metric.

        Returns:
            `min_metric` if it is set, or else `teacher_metric` less `max_drop`.
        """
        if self.min_metric is not None:
            return self.min_metric
        return teacher_metric - (DEFAULT_MAX_DROP if self.max_drop is None else self.max_drop)


def check_tiers(tiers: Sequence[Tier], is_share: bool = False) -> tuple[Tier, ...]:
    """The tiers from lowest to highest, if they make sense together. A metric that `is_share` runs from 0 to 1."""
    if not isinstance(tiers, Sequence) or not all(isinstance(each, Tier) for each in tiers):
        raise InputError('tiers is a list of ss.Tier, such as [ss.Tier("all")]')
    # NumPy's numbers, as a floor that was worked out often is, have no JSON form.
    tiers = [
        Tier(*(each.item() if hasattr(each, "item") else each for each in msgspec.structs.astuple(t))) for t in tiers
    ]
    if not 0 < len(tiers) <= MAX_TIERS:
        raise InputError(f"give between 1 and {MAX_TIERS} tiers, not {len(tiers)}")
    for tier in tiers:
        try:
            msgspec.convert(msgspec.structs.asdict(tier), Tier)
        except msgspec.ValidationError as error:
            raise InputError(f"tier {tier.name!r} is not valid: {cause_of(error)}") from error
        if tier.max_drop is not None and tier.min_metric is not None:
            raise InputError(f"tier {tier.name!r} gives both max_drop and min_metric; keep one")
        check_floor(tier, is_share)
    if len({tier.name for tier in tiers}) < len(tiers):
        raise InputError("two tiers have the same name")
    ordered = in_order(tiers)
    for lower, upper in pairwise(ordered):
        if _rule(lower) == _rule(upper):
            raise InputError(f"tiers {lower.name!r} and {upper.name!r} match the same devices: set min_ram_mb on one")
    return ordered


def check_floor(tier: Tier, is_share: bool) -> None:
    """Refuse a floor that is not finite, or that is out of range for a metric that runs from 0 to 1."""
    for key, value in (("max_drop", tier.max_drop or 0), ("min_metric", tier.min_metric or 0)):
        if not math.isfinite(value):
            raise InputError(f"tier {tier.name!r} has {key} = {value}, and needs a number")
        if is_share and not (-1 < value < 1 if key == "max_drop" else 0 <= value <= 1):
            advice = f": for {value:g}%, write {value / 100:g}" if value > 0 else ""
            raise InputError(f"tier {tier.name!r} has {key} = {value:g}, and the metric runs from 0 to 1{advice}")


def in_order(tiers: Sequence[Tier]) -> tuple[Tier, ...]:
    """From lowest to highest."""
    return tuple(sorted(tiers, key=_rule))


def tier_of(profile: Profile, tiers: Sequence[Tier]) -> Tier | None:
    """The highest tier whose rule the device meets."""
    return tier_at(profile.ram_mb, profile.speed, tiers)


def tier_at(ram_mb: int, speed: int, tiers: Sequence[Tier]) -> Tier | None:
    """The highest tier whose rule a device with this RAM and speed class meets."""
    met = (tier for tier in tiers if ram_mb >= tier.min_ram_mb and speed >= tier.min_speed)
    return max(met, key=_rule, default=None)
