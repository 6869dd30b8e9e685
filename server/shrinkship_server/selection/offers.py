"""From a rollout and a profile to an offer. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.protocol.offer import Denied, Offer, OfferedRelease, Patch
from shrinkship_bridge.protocol.profile import Profile
from shrinkship_registry.admin.releases import ReleaseInfo
from shrinkship_registry.admin.rollouts import Denial, Rollout
from shrinkship_registry.tiers import Tier, tier_of
from shrinkship_server.selection.class_estimates import ClassEstimates
from shrinkship_server.selection.ranking import select

FILES = "../../../files/"  # from /v1/offers/<model>/<contract>/<profile>
CHECK_AFTER_S = 6 * 3600
CHECK_SOON_S = 3600  # while a rollout is under way, or the device has been offered nothing


@dataclass(frozen=True)
class LiveRelease:
    """A release that some tier is offered. `routes` has the patches to list for each of its files."""

    info: ReleaseInfo
    routes: Mapping[File, tuple[Patch, ...]]
    estimates: ClassEstimates


@dataclass(frozen=True)
class LiveContract:
    rollout: Rollout
    releases: Mapping[int, LiveRelease]
    files_url: str | None = None

    def tier_of(self, profile: Profile) -> Tier | None:
        return tier_of(profile, self.rollout.rules)


def denied_variants(denials: Sequence[Denial], release: int, profile: Profile) -> dict[str, str]:
    """The reason for each. Offers are public, so it is not the operator's own."""
    return {
        each.variant: f"is denied to {each.devices}" for each in denials if each.matches(release, each.variant, profile)
    }


def make_offer(live: LiveContract | None, profile: Profile) -> Offer:
    if live is None:
        return _empty("no release of this model is rolled out for this contract")
    denials = [each for each in live.rollout.denials if each.covers(profile)]
    denied = tuple(dict.fromkeys(Denied(each.variant, each.release) for each in denials))
    tier = live.tier_of(profile)
    if tier is None:  # it may hold a model from before the rules changed
        return _empty("the device is below the lowest tier", live.rollout.withdrawn_below, denied)
    state = next(each for each in live.rollout.tiers if each.rule == tier)
    stable, candidate = (
        _offered(live.releases[number], tier, profile, denials) if number else None
        for number in (state.stable, state.candidate)
    )
    note = ""
    if not stable and not candidate:
        note = f"no release is rolled out to tier {tier.name}"
    elif not any(each and each.choices for each in (stable, candidate)):
        note = "no variant fits this device"
    return Offer(
        tier=tier.name,
        stable=stable,
        candidate=candidate,
        cohorts=0 if state.paused else state.cohorts,
        withdrawn=state.withdrawn,
        denied=denied,
        max_memory_mb=tier.max_memory_mb,
        max_p95_ms=tier.max_p95_ms,
        files=live.files_url or FILES,
        check_after_s=CHECK_SOON_S if candidate or note else CHECK_AFTER_S,
        note=note,
    )


def _offered(release: LiveRelease, tier: Tier, profile: Profile, denials: Sequence[Denial]) -> OfferedRelease:
    family = release.info.family
    denied = denied_variants(denials, release.info.number, profile)
    choices, rejected = select(family, tier, profile, release.estimates, denied)
    by_name = {variant.signed.name: variant.signed.file for variant in family.variants}
    files = [*(by_name[choice.variant] for choice in choices), *family.assets.values()] if choices else []
    patches = dict.fromkeys(patch for file in files for patch in release.routes[file])
    return OfferedRelease(release.info.number, release.info.manifest, choices, tuple(patches), rejected)


def _empty(note: str, withdrawn: tuple[int, ...] = (), denied: tuple[Denied, ...] = ()) -> Offer:
    return Offer(tier=None, withdrawn=withdrawn, denied=denied, files=FILES, check_after_s=CHECK_SOON_S, note=note)
