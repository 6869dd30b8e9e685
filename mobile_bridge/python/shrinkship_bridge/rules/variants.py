"""Which variants of a release a device tries, in what order, and whether a trial passed. No I/O.

A `profile` here carries the app's own budgets, exactly as given.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from shrinkship_bridge.errors import TrustError
from shrinkship_bridge.protocol.fit import cannot_load, over_latency, over_memory
from shrinkship_bridge.protocol.manifest import Manifest, SignedVariant
from shrinkship_bridge.protocol.offer import Choice
from shrinkship_bridge.protocol.profile import Profile
from shrinkship_bridge.protocol.report import Verdict
from shrinkship_bridge.rules.releases import is_too_slow
from shrinkship_bridge.rules.state import (
    BUDGET_MISSES,
    Block,
    ModelSet,
    State,
    block_on,
    budgets_text,
    needs_consent,
    selection_terms,
    with_budgets,
)

# Or a variant that is just over its budget would sooner or later pass a trial by luck.
RETRY_MARGIN = 1.05


@dataclass(frozen=True)
class Shortlist:
    """`tries` are in order, and so are those `awaiting_consent` to their embedding space."""

    tries: list[tuple[Choice, SignedVariant]]
    awaiting_consent: list[tuple[Choice, SignedVariant]]
    rejected: dict[str, str]


def shortlist(
    choices: Sequence[Choice], manifest: Manifest, state: State, profile: Profile, held: ModelSet | None, now: float
) -> Shortlist:
    """The offered variants that would be better than `held`, the device's own variant of this release."""
    variants = {each.name: each for each in manifest.variants}
    by_name = {each.variant: each for each in choices}
    if unknown := sorted(by_name.keys() - variants.keys()):
        raise TrustError(f"the offer names the variant {unknown[0]!r}, which the publisher did not sign")

    def failures(variant: SignedVariant) -> int:
        block = last_failure(state, variant, profile)
        return block.failures if block else 0

    ranked = [variants[name] for name in by_name]
    if held and held.variant in variants:
        ranked = _better_than(held, variants[held.variant], ranked, state, profile, now)
    rejected = {each.name: why for each in ranked if (why := why_not_try(state, manifest, each, profile, now))}
    usable = [(by_name[each.name], each) for each in sorted(ranked, key=failures) if each.name not in rejected]
    return Shortlist(
        [each for each in usable if not needs_consent(state, each[1])],
        [each for each in usable if needs_consent(state, each[1])],
        rejected,
    )


def _better_than(
    held: ModelSet, own: SignedVariant, ranked: list[SignedVariant], state: State, profile: Profile, now: float
) -> list[SignedVariant]:
    """A new tier or budget makes a device follow the ranking. Otherwise the ranking only ever moves it to a higher
    metric: what passed on this device is not given up because others like it were slow."""
    ahead = ranked[: ranked.index(own)] if own in ranked else ranked
    if is_too_slow(held, state, profile):
        better = [each for each in ranked if each.p95_ms < own.p95_ms]
    elif held.selected_for != selection_terms(state, profile):
        better = ahead
    else:
        may_climb = held.passed_on and not held.stay.left(now)
        better = [each for each in ahead if may_climb and each.metric > own.metric]
    return [each for each in better if not (block := last_failure(state, each, profile)) or block.may_pass_later]


def why_not_try(state: State, manifest: Manifest, variant: SignedVariant, profile: Profile, now: float) -> str | None:
    """Why the variant is not worth a trial on this device, if there is a reason."""
    block = last_failure(state, variant, profile)
    return why_unfit(manifest, variant, profile) or (block.reason if block and block.period.left(now) else None)


def why_unfit(manifest: Manifest, variant: SignedVariant, profile: Profile) -> str | None:
    """Why the variant cannot run here whatever a trial would find, if there is a reason."""
    if variant.metric < manifest.lowest_floor:
        return f"scores {variant.metric:.4g}, under the lowest floor of {manifest.lowest_floor:.4g}"
    return over_memory(variant.peak_memory_bytes, profile.max_memory_mb) or cannot_load(variant, profile)


def judge_trial(
    held: ModelSet,
    state: State,
    profile: Profile,
    right_output: bool,
    peak_memory_bytes: int,
    p95_ms: float,
    just_slow: bool = False,
) -> tuple[Verdict, str]:
    """The verdict on a trial that ran to its end, and the reason for a failure.

    `just_slow` says that it repeats a trial that missed the latency budget a moment ago.
    """
    if not right_output:
        return "wrong_output", "gave another output for the trial's sample than the signed one"
    # A set that has served here is not taken away for one slow trial. The next update looks for a faster one.
    if not held.passed_on:
        budgets = with_budgets(state, profile)
        if reason := over_memory(peak_memory_bytes, budgets.max_memory_mb):
            return "memory", reason
        if reason := over_latency(p95_ms, budgets.max_p95_ms):
            return "slow", reason
        is_retry = just_slow or _is_climbing_back(state, held, "slow")
        if is_retry and over_latency(p95_ms * RETRY_MARGIN, budgets.max_p95_ms):
            return "slow", f"takes {p95_ms:.3g} ms at p95, which is too close to a budget that it has missed before"
    return "passed", ""


def _is_climbing_back(state: State, held: ModelSet, missed: Verdict) -> bool:
    """Whether the device tries again a variant that had this verdict, while it runs another of the same release."""
    failed_before = any(each.verdict == missed and held.is_same(each.set) for each in state.blocks)
    return failed_before and state.active is not None and state.active.release == held.release


def should_report(state: State, held: ModelSet, verdict: Verdict) -> bool:
    """Whether a trial is worth a report. A device that keeps failing to climb back would outweigh its class."""
    return held.downloaded_bytes > 0 or not (verdict in BUDGET_MISSES and _is_climbing_back(state, held, verdict))


def last_failure(state: State, variant: SignedVariant, profile: Profile) -> Block | None:
    return block_on(state, variant.file, conditions(state, variant, profile))


def conditions(state: State, variant: SignedVariant, profile: Profile) -> str:
    """What a failed trial depended on. A block holds only while these stay the same."""
    return f"{runtime_stamp(variant, profile)},{budgets_text(state, profile)}"


def runtime_stamp(variant: SignedVariant, profile: Profile) -> str:
    return "".join(f"{each.name}-{each.version}" for each in profile.runtimes if each.name == variant.runtime)
