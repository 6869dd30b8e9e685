"""Load the best set that the device holds, after a trial if it is new. Uses no network."""

import contextlib
import os
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from shrinkship_bridge import runtimes
from shrinkship_bridge.errors import EngineError
from shrinkship_bridge.local.context import Settings
from shrinkship_bridge.local.exits import noting_exit, was_orderly
from shrinkship_bridge.local.installed import Holding, held_as_last_resort, holdings, label
from shrinkship_bridge.protocol.report import TrialReport, Verdict, bucket_of
from shrinkship_bridge.rules.journal import Subject, with_trial
from shrinkship_bridge.rules.state import (
    BUDGET_MISSES,
    ModelSet,
    OnTrial,
    State,
    has_had,
    unfinished_verdict,
    with_budgets,
)
from shrinkship_bridge.rules.transitions import (
    after_activation,
    after_exit,
    after_failure,
    after_manifest,
    before_trial,
)
from shrinkship_bridge.rules.variants import conditions, is_news, judge_trial, runtime_of
from shrinkship_bridge.runtimes.sample import passes, sample_inputs

_UNFINISHED = {
    "crashed": "did not finish its trials, as the process died",
    "slow": "did not finish its trials before the app was closed",
}


@dataclass(frozen=True)
class Loaded:
    """`enrolled_space` is the embedding space of the app's templates."""

    holding: Holding
    engine: runtimes.Engine
    enrolled_space: str | None


@dataclass(frozen=True)
class _Outcome:
    """Only a pass keeps its engine, so that a failed model leaves memory before the next one is loaded."""

    verdict: Verdict
    reason: str = ""
    p95_ms: float | None = None
    engine: runtimes.Engine | None = None


def activate(settings: Settings, reasons: dict[str, str]) -> Loaded | None:
    """`reasons` learns why each better set was passed over."""
    if refusal := settings.cache.refusal():
        reasons["the cache"] = f"cannot be used: {refusal}"
        return _activate_unrecorded(settings, reasons)
    state = settings.cache.state()
    best = next(holdings(settings, state, reasons), None)
    if best is None and not state.sets and not state.blocks:
        return None
    is_settled = best and best.set == state.active and not state.on_trial
    if best and is_settled and not _is_accepted(state, best) and (engine := _load_proven(settings, state, best)):
        return Loaded(best, engine, state.space)
    try:
        with settings.cache.editing():
            return _activate_locked(settings, reasons)
    except OSError as error:
        reasons["the cache"] = f"cannot be written: {error}"
    # Outside the handler, whose traceback would keep a half-activated model in memory.
    return _activate_unrecorded(settings, reasons)


def _is_accepted(state: State, holding: Holding) -> bool:
    return state.accepted_space is not None and state.accepted_space == holding.variant.space


def _activate_locked(settings: Settings, reasons: dict[str, str]) -> Loaded | None:
    cache = settings.cache
    state = cache.save(after_exit(cache.state(), was_orderly(cache.exit_note)))
    for holding in holdings(settings, state, reasons):
        if loaded := _load_or_try(settings, holding, reasons):
            return loaded
    for holding in held_as_last_resort(settings, cache.state()):
        if loaded := _load_or_try(settings, holding, reasons):
            reasons.pop(label(holding.set), None)
            _retract_failures(settings, holding.set)
            return loaded
    return None


def _load_or_try(settings: Settings, holding: Holding, reasons: dict[str, str]) -> Loaded | None:
    cache, held, variant = settings.cache, holding.set, holding.variant
    state = cache.state()
    if engine := _load_proven(settings, state, holding):
        return Loaded(holding, engine, cache.save(_activated(state, holding, held)).space)
    if unfinished := unfinished_verdict(state, variant.file):
        outcome = _Outcome(unfinished, _UNFINISHED[unfinished])
        _record(settings, state, holding, outcome, "crashed")
    else:
        with noting_exit(cache.exit_note):
            state = cache.save(before_trial(state, OnTrial(variant.file.sha256, os.getpid(), settings.clock.now())))
            outcome = _try(settings, state, holding)
            if outcome.verdict in BUDGET_MISSES:  # the app or the system may have been busy just then
                outcome = _try(settings, state, holding, just_slow=outcome.verdict == "slow")
            state = _record(settings, state, holding, outcome, outcome.verdict)
    if outcome.engine:
        return Loaded(holding, outcome.engine, state.space)
    reasons[label(held)] = outcome.reason
    return None


