"""Load the best set that the device holds, after a trial if it is new. Uses no network."""

import contextlib
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from shrinkship_bridge import engines
from shrinkship_bridge.choice import conditions, judge_trial, runtime_of
from shrinkship_bridge.errors import EngineError
from shrinkship_bridge.holdings import Holding, holdings, label
from shrinkship_bridge.report import TrialReport, Verdict, bucket_of
from shrinkship_bridge.sample import passes, sample_inputs
from shrinkship_bridge.settings import Settings
from shrinkship_bridge.state import (
    MAX_ATTEMPTS,
    ModelSet,
    State,
    after_activation,
    after_failure,
    after_manifest,
    before_trial,
    has_had,
    with_budgets,
)
from shrinkship_bridge.usage import Subject, with_trial


@dataclass(frozen=True)
class Loaded:
    """`enrolled_space` is the embedding space of the app's templates."""

    holding: Holding
    engine: engines.Engine
    enrolled_space: str | None


@dataclass(frozen=True)
class _Outcome:
    """Only a pass keeps its engine, so that a failed model leaves memory before the next one is loaded."""

    verdict: Verdict
    reason: str = ""
    p95_ms: float | None = None
    engine: engines.Engine | None = None


def activate(settings: Settings, reasons: dict[str, str]) -> Loaded | None:
    """`reasons` learns why each better set was passed over."""
    if refusal := settings.cache.refusal():
        reasons["the cache"] = f"cannot be used: {refusal}"
        return _activate_unrecorded(settings, reasons)
    state = settings.cache.state()
    best = next(holdings(settings, state, reasons), None)
    if best is None and not state.sets:
        return None
    if best and best.set == state.active and (engine := _load_proven(settings, state, best)):
        return Loaded(best, engine, state.space)
    try:
        with settings.cache.editing():
            return _activate_locked(settings, reasons)
    except OSError as error:
        reasons["the cache"] = f"cannot be written: {error}"
    # Outside the handler, whose traceback would keep a half-activated model in memory.
    return _activate_unrecorded(settings, reasons)


def _activate_locked(settings: Settings, reasons: dict[str, str]) -> Loaded | None:
    cache = settings.cache
    state = cache.state()
    for holding in holdings(settings, state, reasons):
        held, variant = holding.set, holding.variant
        if engine := _load_proven(settings, state, holding):
            return Loaded(holding, engine, cache.save(_activated(state, holding, held)).space)
        if state.attempts.get(variant.file.sha256, 0) >= MAX_ATTEMPTS:
            outcome = _Outcome("crashed", f"did not finish {MAX_ATTEMPTS} trials, as the process died")
        else:
            state = cache.save(before_trial(state, variant.file))
            outcome = _try(settings, state, holding)
        profile, repeat = settings.profile_for(variant), has_had(state, held.release, outcome.verdict)
        if outcome.engine:
            passed = replace(held, passed_on=runtime_of(variant, profile), p95_ms=outcome.p95_ms, downloaded_bytes=0)
            state = _activated(state, holding, passed)
        else:
            under, now = conditions(state, variant, profile), settings.clock.now()
            state = after_failure(state, held, variant.file, under, outcome.verdict, outcome.reason, now)
        # The state first: a process that dies in between must not make the rollout guard count a trial twice.
        cache.save(state)
        _report(settings, holding, outcome, repeat)
        if outcome.engine:
            return Loaded(holding, outcome.engine, state.space)
        reasons[label(held)] = outcome.reason
    return None


def _activated(state: State, holding: Holding, held: ModelSet) -> State:
    return after_activation(after_manifest(state, holding.manifest), held, holding.variant)


def _activate_unrecorded(settings: Settings, reasons: dict[str, str]) -> Loaded | None:
    """In a cache that cannot be written no crash could be remembered, so a new download has to wait."""
    state = settings.cache.state()
    for holding in holdings(settings, state, reasons):
        if (holding.set.passed_on or holding.set.bundled) and (engine := _try(settings, state, holding).engine):
            return Loaded(holding, engine, state.space)
    return None


def _load_proven(settings: Settings, state: State, holding: Holding) -> engines.Engine | None:
    """The engine of a set that needs no new trial."""
    variant = holding.variant
    proven = holding.set.passed_on == runtime_of(variant, settings.profile_for(variant))
    if proven and variant.file.sha256 not in state.attempts:
        with contextlib.suppress(EngineError):  # the trial that follows records the cause
            return engines.load(variant.runtime, holding.path)
    return None


def _try(settings: Settings, state: State, holding: Holding) -> _Outcome:
    from shrinkship_bridge.trial import run_trial  # it imports psutil, which a plain open does not need

    variant, contract, slowdown = holding.variant, holding.manifest.contract, settings.clock.slowdown
    profile, inputs = settings.profile_for(variant), sample_inputs(contract, variant.sample.seed)
    budget = with_budgets(state, profile).max_p95_ms
    try:
        trial = run_trial(variant.runtime, holding.path, inputs, budget and budget / slowdown)
        right = passes(variant.sample, contract, trial.outputs, trial.engine)
    except EngineError as error:
        return _Outcome("load_failed", f"failed its trial: {error}")
    verdict, reason = judge_trial(
        holding.set, state, profile, right, trial.peak_memory_bytes, trial.p95_at_most_ms * slowdown
    )
    return _Outcome(verdict, reason, trial.p95_ms * slowdown, trial.engine if verdict == "passed" else None)


def _report(settings: Settings, holding: Holding, outcome: _Outcome, repeat: bool) -> None:
    if settings.reporting:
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
