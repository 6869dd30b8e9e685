package dev.shrinkship.protocol

// Does a variant fit a device? Each function gives the reason why not, or null.

/** The ABIs that each runtime is built for. A runtime that is not listed here is skipped. */
private val ABIS = mapOf(
    "executorch" to setOf("arm64-v8a", "x86_64"),
    "onnxruntime" to setOf("arm64-v8a", "x86_64", "armeabi-v7a", "x86"),
)

internal fun cannotLoad(variant: SignedVariant, profile: Profile): String? {
    val runtime = profile.runtimes.find { it.name == variant.runtime }
    val abis = ABIS[variant.runtime]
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
