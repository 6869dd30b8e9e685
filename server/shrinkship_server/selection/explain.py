"""A device's offer, with the reasons behind it. No I/O."""

from collections.abc import Mapping

from msgspec.structs import replace

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.manifest import SignedVariant
from shrinkship_bridge.protocol.offer import COHORTS, Offer, OfferedRelease
from shrinkship_bridge.protocol.profile import Profile, Runtime, major_minor
from shrinkship_registry.admin.rollouts import TierRollout
from shrinkship_registry.admin.selection import (
    Assumptions,
    ExplainedRelease,
    ExplainRequest,
    Explanation,
    Hardware,
    Sketch,
    Standing,
)
from shrinkship_registry.errors import NotFoundError
from shrinkship_registry.systems import NO_BRIDGE, lacks_bridge, reported_os
from shrinkship_registry.tiers import Tier
from shrinkship_server.selection.class_estimates import estimate_for
from shrinkship_server.selection.offers import LiveContract, make_offer
from shrinkship_server.selection.ranking import explain_order

# A catalogue snapshot's `live`: by (model, contract).
Live = Mapping[tuple[str, str], LiveContract]


def explain(everything: Live, model: str, request: ExplainRequest) -> Explanation:
    live, sketch = find_contract(everything, model, request.contract), request.profile
    lab_speed = round(max((each.lab_speed for each in _variants(live)), default=0))
    device, speed = replace(sketch, os=reported_os(sketch.os)), lab_speed if sketch.speed is None else sketch.speed
    profile = profile_of(device, sketch, runtimes_of(sketch, live), speed)
    offer = offer_for(live, profile)
    tiers = live.rollout.tiers if live else ()
    state = next((each for each in tiers if each.rule.name == offer.tier), None)
    stable = candidate = None
    if live and state:
        cohorts = offer.cohorts if offer.candidate else 0
        stable = _release(live, state, profile, offer.stable, COHORTS - cohorts) if offer.stable else None
        candidate = _release(live, state, profile, offer.candidate, cohorts) if offer.candidate else None
    if stable and stable.variant and candidate and not candidate.variant:
        candidate = replace(
            candidate, outcome=f"no variant fits, so it gets {stable.variant} of release {stable.release}"
        )
    nothing_percent, note = _unserved(offer, stable, candidate)
    return Explanation(
        model=model,
        contract=live.rollout.contract if live else None,
        profile=profile,
        tier=offer.tier,
        why_tier=_why_tier([each.rule for each in tiers], state.rule if state else None, profile),
        max_memory_mb=profile.max_memory_mb or offer.max_memory_mb,
        max_p95_ms=profile.max_p95_ms or offer.max_p95_ms,
        stable=stable,
        candidate=candidate,
        withdrawn=offer.withdrawn,
        note=note,
        nothing_percent=nothing_percent,
    )


def offer_for(live: LiveContract | None, profile: Profile) -> Offer:
    """What a device would be offered, if it could ask at all."""
    return replace(make_offer(None, profile), note=NO_BRIDGE) if lacks_bridge(profile.os) else make_offer(live, profile)


def find_contract(everything: Live, model: str, prefix: str | None) -> LiveContract | None:
    """The contract whose hash starts so, or else that of the newest live release. None if nothing is rolled out."""
    contracts = {contract: live for (name, contract), live in everything.items() if name == model}
    if prefix is None:
        return max(contracts.values(), key=lambda live: max(live.releases, default=0), default=None)
    found = [live for contract, live in contracts.items() if contract.startswith(prefix)]
    known = ", ".join(contract[:12] for contract in contracts) or "none"
    if not found:
        raise NotFoundError(f"the model {model!r} has no rollout for the contract {prefix}, only for: {known}")
    if len(found) > 1:
        raise InputError(f"more than one contract starts with {prefix}: {known}")
    return found[0]


def profile_of(device: Hardware | Sketch, app: Assumptions, runtimes: tuple[Runtime, ...], speed: int) -> Profile:
    """The profile as the device would send it."""
    return Profile(
        chip=device.chip,
        ram_mb=device.ram_mb,
        os=device.os,
        abi=device.abi,
        runtimes=runtimes,
        speed=speed,
        max_memory_mb=app.max_memory_mb,
        max_p95_ms=app.max_p95_ms,
    ).coarse()


