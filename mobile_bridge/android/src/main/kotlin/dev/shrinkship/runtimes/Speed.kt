package dev.shrinkship.runtimes

import java.util.zip.Deflater
import kotlin.math.log2

// A phone's core takes tens of milliseconds of work to reach its full clock, so the probe goes on for this long.
private const val PROBE_NS = 200_000_000
private const val MIN_RUNS = 7

// Plain zlib, which timed the variants, makes 37,825 bytes of the probe. Chromium's fork, which newer Android has,
// makes 35,449 when it hashes four bytes at a time, and then scores this much higher on the same core.
private const val FORK_MAX_BYTES = 36_600
private const val FORK_SPEED_BIAS = 1.25

/**
 * Twice the binary logarithm of the megabytes that one core deflates in a second. A profile's speed class is this,
 * rounded. Only native code is timed, so it does not matter whether ART interprets or compiles the rest.
 */
internal fun measureSpeed(): Double {
    val data = speedProbe()
    val out = ByteArray(data.size)
    val first = System.nanoTime()
    var best = Long.MAX_VALUE
    var runs = 0
    var deflated: Int
    do {
        val started = System.nanoTime()
        val deflater = Deflater(6)
        deflater.setInput(data)
        deflater.finish()
        while (!deflater.finished()) deflater.deflate(out)
        deflated = deflater.totalOut
        deflater.end()
        best = minOf(best, System.nanoTime() - started)
    } while (++runs < MIN_RUNS || System.nanoTime() - first < PROBE_NS)
    return speedOf(data.size * 1e3 / best, deflated)
}

internal fun speedOf(megabytesPerS: Double, deflatedBytes: Int): Double =
    2 * log2(megabytesPerS) - if (deflatedBytes < FORK_MAX_BYTES) FORK_SPEED_BIAS else 0.0

/** The bytes that the Python bridge deflates. */
internal fun speedProbe(): ByteArray = ByteArray(65_536) {
    var bits = (it xor (it ushr 16)) * 0x85EBCA6B.toInt()
    bits = (bits xor (bits ushr 13)) * 0xC2B2AE35.toInt()
    (bits ushr 28).toByte()
}
