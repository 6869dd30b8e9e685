package dev.shrinkship

// Which variants of a release a device tries, in what order, and whether a trial passed. No I/O.
// A profile here carries the app's own budgets, exactly as given.

/** [tries] are in order. [consent] is the embedding space of the best variant that waits for the app's consent. */
internal class Shortlist(
    val tries: List<Pair<Choice, SignedVariant>>,
    val rejected: Map<String, String>,
    val consent: String?,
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
    val ranked = byName.keys
        .map {
            variants[it] ?: throw TrustException("the offer names the variant '$it', which the publisher did not sign")
        }
        .sortedBy { lastFailure(state, it, profile)?.failures ?: 0 }
    val own = held?.let { variants[it.variant] }
    val better = when {
        own != null && outgrown(held, state, profile) -> ranked.filter { it.p95Ms < own.p95Ms }
        else -> ranked.takeWhile { it !== own }
    }
    val rejected =
        better.mapNotNull { each -> objection(state, manifest, each, profile, now)?.let { each.name to it } }.toMap()
    val (waiting, usable) = better.filter { it.name !in rejected }.partition(state::needsConsent)
    return Shortlist(usable.map { byName.getValue(it.name) to it }, rejected, waiting.firstOrNull()?.space)
}

/** Why the variant is not worth a trial on this device, if there is a reason. */
internal fun objection(
    state: State,
    manifest: Manifest,
    variant: SignedVariant,
    profile: Profile,
    now: Double,
): String? {
    if (variant.metric < manifest.lowestFloor) {
        return "scores ${variant.metric.spelled(4)}, under the lowest floor of ${manifest.lowestFloor.spelled(4)}"
    }
    return overMemory(variant.peakMemoryBytes, profile.maxMemoryMb)
        ?: cannotLoad(variant, profile)
        ?: lastFailure(state, variant, profile)?.takeIf { it.period.left(now) > 0 }?.reason
}

/** The verdict on a trial that ran to its end, and the reason for a failure. */
internal fun judgeTrial(
    held: ModelSet,
    state: State,
    profile: Profile,
    rightOutput: Boolean,
    peakMemoryBytes: Long,
    p95Ms: Double,
): Pair<Verdict, String> {
    if (!rightOutput) return Verdict.WRONG_OUTPUT to "gave another output for the trial's sample than the signed one"
    // A set that has served here is not taken away for one slow trial. The next update looks for a faster one.
    if (!held.hasPassed) {
        val budgets = state.withBudgets(profile)
        overMemory(peakMemoryBytes, budgets.maxMemoryMb)?.let { return Verdict.MEMORY to it }
        overLatency(p95Ms, budgets.maxP95Ms)?.let { return Verdict.SLOW to it }
    }
    return Verdict.PASSED to ""
}

internal fun lastFailure(state: State, variant: SignedVariant, profile: Profile): Block? =
    state.blockOn(variant.file, conditions(state, variant, profile))

/** What a failed trial depended on. A block holds only while these stay the same. */
internal fun conditions(
    state: State,
    variant: SignedVariant,
    profile: Profile,
): String = with(state.withBudgets(profile)) {
    "${runtimeOf(variant, profile)},mb=${(maxMemoryMb ?: 0.0).spelled()},ms=${(maxP95Ms ?: 0.0).spelled()}"
}

internal fun runtimeOf(variant: SignedVariant, profile: Profile): String =
    profile.runtimes.filter { it.name == variant.runtime }.joinToString("") { "${it.name}-${it.version}" }
