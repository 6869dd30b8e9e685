package dev.shrinkship

import java.util.zip.Deflater
import kotlin.math.log2

/** Twice the binary logarithm of the megabytes deflated in a second. A profile's speed class is this, rounded. */
internal fun measureSpeed(): Double {
    val data = ByteArray(65_536) {
        var bits = (it xor (it ushr 16)) * 0x85EBCA6B.toInt()
        bits = (bits xor (bits ushr 13)) * 0xC2B2AE35.toInt()
        (bits ushr 28).toByte()
    }
    val out = ByteArray(data.size)
    var best = Long.MAX_VALUE
    repeat(7) {
        val started = System.nanoTime()
        Deflater(6).apply {
            setInput(data)
            finish()
            while (!finished()) deflate(out)
            end()
        }
        best = minOf(best, System.nanoTime() - started)
    }
    return 2 * log2(data.size * 1e3 / best)
}
