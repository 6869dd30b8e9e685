package dev.shrinkship.rules

import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.Patch
import java.util.PriorityQueue

// Which patches lead to a file in the fewest bytes. No I/O.

private const val PATCH_OVERHEAD = 4096

/** A way from the file [from] to the target: the patch at [index], and then [rest]. */
private class Route(val cost: Long, val from: String, val index: Int, val rest: Route?) : Comparable<Route> {
    override fun compareTo(other: Route) = compareValuesBy(this, other, { it.cost }, { it.from }, { it.index })
}

/**
 * The patches with the fewest bytes that lead from a held file, or from nothing, to [target].
 *
 * Only the target's size is signed, so it bounds every step and the whole download.
 */
internal fun cheapestChain(patches: List<Patch>, held: Set<String>, target: Blob): List<Patch>? {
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
