"""How a rollout and a rollback change the tiers of a contract. No I/O."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.offer import COHORTS
from shrinkship_registry.admin.rollouts import TierRollout
from shrinkship_registry.tiers import Tier, check_tiers

Tiers = tuple[TierRollout, ...]
MinReleases = Mapping[int, int]


def roll_out(
    tiers: Tiers, release: int, rules: Sequence[Tier], tier: str | None, percent: float, min_releases: MinReleases
) -> Tiers:
    """Offer `release`, whose family has the tier `rules`. They take over once it is stable in every tier."""
    cohorts = round(percent * COHORTS / 100)
    if percent and not cohorts:
        raise InputError(f"the smallest share of devices is {100 / COHORTS:g}%, not {percent:g}%")
    tiers = tiers or tuple(map(TierRollout, check_tiers(rules)))
    chosen = _named(tiers, tier)
    if cohorts < COHORTS and all(each.stable == release for each in chosen):
        raise InputError(f"release {release} is already stable there; roll it back to take it away")
    tiers = tuple(_offer(each, release, cohorts, min_releases) if each in chosen else each for each in tiers)
    if all(each.stable == release and each.candidate is None for each in tiers):
        return tuple(replace(_predecessor(tiers, rule), rule=rule) for rule in check_tiers(rules))
    return tiers


def newest_offered(tiers: Tiers, tier: str | None) -> int:
    """The release that a rollback means, if it names none."""
    chosen = _named(tiers, tier)
    offered = [each.candidate for each in chosen if each.candidate] or [each.stable for each in chosen if each.stable]
    if not offered:
        raise InputError("nothing is rolled out there, so there is nothing to roll back")
    return max(offered)


def withdraw(tiers: Tiers, release: int, tier: str | None, min_releases: MinReleases) -> Tiers:
    """Take `release` away, also from devices that kept it after it stopped being offered."""
    chosen = _named(tiers, tier)
    return tuple(_withdraw(each, release, min_releases) if each in chosen else each for each in tiers)


def _offer(state: TierRollout, release: int, cohorts: int, min_releases: MinReleases) -> TierRollout:
    if state.stable == release:
        return state
    _check_min_release(state, release, min_releases)
    state = replace(state, withdrawn=_without(state.withdrawn, release))
    if cohorts < COHORTS:
        if state.stable and release < state.stable:
            raise InputError(
                f"devices in tier {state.rule.name!r} would ignore release {release} as a candidate, because they have "
                f"release {state.stable}; roll it out at 100% to go back, or publish that family again as a new release"
            )
        return replace(state, candidate=release, cohorts=cohorts)
    # A device goes back to an older release only when its own is withdrawn.
    offered = [each for each in (*state.earlier, state.stable, state.candidate) if each]
    withdrawn = tuple(sorted({*state.withdrawn, *(each for each in offered if each > release)}))
    earlier = tuple(each for each in (*state.earlier, state.stable) if each and each < release)
    return replace(state, stable=release, candidate=None, cohorts=0, earlier=earlier, withdrawn=withdrawn)


def _withdraw(state: TierRollout, release: int, min_releases: MinReleases) -> TierRollout:
    withdrawn = tuple(sorted({*state.withdrawn, release}))
    state = replace(state, earlier=_without(state.earlier, release), withdrawn=withdrawn)
    if state.candidate == release:  # allowed whatever its min_release, since this stops it from spreading
        return replace(state, candidate=None, cohorts=0)
    if state.stable != release:
        return state
    if not state.earlier:
        return replace(state, stable=None)
    _check_min_release(state, state.earlier[-1], min_releases)
    return replace(state, stable=state.earlier[-1], earlier=state.earlier[:-1])


def _check_min_release(state: TierRollout, release: int, min_releases: MinReleases) -> None:
    for seen in (*state.earlier, state.stable):
        if seen and release < min_releases[seen]:
            raise InputError(
                f"devices in tier {state.rule.name!r} refuse release {release}, because release {seen} set "
                f"min_release to {min_releases[seen]}; publish that family again as a new release"
            )


def _named(tiers: Tiers, name: str | None) -> Tiers:
    chosen = tuple(each for each in tiers if name in (None, each.rule.name))
    if not chosen:
        raise InputError(f"there is no tier {name!r}; the tiers are {', '.join(each.rule.name for each in tiers)}")
    return chosen


def _predecessor(tiers: Tiers, rule: Tier) -> TierRollout:
    """The tier whose history a new rule takes over: its namesake, or the one that its least devices were in."""
    namesakes = [each for each in tiers if each.rule.name == rule.name]
    held = [each for each in tiers if each.rule.min_ram_mb <= rule.min_ram_mb and each.rule.min_speed <= rule.min_speed]
    return (namesakes or held or tiers[:1])[-1]


def _without(releases: tuple[int, ...], release: int) -> tuple[int, ...]:
    return tuple(each for each in releases if each != release)
