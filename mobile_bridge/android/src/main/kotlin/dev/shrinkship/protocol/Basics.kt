package dev.shrinkship.protocol

import java.io.File
import java.math.BigDecimal
import java.math.MathContext
import java.math.RoundingMode
import java.security.MessageDigest
import kotlin.math.abs

internal const val FORMAT = 1
internal const val MB = 1_000_000
internal const val DAY_S = 86_400.0
internal const val CHUNK = 65_536

/** A file, known by its content. */
internal data class Blob(val sha256: String, val size: Long) {
    constructor(json: Json) : this(json["sha256"].sha256(), json["size"].count())

    fun toJson() = mapOf("sha256" to sha256, "size" to size)

    companion object {
        val EMPTY = of(ByteArray(0))

        fun of(data: ByteArray) =
            Blob(MessageDigest.getInstance("SHA-256").digest(data).hexDigits(), data.size.toLong())

        fun of(file: File): Blob {
            val digest = MessageDigest.getInstance("SHA-256")
            var size = 0L
            file.forEachBlock(CHUNK) { block, count ->
                digest.update(block, 0, count)
                size += count
            }
            return Blob(digest.digest().hexDigits(), size)
        }
    }
}

/** A number as C's `%g` spells it, whatever the locale. Profiles and the state file depend on this spelling. */
internal fun Double.spelled(digits: Int = 6): String {
    if (isNaN()) return "nan"
    if (isInfinite()) return if (this > 0) "inf" else "-inf"
    if (this == 0.0) return "0"
    val rounded = BigDecimal(this).round(MathContext(digits, RoundingMode.HALF_EVEN)).stripTrailingZeros()
    val exponent = rounded.precision() - rounded.scale() - 1
    if (exponent in -4 until digits) return rounded.toPlainString()
    val sign = if (exponent < 0) "-" else "+"
    return "${rounded.movePointLeft(exponent).toPlainString()}e$sign${abs(exponent).toString().padStart(2, '0')}"
}

internal fun megabytes(bytes: Long): String = "${(bytes.toDouble() / MB).spelled(3)} MB"

internal fun ByteArray.hexDigits(): String = joinToString("") { (it.toInt() and 0xFF or 0x100).toString(16).drop(1) }
