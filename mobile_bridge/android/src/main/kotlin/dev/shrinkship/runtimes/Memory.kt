package dev.shrinkship.runtimes

import dev.shrinkship.readProcFile

/**
 * The resident memory that the process gains from now on. Make it after the runtime has started and before the model
 * loads, and read it after the warm-up calls: the garbage of hundreds of timed calls is not the model's.
 */
internal class MemoryMeter(private val status: () -> String = { readProcFile("/proc/self/status") }) {
    private val before = status()

    fun addedBytes(): Long {
        val now = status()
        // The process's high-water mark is this model's only if it rose meanwhile.
        val peak = bytes(now, "VmHWM").takeIf { it > bytes(before, "VmHWM") } ?: bytes(now, "VmRSS")
        return maxOf(peak - bytes(before, "VmRSS"), 0)
    }

    private fun bytes(status: String, field: String): Long =
        1024 * (status.substringAfter("$field:", "").substringBefore("kB").trim().toLongOrNull() ?: 0)
}
