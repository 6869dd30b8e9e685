"""How each step of a rollout changes the tiers of a contract. No I/O."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.offer import COHORTS
from shrinkship_registry.admin.rollouts import RollOut, TierRollout
from shrinkship_registry.errors import ConflictError

Tiers = tuple[TierRollout, ...]
MinReleases = Mapping[int, int]


def roll_out(tiers: Tiers, change: RollOut, min_releases: MinReleases) -> Tiers:
    chosen, cohorts = named(tiers, change.tier), _cohorts(change.percent)
    if cohorts < COHORTS and all(each.stable == change.release for each in chosen):
        raise InputError(f"release {change.release} is already stable there; roll it back to take it away")
    return _apply(tiers, chosen, lambda each: _offer(each, change.release, cohorts, min_releases, change.force))


def raise_share(tiers: Tiers, percent: float, tier: str | None, min_releases: MinReleases) -> Tiers:
    """Tiers that have no candidate stay as they are, and so do those that are further on already."""
    staged, cohorts = _staged(tiers, tier), _cohorts(percent)
    release, *others = sorted({each.candidate for each in staged if each.candidate})
    if others:
        raise InputError("the tiers have different candidates: name a tier")
    if all(each.cohorts > cohorts for each in staged):
        raise InputError(f"release {release} is past {percent:g}% already; to lower it, roll it out at that share")
    behind = tuple(each for each in staged if each.cohorts <= cohorts)
    return _apply(tiers, behind, lambda each: _offer(each, release, cohorts, min_releases, force=False))


def pause(tiers: Tiers, tier: str | None) -> Tiers:
    return _apply(tiers, _staged(tiers, tier), lambda each: replace(each, paused=True))


def resume(tiers: Tiers, tier: str | None, force: bool) -> Tiers:
    staged = _staged(tiers, tier)
    for each in staged:
        if each.stopped and not force:
            raise ConflictError(_guard_stop(each))
    return _apply(tiers, staged, _unstopped)


def roll_back(tiers: Tiers, release: int | None, tier: str | None, min_releases: MinReleases) -> Tiers:
    chosen = named(tiers, tier)
    release = release or _meant(chosen)
    if not any(release in (each.stable, each.candidate, *each.withdrawn) for each in chosen):
        raise InputError(f"release {release} is not on offer there; withdraw it to take it from devices that kept it")
    return withdraw(tiers, release, tier, min_releases)


def roll_back_candidates(tiers: Tiers, tier: str | None) -> Tiers:
    return _apply(tiers, _staged(tiers, tier), _without_candidate)


def withdraw(tiers: Tiers, release: int, tier: str | None, min_releases: MinReleases) -> Tiers:
    """Take `release` away, also from devices that kept it after it stopped being offered."""
    return _apply(tiers, named(tiers, tier), lambda each: _withdraw(each, release, min_releases))


def set_guard(tiers: Tiers, on: bool, tier: str | None) -> Tiers:
    """Turning the guard off ends no stop that it has made."""
    return _apply(tiers, named(tiers, tier), lambda each: replace(each, guarded=on))


def stop(tiers: Tiers, tier: str, why: str, withdrawing: bool) -> Tiers:
    """Pause or withdraw a tier's candidate for the guard, and record why."""

    def stopped(state: TierRollout) -> TierRollout:
        state = replace(state, paused=True, stopped=why, stopped_release=state.candidate, reverted=withdrawing)
        return _without_candidate(state) if withdrawing else state

    return _apply(tiers, _staged(tiers, tier), stopped)


def overruled(before: Tiers, after: Tiers) -> list[tuple[int, str]]:
    """Each release that the guard had stopped in a tier and that goes on again, with that tier."""
    stopped = {each.rule.name: each.stopped_release for each in before}
    return [
        (release, each.rule.name)
        for each in after
        if (release := stopped.get(each.rule.name)) and not each.stopped and release in (each.stable, each.candidate)
    ]


def named(tiers: Tiers, name: str | None) -> Tiers:
    """The tier with this name, in any letter case, or all of them."""
    if name is None:
        return tiers
    exact = tuple(each for each in tiers if each.rule.name == name)
    chosen = exact or tuple(each for each in tiers if each.rule.name.lower() == name.lower())
    if len(chosen) != 1:
        raise InputError(f"there is no tier {name!r}; the tiers are {', '.join(each.rule.name for each in tiers)}")
    return chosen


def _apply(tiers: Tiers, chosen: Tiers, step: Callable[[TierRollout], TierRollout]) -> Tiers:
    return tuple(step(each) if each in chosen else each for each in tiers)


def _staged(tiers: Tiers, tier: str | None) -> Tiers:
    staged = tuple(each for each in named(tiers, tier) if each.candidate)
    if not staged:
        raise InputError(f"{f'tier {tier!r} has no' if tier else 'no tier has a'} candidate")
    return staged


def _cohorts(percent: float) -> int:
    cohorts = round(percent * COHORTS / 100)
    if abs(cohorts - percent * COHORTS / 100) > 1e-6:  # rounding 99.9999 would complete the rollout
        raise InputError(f"shares go in steps of {100 / COHORTS:g}%, and {percent!r}% is not one")
    return cohorts


