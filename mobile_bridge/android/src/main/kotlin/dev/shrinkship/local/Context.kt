package dev.shrinkship.local

import dev.shrinkship.BridgeOptions
import dev.shrinkship.protocol.DAY_S
import dev.shrinkship.protocol.DeviceConfig
import dev.shrinkship.protocol.Profile
import dev.shrinkship.protocol.SignedVariant
import dev.shrinkship.rules.State
import kotlin.math.floor

/**
 * What the bridge's parts share for one model: the app's options, the cache, the device and the clock.
 * [now] gives the seconds since 1970, which may be wrong.
 */
internal class ModelContext(
    val model: String,
    val contract: String,
    val config: DeviceConfig,
    val options: BridgeOptions,
    val cache: Cache,
    val device: Device,
    val platform: Platform,
    val now: () -> Double,
    private val maxMemoryMb: Double?,
    private val maxP95Ms: Double?,
) {
    fun today(): Long = floor(now() / DAY_S).toLong()

    /** The whole profile, with the app's budgets. */
    fun profile(): Profile = budgeted(device.profile())

    /** Enough of the profile to judge one variant. It needs no speed probe, and starts no other runtime. */
    fun profileFor(variant: SignedVariant): Profile = budgeted(device.profileForLoading(variant.runtime))

    fun latencyBudget(state: State): Double? = maxP95Ms ?: state.maxP95Ms

    private fun budgeted(profile: Profile) = profile.copy(maxMemoryMb = maxMemoryMb, maxP95Ms = maxP95Ms)
}
