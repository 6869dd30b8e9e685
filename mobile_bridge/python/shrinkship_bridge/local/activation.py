"""Load the best set that the device holds, after a trial if it is new. Uses no network."""

import contextlib
import os
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from shrinkship_bridge import runtimes
from shrinkship_bridge.errors import EngineError
from shrinkship_bridge.local.context import ModelContext
from shrinkship_bridge.local.exits import noting_exit, was_orderly
from shrinkship_bridge.local.installed import Installed, installed_sets, installed_to_retry, label
from shrinkship_bridge.protocol.report import TrialReport, Verdict, bucket_of
from shrinkship_bridge.rules.journal import Subject, with_trial
from shrinkship_bridge.rules.state import (
    BUDGET_MISSES,
    ModelSet,
    OnTrial,
    State,
    had_verdict,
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
from shrinkship_bridge.rules.variants import conditions, judge_trial, runtime_stamp, should_report
from shrinkship_bridge.runtimes.sample import passes, sample_inputs

_UNFINISHED = {
    "crashed": "did not finish its trials, as the process died",
    "slow": "did not finish its trials before the app was closed",
}


@dataclass(frozen=True)
class Loaded:
    """`enrolled_space` is the embedding space of the app's templates."""

    installed: Installed
    engine: runtimes.Engine
    enrolled_space: str | None


@dataclass(frozen=True)
class _Outcome:
    """Only a pass keeps its engine, so that a failed model leaves memory before the next one is loaded."""

    verdict: Verdict
    reason: str = ""
    p95_ms: float | None = None
    engine: runtimes.Engine | None = None


def activate(context: ModelContext, reasons: dict[str, str]) -> Loaded | None:
    """`reasons` learns why each better set was passed over."""
    if refusal := context.cache.refusal():
        reasons["the cache"] = f"cannot be used: {refusal}"
        return _activate_unrecorded(context, reasons)
    state = context.cache.state()
    best = next(installed_sets(context, state, reasons), None)
    if best is None and not state.sets and not state.blocks:
        return None
    is_settled = best and best.set == state.active and not state.on_trial
    if best and is_settled and not _is_accepted(state, best) and (engine := _load_proven(context, state, best)):
        return Loaded(best, engine, state.space)
    try:
        with context.cache.editing():
            return _activate_locked(context, reasons)
    except OSError as error:
        reasons["the cache"] = f"cannot be written: {error}"
    # Outside the handler, whose traceback would keep a half-activated model in memory.
    return _activate_unrecorded(context, reasons)


def _is_accepted(state: State, installed: Installed) -> bool:
    return state.accepted_space is not None and state.accepted_space == installed.variant.space


def _activate_locked(context: ModelContext, reasons: dict[str, str]) -> Loaded | None:
    cache = context.cache
    state = cache.save(after_exit(cache.state(), was_orderly(cache.exit_note)))
    for installed in installed_sets(context, state, reasons):
        if loaded := _load_or_try(context, installed, reasons):
            return loaded
    for installed in installed_to_retry(context, cache.state()):
        if loaded := _load_or_try(context, installed, reasons):
            reasons.pop(label(installed.set), None)
            _retract_failures(context, installed.set)
            return loaded
    return None


def _load_or_try(context: ModelContext, installed: Installed, reasons: dict[str, str]) -> Loaded | None:
    cache, held, variant = context.cache, installed.set, installed.variant
    state = cache.state()
    if engine := _load_proven(context, state, installed):
        return Loaded(installed, engine, cache.save(_activated(state, installed, held)).space)
    if unfinished := unfinished_verdict(state, variant.file):
        outcome = _Outcome(unfinished, _UNFINISHED[unfinished])
        _record(context, state, installed, outcome, "crashed")
    else:
        with noting_exit(cache.exit_note):
            state = cache.save(before_trial(state, OnTrial(variant.file.sha256, os.getpid(), context.clock.now())))
            outcome = _try(context, state, installed)
            if outcome.verdict in BUDGET_MISSES:  # the app or the system may have been busy just then
                outcome = _try(context, state, installed, just_slow=outcome.verdict == "slow")
            state = _record(context, state, installed, outcome, outcome.verdict)
    if outcome.engine:
        return Loaded(installed, outcome.engine, state.space)
    reasons[label(held)] = outcome.reason
    return None


def _record(context: ModelContext, state: State, installed: Installed, outcome: _Outcome, block_as: Verdict) -> State:
    held, variant = installed.set, installed.variant
    profile, repeat = context.profile_for(variant), had_verdict(state, held.release, block_as)
    worth_reporting = should_report(state, held, outcome.verdict)
    if outcome.engine:
        passed = replace(held, passed_on=runtime_stamp(variant, profile), p95_ms=outcome.p95_ms, downloaded_bytes=0)
        state = _activated(state, installed, passed)
    else:
        under, now = conditions(state, variant, profile), context.clock.now()
        # The report has the cost of the download, which a later trial must not add again.
        failed = replace(held, downloaded_bytes=0)
        state = after_failure(state, failed, variant.file, under, block_as, outcome.reason, now)
    # The state first: a process that dies in between must not make the rollout guard count a trial twice.
    context.cache.save(state)
    if worth_reporting:
        _report(context, installed, outcome, repeat)
    return state


def _activated(state: State, installed: Installed, held: ModelSet) -> State:
    """What a dropped key or another server has said binds nothing here."""
    return after_activation(
        state if held.distrusted or held.foreign else after_manifest(state, installed.manifest), held, installed.variant
    )


def _activate_unrecorded(context: ModelContext, reasons: dict[str, str]) -> Loaded | None:
    """In a cache that cannot be written no crash could be remembered, so a new download has to wait."""
    state = context.cache.state()
    for installed in installed_sets(context, state, reasons):
        if installed.set.passed_on or installed.set.bundled:
            engine = _load_proven(context, state, installed) or _try(context, state, installed).engine
            if engine:
                if state.space is None and installed.variant.space is not None:
                    context.cache.note_space(installed.variant.space)
                return Loaded(installed, engine, state.space)
    return None


def _load_proven(context: ModelContext, state: State, installed: Installed) -> runtimes.Engine | None:
    """The engine of a set that needs no new trial."""
    variant = installed.variant
    proven = installed.set.passed_on == runtime_stamp(variant, context.profile_for(variant))
    if proven and variant.file.sha256 not in state.attempts:
        with contextlib.suppress(EngineError):  # the trial that follows records the cause
            return runtimes.load(variant.runtime, installed.path)
    return None


def _try(context: ModelContext, state: State, installed: Installed, just_slow: bool = False) -> _Outcome:
    from shrinkship_bridge.runtimes.trial import run_trial  # it imports psutil, which a plain open does not need

    variant, contract, slowdown = installed.variant, installed.manifest.contract, context.clock.slowdown
    profile, inputs = context.profile_for(variant), sample_inputs(contract, variant.sample.seed)
    budget = with_budgets(state, profile).max_p95_ms
    try:
        trial = run_trial(variant.runtime, installed.path, inputs, budget and budget / slowdown)
        right = passes(variant.sample, contract, trial.outputs, trial.engine)
    except EngineError as error:
        return _Outcome("load_failed", f"failed its trial: {error}")
    verdict, reason = judge_trial(
        installed.set, state, profile, right, trial.peak_memory_bytes, trial.p95_at_most_ms * slowdown, just_slow
    )
    return _Outcome(verdict, reason, trial.p95_ms * slowdown, trial.engine if verdict == "passed" else None)


def _report(context: ModelContext, installed: Installed, outcome: _Outcome, repeat: bool) -> None:
    if context.reporting and not installed.set.foreign:
        report = TrialReport(
            **asdict(Subject.of(installed.set)),
            model=context.model,
            profile="",
            verdict=outcome.verdict,
            p95=None if outcome.p95_ms is None else bucket_of(outcome.p95_ms),
            downloaded_bytes=installed.set.downloaded_bytes,
            repeat=repeat,
        )
        with contextlib.suppress(OSError):  # a lost report must not cost the app its model
            context.cache.save_journal(with_trial(context.cache.journal(), report))


def _retract_failures(context: ModelContext, held: ModelSet) -> None:
    """The set has now passed, so what ended its earlier trials was not the model."""
    journal, about = context.cache.journal(), (held.release, held.variant)
    kept = tuple(each for each in journal.trials if (each.release, each.variant) != about or each.verdict == "passed")
    if kept != journal.trials:
        with contextlib.suppress(OSError):
            context.cache.save_journal(replace(journal, trials=kept))
