"""Each change to a device's state. No I/O."""

from msgspec.structs import replace

from shrinkship_bridge.protocol.basics import DAY_S, File
from shrinkship_bridge.protocol.manifest import Manifest, SignedVariant
from shrinkship_bridge.protocol.offer import MAX_DENIED, Offer
from shrinkship_bridge.protocol.profile import Profile
from shrinkship_bridge.protocol.report import Verdict
from shrinkship_bridge.rules.state import (
    BUDGET_MISSES,
    MAX_SLOW_DAYS,
    Block,
    ModelSet,
    OnTrial,
    Period,
    State,
    block_on,
    is_allowed,
    is_recalled,
    selection_terms,
)

MAX_BLOCKS = 32
MAX_BLOCK_DAYS = 32
# A miss may be a busy moment. A device that has a model takes only the first of these waits.
SHORT_BLOCKS_S = (0, 60, 3600)
FIRST_STAY_DAYS = 8
MAX_WITHDRAWN = 1024
# Well above the one call in 20 that a p95 budget allows, so that noise does not make a day slow.
SLOW_SHARE = 3 / 16


def after_open(state: State, origin: str, bundle: str | None = None) -> State:
    """The stored state, as it holds for an app that uses the server `origin` and bundles the manifest `bundle`.

    Another server numbers its releases differently. The active and bundled sets then run only until the new server
    confirms or replaces them, and the recalls hold until its first offer.
    """
    active = state.active
    if state.origin not in (None, origin):
        return State(
            secret=state.secret,
            origin=origin,
            foreign_bundle=bundle,
            active=active and replace(active, foreign=True),
            withdrawn=state.withdrawn,
            denied=state.denied,
            keys=state.keys,
            space=state.space,
            accepted_space=state.accepted_space,
        )
    # A device is never below a min_release that has passed on it. Caches of 0.1.0 may hold one that has not.
    binding = {
        contract: lowest
        for contract, lowest in state.min_releases.items()
        if active and (active.contract != contract or active.release >= lowest)
    }
    return replace(state, origin=origin, min_releases=binding)


def with_running(state: State, running: ModelSet | None) -> State:
    """A cache that was cleared under a loaded model learns of it again, so that its withdrawal is heard."""
    return state if state.active else replace(state, active=running)


def without_previous(state: State) -> State:
    """Give up the previous set to make room for a new one, unless it is the way back from the active one."""
    return replace(state, previous=None) if state.active and is_allowed(state, state.active) else state


def after_offer(state: State, offer: Offer, now: float) -> State:
    offered = [each.release for each in (offer.stable, offer.candidate) if each]
    if not offered:  # an empty offer pardons nothing
        return replace(
            state,
            withdrawn=tuple(sorted({*state.withdrawn, *offer.withdrawn}))[-MAX_WITHDRAWN:],
            denied=tuple(dict.fromkeys((*state.denied, *offer.denied)))[-MAX_DENIED:],
        )
    confirmed, active = {each.manifest.sha256 for each in (offer.stable, offer.candidate) if each}, state.active
    return replace(
        state,
        active=replace(active, foreign=False) if active and active.manifest.sha256 in confirmed else active,
        foreign_bundle=None if state.foreign_bundle in confirmed else state.foreign_bundle,
        withdrawn=offer.withdrawn,
        denied=offer.denied[-MAX_DENIED:],
        pending=None if state.pending and is_recalled(offer, state.pending) else state.pending,
        blocks=tuple(each for each in state.blocks if each.set.release in offered or each.period.left(now)),
        tier=offer.tier,
        max_memory_mb=offer.max_memory_mb,
        max_p95_ms=offer.max_p95_ms,
    )


def after_ranking(state: State, offer: Offer, profile: Profile) -> State:
    """Note where the offer ranks the active set. A first choice needs no change, whatever the tier now is."""
    active = state.active
    offered = (each for each in (offer.stable, offer.candidate) if each and active and each.release == active.release)
    for rank, choice in (each for release in offered for each in enumerate(release.choices)):
        if active and choice.variant == active.variant:
            terms = active.selected_for if rank else selection_terms(state, profile)
            return replace(state, active=replace(active, stepped_down=choice.stepped_down, selected_for=terms))
    return state


def after_check_in(state: State, failed: bool, pause_s: float, now: float) -> State:
    failures = state.failed_updates + 1 if failed else 0
    return replace(state, failed_updates=failures, pause=Period(now, pause_s) if pause_s else Period())


def after_key_removal(state: State, still_signed: dict[str, Manifest]) -> State:
    """Forget what a dropped key may have said. `still_signed` has the held manifests that still verify, by hash."""

    def judged(held: ModelSet | None) -> ModelSet | None:
        return held and replace(held, distrusted=held.distrusted or held.manifest.sha256 not in still_signed)

    active, previous, pending = map(judged, (state.active, state.previous, state.pending))
    state = replace(state, active=active, previous=previous, pending=pending, min_releases={})
    for held in state.sets:
        if held.passed_on and not held.distrusted and not held.foreign:
            state = after_manifest(state, still_signed[held.manifest.sha256])
    return state