def _meant(chosen: Tiers) -> int:
    """The release that a rollback means, if it names none.

    It refuses to go a second step back: two people who answer one alarm, or a person and the guard, mean one release.
    """
    offered = [each.candidate for each in chosen if each.candidate] or [each.stable for each in chosen if each.stable]
    if not offered:
        raise InputError("nothing is rolled out there, so there is nothing to roll back")
    release = max(offered)
    gone = [each.rolled_back for each in chosen if each.rolled_back]
    exposed = [each for each in chosen if release in (each.stable, each.candidate)]
    if any(each.rolled_back for each in exposed):
        raise ConflictError(
            f"release {max(gone)} has been rolled back already; to take release {release} away as well, name it"
        )
    return release


def _offer(state: TierRollout, release: int, cohorts: int, min_releases: MinReleases, force: bool) -> TierRollout:
    if state.stable == release:
        return _without_candidate(state) if cohorts == COHORTS else state
    if (state.candidate, state.cohorts, state.paused) == (release, cohorts, False):
        return state
    _check_min_release(state, release, min_releases)
    if cohorts < COHORTS and state.stable and release < state.stable:
        raise InputError(
            f"devices in tier {state.rule.name!r} would ignore release {release} as a candidate, because they have "
            f"release {state.stable}; roll it out at 100% to go back, or publish that family again as a new release"
        )
    if not force and (objection := _objection(state, release)):
        raise ConflictError(objection)
    # A device goes back to an older release only when its own is withdrawn.
    newer = [each for each in state.held if each > release]
    withdrawn = tuple(sorted({*state.withdrawn, *newer} - {release}))
    replaced = tuple(each for each in (*state.replaced, state.candidate) if each and each < release)
    state = replace(_unstopped(state), withdrawn=withdrawn, replaced=replaced, rolled_back=max(newer, default=None))
    state = replace(state, earlier=tuple(each for each in state.earlier if each not in newer), restored=False)
    if cohorts < COHORTS:
        return replace(state, candidate=release, cohorts=cohorts)
    earlier = tuple(each for each in (*state.earlier, state.stable) if each and each < release)
    return replace(state, stable=release, candidate=None, cohorts=0, earlier=earlier)


def _objection(state: TierRollout, release: int) -> str | None:
    """Why offering `release` needs `force`: the pause, withdrawal, candidate or guard's stop that it would undo."""
    name = state.rule.name
    if state.stopped_release == release:
        return _guard_stop(state)
    if release in state.withdrawn:
        return f"release {release} is withdrawn in tier {name!r}; roll it out with force to reinstate it"
    if release < (state.stable or 0):  # going back withdraws the candidate, as a rollback would
        return None
    if state.candidate not in (None, release):
        return f"tier {name!r} has the candidate {state.candidate}; complete it, roll it back, or force this over it"
    if state.paused:
        return f"release {release} is paused in tier {name!r}; resume it first"
    return None


def _guard_stop(state: TierRollout) -> str:
    how = "resume it" if state.paused else "roll it out"
    return (
        f"the guard stopped release {state.stopped_release} in tier {state.rule.name!r} ({state.stopped}); "
        f"{how} with force to overrule the guard"
    )


def _unstopped(state: TierRollout) -> TierRollout:
    return replace(state, paused=False, stopped=None, stopped_release=None, reverted=False)


def _without_candidate(state: TierRollout) -> TierRollout:
    return _withdraw(state, state.candidate, {}) if state.candidate else state


def _withdraw(state: TierRollout, release: int, min_releases: MinReleases) -> TierRollout:
    if release in state.withdrawn:
        return state
    if release >= (state.stable or 0):
        state = replace(state, rolled_back=release)
    gone = {release}
    if release in (state.candidate, state.stable):
        state = _off_offer(state, release, min_releases)
        # Devices would go back to a candidate that this one had replaced, and not to the stable release.
        gone.update(each for each in state.kept if each < release)
    earlier, replaced = (tuple(n for n in numbers if n not in gone) for numbers in (state.earlier, state.replaced))
    return replace(state, earlier=earlier, replaced=replaced, withdrawn=tuple(sorted({*state.withdrawn, *gone})))


def _off_offer(state: TierRollout, release: int, min_releases: MinReleases) -> TierRollout:
    if state.candidate == release:  # allowed whatever its min_release, since this stops it from spreading
        return replace(state, candidate=None, cohorts=0, paused=False)
    if not state.earlier:
        return replace(state, stable=None)
    _check_min_release(state, state.earlier[-1], min_releases)
    return replace(state, stable=state.earlier[-1], earlier=state.earlier[:-1])


def _check_min_release(state: TierRollout, release: int, min_releases: MinReleases) -> None:
    for seen in (*state.earlier, state.stable):
        if seen and release < min_releases.get(seen, 0):
            raise InputError(
                f"devices in tier {state.rule.name!r} refuse release {release}, because release {seen} set "
                f"min_release to {min_releases[seen]}; publish that family again as a new release"
            )
