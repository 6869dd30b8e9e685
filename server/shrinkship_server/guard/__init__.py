"""The rollout guard: it tests a candidate's trials against the stable release's, and stops one that does harm."""

from contextlib import suppress

from shrinkship_registry import rollouts
from shrinkship_registry.admin.guard import GuardStatus, TierGuard
from shrinkship_registry.admin.rollouts import Rollout, TierRollout
from shrinkship_registry.errors import ConflictError
from shrinkship_registry.field.cells import MIN_REPORTS
from shrinkship_registry.field.evidence import Evidence, read_evidence
from shrinkship_registry.registry import Registry
from shrinkship_registry.releases import require_model
from shrinkship_server.guard.checks import MIN_BASELINE_TRIALS, find_harm


def run_guard(registry: Registry, rollout: Rollout) -> bool:
    """Check each guarded candidate, and say whether one was stopped. Any number of processes may do this at once."""
    stopped = False
    for state in rollout.tiers:
        if not (state.candidate and state.guarded):
            continue
        finding = find_harm(*_evidence(registry, rollout, state, state.candidate, state.stable))
        # Trials still arrive during a pause, and may show that it was not enough. A person's pause becomes the
        # guard's, so that nobody resumes it unawares.
        if finding and (finding.withdraw or not state.stopped):
            # Another worker was first, or a person has changed the tier: the next round sees the result.
            with suppress(ConflictError):
                rollouts.stop_candidate(registry, rollout, state.rule.name, finding.why, withdraw=finding.withdraw)
                stopped = True
    return stopped


def read_guard(registry: Registry, model: str) -> list[TierGuard]:
    """One entry for each tier of each contract. The counts include the open day, so they are for operators."""
    require_model(registry, model)
    found = rollouts.read_rollouts(registry, model)
    return [tier_guard(registry, rollout, state) for rollout in found for state in rollout.tiers]


def tier_guard(registry: Registry, rollout: Rollout, state: TierRollout) -> TierGuard:
    about = rollout.contract, state.rule.name, state.guarded
    if release := state.candidate or state.stopped_release:
        watched, baseline = _evidence(registry, rollout, state, release, state.stable)
    elif state.stable:
        watched, baseline = _evidence(registry, rollout, state, state.stable, max(state.earlier, default=None))
    else:
        return TierGuard(*about, "idle", "Nothing is rolled out to this tier.")
    return TierGuard(*about, *_status(state, watched, baseline), watched.counts, baseline.counts if baseline else None)


def harm_found(registry: Registry, rollout: Rollout, state: TierRollout, release: int) -> str:
    """What a tier's trials show against a release, in a sentence, or nothing. The release need not be on offer."""
    seen = tier_guard(registry, rollout, state)
    if seen.watched and seen.watched.release == release:
        return seen.summary if seen.found_harm else ""
    baseline = max((each for each in (*state.earlier, state.stable) if each and each < release), default=None)
    finding = find_harm(*_evidence(registry, rollout, state, release, baseline))
    return f"Release {release} {finding.harm}." if finding else ""


def _status(state: TierRollout, watched: Evidence, baseline: Evidence | None) -> tuple[GuardStatus, str]:
    release = watched.counts.release
    if release == state.stopped_release:
        if release not in state.withdrawn:  # a restore may have taken it off offer since
            return "paused", f"Paused by the guard: {state.stopped}."
        how = "Withdrawn" if state.reverted else "Rolled back"
        return "withdrawn", f"{how} after the guard found that {state.stopped}."
    if finding := find_harm(watched, baseline):
        if not state.candidate:
            next_step = "It is stable already, so only a person can roll it back"
        else:
            next_step = "The guard is about to stop it" if state.guarded else "The guard is off"
        return "worse", f"Release {release} {finding.harm}. {next_step}."
    off = " The guard is off." if state.candidate and not state.guarded else ""
    if watched.counts.trials < MIN_REPORTS:
        return "waiting", f"Release {release} has {watched.counts.trials} of the {MIN_REPORTS} trials needed.{off}"
    if baseline is None or baseline.counts.trials < MIN_BASELINE_TRIALS:
        return "clear", f"No harm is shown in release {release}, with few or no trials to compare it with.{off}"
    return "clear", f"Release {release} is not shown to be worse than release {baseline.counts.release}.{off}"


def _evidence(
    registry: Registry, rollout: Rollout, state: TierRollout, release: int, baseline: int | None
) -> tuple[Evidence, Evidence | None]:
    model, tier = rollout.model, state.rule.name
    before = read_evidence(registry, model, baseline, tier) if baseline else None
    return read_evidence(registry, model, release, tier), before