def after_manifest(state: State, manifest: Manifest) -> State:
    """Bind the `min_release` of a release that has passed on this device."""
    if manifest.min_release <= state.min_releases.get(manifest.contract_hash, 0):
        return state
    return replace(state, min_releases={**state.min_releases, manifest.contract_hash: manifest.min_release})


def after_download(state: State, new: ModelSet, profile: Profile, now: float) -> State:
    """Make `new` the pending set. Each time that slow use drives a device off a variant, it stays away for longer."""
    stay, active = Period(), state.active
    if active and active.release == new.release:
        stay = active.stay
        if active.slow_days >= MAX_SLOW_DAYS:
            stay = Period(now, max(2 * stay.seconds, FIRST_STAY_DAYS * DAY_S))
    return replace(state, pending=replace(new, selected_for=selection_terms(state, profile), stay=stay))


def before_trial(state: State, trial: OnTrial) -> State:
    return replace(state, attempts=_counted(state.attempts, trial.file), on_trial=trial)


def after_exit(state: State, orderly: bool) -> State:
    """Close the trial that a process left open."""
    if orderly and state.on_trial:
        state = replace(state, orderly_exits=_counted(state.orderly_exits, state.on_trial.file))
    return replace(state, on_trial=None)


def after_failure(
    state: State, held: ModelSet, file: File, conditions: str, verdict: Verdict, reason: str, now: float
) -> State:
    """Block the file for a day, then twice as long each time. Shorter waits come first for a missed budget."""
    last = block_on(state, file, conditions)
    failures = last.failures + 1 if last else 1
    has_model = state.active is not None and is_allowed(state, state.active)
    short_s = SHORT_BLOCKS_S[: 1 if has_model else None] if verdict in BUDGET_MISSES else ()
    doublings = failures - 1 - len(short_s)
    wait_s = short_s[failures - 1] if doublings < 0 else min(2 ** min(doublings, 30), MAX_BLOCK_DAYS) * DAY_S
    block = Block(file.sha256, held, conditions, verdict, reason, failures, Period(now, wait_s))
    state = _without_record(state, file)
    pending = None if held.is_same(state.pending) else state.pending
    return replace(state, pending=pending, blocks=(*state.blocks, block)[-MAX_BLOCKS:])


def after_activation(state: State, held: ModelSet, variant: SignedVariant) -> State:
    """The previous set is the latest that is worth going back to. One of another release outlasts a withdrawal."""
    others = (each for each in (state.active, state.previous) if each and not held.is_same(each) and not each.foreign)
    ways_back = [each for each in others if each.contract == held.contract and is_allowed(state, each)]
    previous = min(ways_back, key=lambda each: each.release == held.release, default=None)
    if variant.space is not None and (state.space is None or variant.space == state.accepted_space):
        state = replace(state, space=variant.space, accepted_space=None)
    return replace(_without_record(state, variant.file), active=held, previous=previous, pending=None)


def after_consent(state: State, space: str, running_space: str | None) -> State:
    """The app's templates move to `space` when a variant of it runs, which may be now."""
    if space == running_space:
        return replace(state, space=space, accepted_space=None)
    return replace(state, accepted_space=space)


def after_use(state: State, release: int, variant: str, day: int, calls: int, slow_calls: float) -> State:
    """Add calls that began on `day`. Those of a day that is already judged count towards the open one."""
    if state.active and day > state.active.day:
        state = after_day(state, day)
    active = state.active
    if active is None or (active.release, active.variant) != (release, variant):
        return state
    totals = {"calls": active.calls + calls, "slow_calls": active.slow_calls + slow_calls}
    return replace(state, active=replace(active, day=max(day, active.day), **totals))


def after_day(state: State, today: int) -> State:
    """Judge the day that was open. Days without calls neither lengthen nor break a run of slow ones."""
    active = state.active
    if active is None or not active.calls or active.day == today:
        return state
    slow_days = active.slow_days + 1 if active.slow_calls >= SLOW_SHARE * active.calls else 0
    return replace(state, active=replace(active, day=today, calls=0, slow_calls=0, slow_days=slow_days))


def _counted(counts: dict[str, int], sha256: str) -> dict[str, int]:
    return {**counts, sha256: counts.get(sha256, 0) + 1}


def _without_record(state: State, file: File) -> State:
    return replace(
        state,
        attempts={sha256: count for sha256, count in state.attempts.items() if sha256 != file.sha256},
        orderly_exits={sha256: count for sha256, count in state.orderly_exits.items() if sha256 != file.sha256},
        on_trial=None,
        blocks=tuple(each for each in state.blocks if each.file != file.sha256),
    )
