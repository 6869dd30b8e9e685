"""Which variants of a release a device tries, in what order, and whether a trial passed. No I/O.

A `profile` here carries the app's own budgets, exactly as given.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shrinkship_bridge.decisions import outgrown
from shrinkship_bridge.errors import TrustError
from shrinkship_bridge.fit import cannot_load, over_latency, over_memory
from shrinkship_bridge.manifest import Manifest, SignedVariant
from shrinkship_bridge.offer import Choice
from shrinkship_bridge.profile import Profile
from shrinkship_bridge.report import Verdict
from shrinkship_bridge.state import Block, ModelSet, State, block_on, needs_consent, with_budgets


@dataclass(frozen=True)
class Shortlist:
    """`tries` are in order. `consent` is the embedding space of the best variant that waits for the app's consent."""

    tries: list[tuple[Choice, SignedVariant]] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)
    consent: str | None = None


def shortlist(
    choices: Sequence[Choice], manifest: Manifest, state: State, profile: Profile, held: ModelSet | None, now: float
) -> Shortlist:
    """The offered variants that would be better than `held`, the device's own variant of this release."""
    variants = {each.name: each for each in manifest.variants}
    by_name = {each.variant: each for each in choices}
    if unknown := sorted(by_name.keys() - variants.keys()):
        raise TrustError(f"the offer names the variant {unknown[0]!r}, which the publisher did not sign")

    def failures(name: str) -> int:
        block = last_failure(state, variants[name], profile)
        return block.failures if block else 0

    names = sorted(by_name, key=failures)
    if held and held.variant in variants and outgrown(held, state, profile):
        names = [name for name in names if variants[name].p95_ms < variants[held.variant].p95_ms]
    elif held and held.variant in names:
        names = names[: names.index(held.variant)]
    rejected = {name: why for name in names if (why := objection(state, manifest, variants[name], profile, now))}
    usable = [variants[name] for name in names if name not in rejected]
    return Shortlist(
        [(by_name[each.name], each) for each in usable if not needs_consent(state, each)],
        rejected,
        next((each.space for each in usable if needs_consent(state, each)), None),
    )


def objection(state: State, manifest: Manifest, variant: SignedVariant, profile: Profile, now: float) -> str | None:
    """Why the variant is not worth a trial on this device, if there is a reason."""
    if variant.metric < manifest.lowest_floor:
        return f"scores {variant.metric:.4g}, under the lowest floor of {manifest.lowest_floor:.4g}"
    if reason := over_memory(variant.peak_memory_bytes, profile.max_memory_mb) or cannot_load(variant, profile):
        return reason
    block = last_failure(state, variant, profile)
    return block.reason if block and block.period.left(now) else None


def judge_trial(
    held: ModelSet, state: State, profile: Profile, right_output: bool, peak_memory_bytes: int, p95_ms: float
) -> tuple[Verdict, str]:
    """The verdict on a trial that ran to its end, and the reason for a failure."""
    if not right_output:
        return "wrong_output", "gave another output for the trial's sample than the signed one"
    # A set that has served here is not taken away for one slow trial. The next update looks for a faster one.
    if not held.passed_on:
        budgets = with_budgets(state, profile)
        if reason := over_memory(peak_memory_bytes, budgets.max_memory_mb):
            return "memory", reason
        if reason := over_latency(p95_ms, budgets.max_p95_ms):
            return "slow", reason
    return "passed", ""


def last_failure(state: State, variant: SignedVariant, profile: Profile) -> Block | None:
    return block_on(state, variant.file, conditions(state, variant, profile))


def conditions(state: State, variant: SignedVariant, profile: Profile) -> str:
    """What a failed trial depended on. A block holds only while these stay the same."""
    budgets = with_budgets(state, profile)
    return f"{runtime_of(variant, profile)},mb={budgets.max_memory_mb or 0:g},ms={budgets.max_p95_ms or 0:g}"


def runtime_of(variant: SignedVariant, profile: Profile) -> str:
    return "".join(f"{each.name}-{each.version}" for each in profile.runtimes if each.name == variant.runtime)
