package dev.shrinkship.rules

import dev.shrinkship.TrustException
import dev.shrinkship.protocol.Choice
import dev.shrinkship.protocol.Manifest
import dev.shrinkship.protocol.Profile
import dev.shrinkship.protocol.SignedVariant
import dev.shrinkship.protocol.Verdict
import dev.shrinkship.protocol.cannotLoad
import dev.shrinkship.protocol.overLatency
import dev.shrinkship.protocol.overMemory
import dev.shrinkship.protocol.spelled

// Which variants of a release a device tries, in what order, and whether a trial passed. No I/O.
// A profile here carries the app's own budgets, exactly as given.

// A repeated trial must pass by this factor, or a variant just over its budget would sooner or later pass by luck.
private const val RETRY_MARGIN = 1.05

/** [tries] are in order, and so are those [awaitingConsent] to their embedding space. */
internal class Shortlist(
    val tries: List<Pair<Choice, SignedVariant>>,
    val awaitingConsent: List<Pair<Choice, SignedVariant>>,
    val rejected: Map<String, String>,
)

/** The offered variants that would be better than [held], the device's own variant of this release. */
internal fun shortlist(
    choices: List<Choice>,
    manifest: Manifest,
    state: State,
    profile: Profile,
    held: ModelSet?,
    now: Double,
): Shortlist {
    val variants = manifest.variants.associateBy { it.name }
    val byName = choices.associateBy { it.variant }
    val ranked = byName.keys.map {
        variants[it] ?: throw TrustException("the offer names the variant '$it', which the publisher did not sign")
    }
    val own = held?.let { variants[it.variant] }
    val better = if (own == null) ranked else betterThan(held, own, ranked, state, profile, now)
    val rejected =
        better.mapNotNull { each -> whyNotTry(state, manifest, each, profile, now)?.let { each.name to it } }.toMap()
    val (waiting, usable) = better.filter { it.name !in rejected }
        .sortedBy { lastFailure(state, it, profile)?.failures ?: 0 }
        .map { byName.getValue(it.name) to it }
        .partition { state.needsConsent(it.second) }
    return Shortlist(usable, waiting, rejected)
}

/**
 * A new tier or budget makes a device follow the ranking. Otherwise the ranking only ever moves it to a higher metric:
 * what passed on this device is not given up because others like it were slow.
 */
private fun betterThan(
    held: ModelSet,
    own: SignedVariant,
    ranked: List<SignedVariant>,
    state: State,
    profile: Profile,
    now: Double,
): List<SignedVariant> {
    val ahead = ranked.takeWhile { it !== own }
    val better = when {
        isTooSlow(held, state, profile) -> ranked.filter { it.p95Ms < own.p95Ms }
        held.selectedFor != state.selectionTerms(profile) -> ahead
        held.hasPassed && held.stay.left(now) == 0.0 -> ahead.filter { it.metric > own.metric }
        else -> emptyList()
    }
    return better.filter { lastFailure(state, it, profile)?.mayPassLater ?: true }
}

/** Why the variant is not worth a trial on this device, if there is a reason. */
internal fun whyNotTry(
    state: State,
    manifest: Manifest,
    variant: SignedVariant,
    profile: Profile,
    now: Double,
): String? = whyUnfit(manifest, variant, profile)
    ?: lastFailure(state, variant, profile)?.takeIf { it.period.left(now) > 0 }?.reason

/** Why the variant cannot run here whatever a trial would find, if there is a reason. */
internal fun whyUnfit(manifest: Manifest, variant: SignedVariant, profile: Profile): String? {
    if (variant.metric < manifest.lowestFloor) {
        return "scores ${variant.metric.spelled(4)}, under the lowest floor of ${manifest.lowestFloor.spelled(4)}"
    }
    return overMemory(variant.peakMemoryBytes, profile.maxMemoryMb) ?: cannotLoad(variant, profile)
}

/**
 * The verdict on a trial that ran to its end, and the reason for a failure.
 *
 * [justSlow] says that it repeats a trial that missed the latency budget a moment ago.
 */
internal fun judgeTrial(
    held: ModelSet,
    state: State,
    profile: Profile,
    rightOutput: Boolean,
    peakMemoryBytes: Long,
    p95Ms: Double,
    justSlow: Boolean,
): Pair<Verdict, String> {
    if (!rightOutput) return Verdict.WRONG_OUTPUT to "gave another output for the trial's sample than the signed one"
    // A set that has served here is not taken away for one slow trial. The next update looks for a faster one.
    if (!held.hasPassed) {
        val budgets = state.withBudgets(profile)
        overMemory(peakMemoryBytes, budgets.maxMemoryMb)?.let { return Verdict.MEMORY to it }
        overLatency(p95Ms, budgets.maxP95Ms)?.let { return Verdict.SLOW to it }
        val isRetry = justSlow || isClimbingBack(state, held, Verdict.SLOW)
        if (isRetry && overLatency(p95Ms * RETRY_MARGIN, budgets.maxP95Ms) != null) {
            val why = "which is too close to a budget that it has missed before"
            return Verdict.SLOW to "takes ${p95Ms.spelled(3)} ms at p95, $why"
        }
    }
    return Verdict.PASSED to ""
}

/** Whether the device tries again a variant that had this verdict, while it runs another of the same release. */
private fun isClimbingBack(state: State, held: ModelSet, missed: Verdict) =
    state.active?.release == held.release && state.blocks.any { it.verdict == missed && held.isSame(it.set) }

/** Whether to report a trial. A device that retries one variant and keeps missing a budget would skew the sums. */
internal fun shouldReport(state: State, held: ModelSet, verdict: Verdict) =
    held.downloadedBytes > 0 || !(verdict.isBudgetMiss && isClimbingBack(state, held, verdict))

internal fun lastFailure(state: State, variant: SignedVariant, profile: Profile): Block? =
    state.blockOn(variant.file, conditions(state, variant, profile))

/** What a failed trial depended on. A block holds only while these stay the same. */
internal fun conditions(state: State, variant: SignedVariant, profile: Profile): String =
    "${runtimeStamp(variant, profile)},${state.budgetsText(profile)}"

internal fun runtimeStamp(variant: SignedVariant, profile: Profile): String =
    profile.runtimes.filter { it.name == variant.runtime }.joinToString("") { "${it.name}-${it.version}" }