def _record(settings: Settings, state: State, holding: Holding, outcome: _Outcome, block_as: Verdict) -> State:
    held, variant = holding.set, holding.variant
    profile, repeat = settings.profile_for(variant), has_had(state, held.release, block_as)
    worth_reporting = is_news(state, held, outcome.verdict)
    if outcome.engine:
        passed = replace(held, passed_on=runtime_of(variant, profile), p95_ms=outcome.p95_ms, downloaded_bytes=0)
        state = _activated(state, holding, passed)
    else:
        under, now = conditions(state, variant, profile), settings.clock.now()
        # The report has the cost of the download, which a later trial must not add again.
        failed = replace(held, downloaded_bytes=0)
        state = after_failure(state, failed, variant.file, under, block_as, outcome.reason, now)
    # The state first: a process that dies in between must not make the rollout guard count a trial twice.
    settings.cache.save(state)
    if worth_reporting:
        _report(settings, holding, outcome, repeat)
    return state


def _activated(state: State, holding: Holding, held: ModelSet) -> State:
    """What a dropped key or another server has said binds nothing here."""
    return after_activation(
        state if held.distrusted or held.foreign else after_manifest(state, holding.manifest), held, holding.variant
    )


def _activate_unrecorded(settings: Settings, reasons: dict[str, str]) -> Loaded | None:
    """In a cache that cannot be written no crash could be remembered, so a new download has to wait."""
    state = settings.cache.state()
    for holding in holdings(settings, state, reasons):
        if holding.set.passed_on or holding.set.bundled:
            engine = _load_proven(settings, state, holding) or _try(settings, state, holding).engine
            if engine:
                if state.space is None and holding.variant.space is not None:
                    settings.cache.note_space(holding.variant.space)
                return Loaded(holding, engine, state.space)
    return None


def _load_proven(settings: Settings, state: State, holding: Holding) -> runtimes.Engine | None:
    """The engine of a set that needs no new trial."""
    variant = holding.variant
    proven = holding.set.passed_on == runtime_of(variant, settings.profile_for(variant))
    if proven and variant.file.sha256 not in state.attempts:
        with contextlib.suppress(EngineError):  # the trial that follows records the cause
            return runtimes.load(variant.runtime, holding.path)
    return None


def _try(settings: Settings, state: State, holding: Holding, just_slow: bool = False) -> _Outcome:
    from shrinkship_bridge.runtimes.trial import run_trial  # it imports psutil, which a plain open does not need

    variant, contract, slowdown = holding.variant, holding.manifest.contract, settings.clock.slowdown
    profile, inputs = settings.profile_for(variant), sample_inputs(contract, variant.sample.seed)
    budget = with_budgets(state, profile).max_p95_ms
    try:
        trial = run_trial(variant.runtime, holding.path, inputs, budget and budget / slowdown)
        right = passes(variant.sample, contract, trial.outputs, trial.engine)
    except EngineError as error:
        return _Outcome("load_failed", f"failed its trial: {error}")
    verdict, reason = judge_trial(
        holding.set, state, profile, right, trial.peak_memory_bytes, trial.p95_at_most_ms * slowdown, just_slow
    )
    return _Outcome(verdict, reason, trial.p95_ms * slowdown, trial.engine if verdict == "passed" else None)


def _report(settings: Settings, holding: Holding, outcome: _Outcome, repeat: bool) -> None:
    if settings.reporting and not holding.set.foreign:
        report = TrialReport(
            **asdict(Subject.of(holding.set)),
            model=settings.model,
            profile="",
            verdict=outcome.verdict,
            p95=None if outcome.p95_ms is None else bucket_of(outcome.p95_ms),
            downloaded_bytes=holding.set.downloaded_bytes,
            repeat=repeat,
        )
        with contextlib.suppress(OSError):  # a lost report must not cost the app its model
            settings.cache.save_journal(with_trial(settings.cache.journal(), report))


def _retract_failures(settings: Settings, held: ModelSet) -> None:
    """The set has now passed, so what ended its earlier trials was not the model."""
    journal, about = settings.cache.journal(), (held.release, held.variant)
    kept = tuple(each for each in journal.trials if (each.release, each.variant) != about or each.verdict == "passed")
    if kept != journal.trials:
        with contextlib.suppress(OSError):
            settings.cache.save_journal(replace(journal, trials=kept))
