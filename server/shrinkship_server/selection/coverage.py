"""What many kinds of hardware would be offered. No I/O."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from msgspec import structs

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.offer import Offer
from shrinkship_bridge.protocol.profile import MAX_SPEED, Profile, Runtime
from shrinkship_registry.admin.rollouts import normalized
from shrinkship_registry.admin.selection import MAX_PROFILES, Assumptions, CoverageRequest, Outcome, Placements
from shrinkship_registry.systems import lacks_bridge
from shrinkship_registry.tiers import Tier
from shrinkship_server.selection.explain import Live, find_contract, offer_for, profile_of, runtimes_of
from shrinkship_server.selection.offers import LiveContract


def place(everything: Live, model: str, request: CoverageRequest) -> Placements:
    """The first choices for each kind of hardware, at each range of speeds that the tier rules tell apart."""
    live, assume = find_contract(everything, model, request.contract), request.assume
    rules = [each.rule for each in live.rollout.tiers] if live else []
    speeds, runtimes = _speeds(rules, assume.speed), runtimes_of(assume, live)
    profiles = _generalized([profile_of(each, assume, runtimes, speed=0) for each in request.hardware], live)
    distinct = dict.fromkeys(profiles)
    if (count := len(distinct) * len(speeds)) > MAX_PROFILES:
        raise InputError(f"that comes to {count:,} profiles, and the most is {MAX_PROFILES:,}: give a speed class")
    indexes: dict[Outcome, int] = {}
    placed = {}
    for profile in distinct:
        outcomes = (_outcome(offer_for(live, structs.replace(profile, speed=fastest))) for _, fastest in speeds)
        placed[profile] = tuple(indexes.setdefault(outcome, len(indexes)) for outcome in outcomes)
    return Placements(
        contract=live.rollout.contract if live else None,
        speeds=speeds,
        outcomes=tuple(indexes),
        placed=tuple(placed[profile] for profile in profiles),
        caveats=tuple(_caveats(rules, assume, runtimes)),
    )


def _generalized(profiles: list[Profile], live: LiveContract | None) -> list[Profile]:
    """Blank each chip and OS that no denial or class estimate names, so that most hardware shares a few profiles."""
    denials, releases = (live.rollout.denials, live.releases.values()) if live else ((), ())
    named = {normalized(name) for each in denials for name in (each.chip, each.os) if name}
    named |= {normalized(chip) for each in releases for chip, _ in each.estimates}
    kept = functools.cache(lambda name: name if normalized(name) in named or lacks_bridge(name) else "")
    return [structs.replace(each, chip=kept(each.chip), os=kept(each.os)) for each in profiles]


def _speeds(rules: list[Tier], given: int | None) -> tuple[tuple[int, int], ...]:
    """The ranges of speed classes that tier rules tell apart."""
    if given is not None:
        return ((given, given),)
    edges = sorted({0, MAX_SPEED + 1, *(rule.min_speed for rule in rules if rule.min_speed <= MAX_SPEED)})
    return tuple((low, above - 1) for low, above in pairwise(edges))


def _outcome(offer: Offer) -> Outcome:
    stable, candidate = offer.stable, offer.candidate
    first = stable.choices[0] if stable and stable.choices else None
    return Outcome(
        tier=offer.tier,
        release=stable.release if stable else None,
        variant=first.variant if first else None,
        stepped_down=first.stepped_down if first else None,
        candidate=candidate.release if candidate else None,
        candidate_variant=candidate.choices[0].variant if candidate and candidate.choices else None,
        why="" if first else why_nothing(offer),
    )


def why_nothing(offer: Offer) -> str:
    """Why an offer has no variant of a stable release, in words."""
    if offer.stable is None:
        return offer.note or f"tier {offer.tier} has only a candidate, which is for some of its devices"
    losers = defaultdict(list)
    for name, reason in offer.stable.rejected.items():
        losers[reason].append(name)
    return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in losers.items())


def _caveats(rules: list[Tier], assume: Assumptions, runtimes: tuple[Runtime, ...]) -> Iterator[str]:
    if assume.speed is not None:
        yield f"Every model is taken to have speed class {assume.speed}, which only a device can measure."
    else:
        yield "Only a device can measure its speed class, so the trial results of each class are left out."
        if any(rule.min_speed for rule in rules):
            yield "Tier rules ask for a speed class, so a model is shown with every tier that it might reach."
        if assume.max_p95_ms or any(rule.max_p95_ms for rule in rules):
            yield (
                "A latency budget applies, and this is the best case: a slow phone may get a faster variant, or "
                "nothing. Give a speed class to see that."
            )
    if assume.runtimes is None and runtimes:
        yield f"The app is taken to include {' and '.join(f'{each.name} {each.version}' for each in runtimes)}."
