package dev.shrinkship.protocol

// Does a variant fit a device? Each function gives the reason why not, or null.

internal fun cannotLoad(variant: SignedVariant, profile: Profile): String? {
    val runtime = profile.runtimes.find { it.name == variant.runtime }
    val abis = RUNTIMES[variant.runtime]?.abis
    if (runtime == null || abis == null) return "needs ${variant.runtime}, which the device lacks"
    val missing = (variant.backends - runtime.backends.toSet()).distinct().sorted()
    return when {
        profile.abi !in abis -> "needs ${variant.runtime}, which is not built for ${profile.abi}"
        (versionRank(runtime.version) ?: 0) < (versionRank(variant.runtimeVersion) ?: Int.MAX_VALUE) ->
            "needs ${variant.runtime} ${variant.runtimeVersion} or newer, and the device has ${runtime.version}"
        missing.isNotEmpty() -> "needs the ${missing.joinToString()} backend, which the device lacks"
        else -> null
    }
}

internal fun overMemory(peakBytes: Long, maxMemoryMb: Double?): String? {
    if (maxMemoryMb == null || peakBytes <= maxMemoryMb * MB) return null
    return "needs ${megabytes(peakBytes)} of memory, and the budget is ${maxMemoryMb.spelled()} MB"
}

internal fun overLatency(p95Ms: Double, maxP95Ms: Double?): String? {
    if (maxP95Ms == null || p95Ms <= maxP95Ms) return null
    return "takes ${p95Ms.spelled(3)} ms at p95, and the budget is ${maxP95Ms.spelled()} ms"
}