def _variants(live: LiveContract | None) -> list[SignedVariant]:
    releases = live.releases.values() if live else ()
    return [variant.signed for release in releases for variant in release.info.family.variants]


def runtimes_of(assumed: Assumptions, live: LiveContract | None) -> tuple[Runtime, ...]:
    """The app's runtimes, with whatever was not said filled in from what the live variants need."""
    variants = _variants(live)

    def needed(name: str, backends: tuple[str, ...] = ()) -> Runtime:
        own = [each for each in variants if each.runtime == name]
        versions = (major_minor(each.runtime_version) for each in own)
        newest = max(versions, key=lambda version: tuple(map(int, version.split("."))), default="0.0")
        return Runtime(name, newest, backends or tuple({backend for each in own for backend in each.backends}))

    if assumed.runtimes is None:
        return tuple(map(needed, sorted({each.runtime for each in variants})))
    return tuple(
        Runtime(each.name, each.version, each.backends) if each.version else needed(each.name.lower(), each.backends)
        for each in assumed.runtimes
    )


def _release(
    live: LiveContract, state: TierRollout, profile: Profile, offered: OfferedRelease, cohorts: int
) -> ExplainedRelease:
    release = live.releases[offered.release]
    family, estimate = release.info.family, estimate_for(release.estimates, profile)
    variants = {each.signed.name: each for each in family.variants}
    reasons = explain_order(family, state.rule, profile, release.estimates, offered.choices) | offered.rejected
    places = {each.variant: (rank, each.stepped_down) for rank, each in enumerate(offered.choices, 1)}
    standings = []
    for name, why in reasons.items():
        signed, (rank, stepped_down) = variants[name].signed, places.get(name, (None, None))
        standings.append(
            Standing(
                variant=name,
                rank=rank,
                why=why,
                stepped_down=stepped_down,
                runtime=signed.runtime,
                metric=signed.metric,
                download_bytes=variants[name].download_bytes,
                peak_memory_bytes=signed.peak_memory_bytes,
                expected_p95_ms=float(f"{estimate.expected_ms(signed, profile.speed):.3g}"),
            )
        )
    paused = state.paused and offered.release == state.candidate
    first, percent = next(iter(places), None), 100 * cohorts / COHORTS
    return ExplainedRelease(offered.release, percent, paused, first, (*standings,), f"gets {first or 'nothing'}")


def _unserved(offer: Offer, stable: ExplainedRelease | None, candidate: ExplainedRelease | None) -> tuple[float, str]:
    """The percentage of new devices like this one that get no model, and why."""
    if stable and stable.variant:
        return 0, ""
    if offer.note or not candidate:
        return 100, offer.note
    cause = f"no variant of release {stable.release} fits" if stable else f"tier {offer.tier} has no stable release"
    share = "is paused" if candidate.paused else f"is for {candidate.percent:g}% of the tier"
    return 100 * (COHORTS - offer.cohorts) / COHORTS, f"{cause}, and candidate {candidate.release} {share}"


def _why_tier(rules: list[Tier], own: Tier | None, profile: Profile) -> str:
    if not rules:
        return "the model has no tiers until a release is rolled out"
    if lacks_bridge(profile.os):
        return f"a device with {profile.os} never checks in"
    device = f"the device has {profile.ram_mb} MB of RAM, rounded up to a class, and speed class {profile.speed}"
    # Its own rule and the next one up, or else the lowest.
    place = rules.index(own) if own else -1
    return "; ".join([device, *(f"{rule.name} {_asks(rule)}" for rule in rules[max(place, 0) : place + 2])])


def _asks(rule: Tier) -> str:
    needs = [rule.min_ram_mb and f"{rule.min_ram_mb} MB", rule.min_speed and f"speed class {rule.min_speed}"]
    return f"needs {' and '.join(each for each in needs if each)}" if any(needs) else "takes any device"
