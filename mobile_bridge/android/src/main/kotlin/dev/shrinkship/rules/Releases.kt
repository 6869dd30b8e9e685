package dev.shrinkship.rules

import dev.shrinkship.TrustException
import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.COHORTS
import dev.shrinkship.protocol.Manifest
import dev.shrinkship.protocol.Offer
import dev.shrinkship.protocol.OfferedRelease
import dev.shrinkship.protocol.Profile
import dev.shrinkship.protocol.overLatency

// Which releases of an offer a device looks into, and whether a manifest is the one that it asked for. No I/O.

internal fun cohort(secret: String, model: String, release: Long): Long =
    Blob.of("$secret/$model/$release".toByteArray()).sha256.take(8).toLong(16) % COHORTS

/**
 * The releases to look into, best first. [best] is the best set that the device could run now.
 *
 * A device moves below it only once it is withdrawn. It looks into its own release again unless it has the first
 * choice, and that is fast enough. Another manifest under the same number may be another server's release.
 */
internal fun wantedReleases(
    offer: Offer,
    state: State,
    model: String,
    profile: Profile,
    best: ModelSet?,
): List<OfferedRelease> {
    fun isWanted(offered: OfferedRelease) = when {
        offered.release in offer.withdrawn -> false
        best == null || !state.isAllowed(best) -> true
        offered.release != best.release -> offered.release > best.release
        offered.manifest != best.manifest -> true
        else -> isTooSlow(best, state, profile) || offered.choices.firstOrNull()?.variant != best.variant
    }
    val candidate = offer.candidate?.takeIf { cohort(state.secret, model, it.release) < offer.cohorts }
    return listOfNotNull(candidate, offer.stable).filter(::isWanted)
}

/** Refuses a manifest that is well signed, but is not the one that this app asked for. */
internal fun checkManifest(manifest: Manifest, model: String, contract: String, release: Long, minRelease: Long = 0) {
    val lowest = maxOf(minRelease, manifest.minRelease)
    val problem = when {
        manifest.model != model -> "the manifest is for the model '${manifest.model}', not '$model'"
        manifest.contractHash != contract ->
            "release ${manifest.release} has another contract than the one that this app pins"
        manifest.release != release ->
            "the manifest is for release ${manifest.release}, and was offered as release $release"
        release < lowest -> "release $release is below the publisher's min_release of $lowest"
        else -> return
    }
    throw TrustException(problem)
}

/** Whether to look for a faster variant of the same release. */
internal fun isTooSlow(held: ModelSet, state: State, profile: Profile): Boolean =
    held.slowDays >= MAX_SLOW_DAYS || overLatency(held.p95Ms, state.withBudgets(profile).maxP95Ms) != null
