package dev.shrinkship.rules

import dev.shrinkship.protocol.DAY_S
import kotlin.math.pow

// When to check in again. No I/O.

private const val MIN_WAIT_S = 60

/** At least what the server asked, or a back-off if that is longer, and up to half as much again by [chance]. */
internal fun nextCheckS(askedS: Double, failedUpdates: Long, chance: Double): Double {
    val backOff = MIN_WAIT_S * 2.0.pow((failedUpdates - 1).coerceIn(0, 30).toInt())
    return minOf(maxOf(askedS, backOff), DAY_S) * (1 + chance / 2)
}
