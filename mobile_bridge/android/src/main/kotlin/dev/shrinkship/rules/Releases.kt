package dev.shrinkship.rules

import dev.shrinkship.TrustException
import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.COHORTS
import dev.shrinkship.protocol.Manifest
import dev.shrinkship.protocol.Offer
import dev.shrinkship.protocol.OfferedPatch
import dev.shrinkship.protocol.OfferedRelease
import dev.shrinkship.protocol.Profile
import dev.shrinkship.protocol.overLatency
import java.util.PriorityQueue
import kotlin.math.pow

// What a device makes of an offer: which release, by which patches, and when to ask again. No I/O.

private const val MIN_WAIT_S = 60
private const val PATCH_OVERHEAD = 4096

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
        best == null || !state.inGoodStanding(best) -> true
        offered.release != best.release -> offered.release > best.release
        offered.manifest != best.manifest -> true
        else -> outgrown(best, state, profile) || offered.choices.firstOrNull()?.variant != best.variant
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
internal fun outgrown(held: ModelSet, state: State, profile: Profile): Boolean =
    held.slowDays >= MAX_SLOW_DAYS || overLatency(held.p95Ms, state.withBudgets(profile).maxP95Ms) != null

/** A way from the file [from] to the target: the patch at [index], and then [rest]. */
private class Route(val cost: Long, val from: String, val index: Int, val rest: Route?) : Comparable<Route> {
    override fun compareTo(other: Route) = compareValuesBy(this, other, { it.cost }, { it.from }, { it.index })
}

/**
 * The patches with the fewest bytes that lead from a held file, or from nothing, to [target].
 *
 * Only the target's size is signed, so it bounds every step and the whole download.
 */
internal fun cheapestChain(patches: List<OfferedPatch>, held: Set<String>, target: Blob): List<OfferedPatch>? {
    val limit = 2 * target.size + PATCH_OVERHEAD
    val leadingTo = patches.withIndex()
        .filter { (_, patch) ->
            patch.target.size <= limit && (patch.target.sha256 != target.sha256 || patch.target == target)
        }
        .groupByTo(HashMap()) { it.value.target.sha256 }
    val queue = PriorityQueue<Route>()
    queue += Route(0, target.sha256, -1, null)
    while (true) {
        val route = queue.poll()?.takeIf { it.cost <= limit } ?: return null
        if (route.from in held || route.from == Blob.EMPTY.sha256) {
            return generateSequence(route) { it.rest }.filter { it.rest != null }.map { patches[it.index] }.toList()
        }
        for ((index, patch) in leadingTo.remove(route.from).orEmpty()) {
            queue += Route(route.cost + patch.file.size, patch.base, index, route)
        }
    }
}

/** At least what the server asked, or a back-off if that is longer, and up to half as much again by [chance]. */
internal fun nextCheckS(askedS: Double, failedUpdates: Long, chance: Double): Double {
    val backOff = MIN_WAIT_S * 2.0.pow((failedUpdates - 1).coerceIn(0, 30).toInt())
    return minOf(maxOf(askedS, backOff), DAY_S) * (1 + chance / 2)
}
