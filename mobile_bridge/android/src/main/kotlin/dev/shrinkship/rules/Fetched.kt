package dev.shrinkship.rules

import dev.shrinkship.protocol.FORMAT
import dev.shrinkship.protocol.Json

/**
 * `fetched.json`: the downloaded bytes that no trial report has counted yet. No I/O.
 *
 * [whole] counts the files that arrived in full, and [cut] the rest.
 */
internal data class Fetched(val whole: Long = 0, val cut: Long = 0) {
    constructor(json: Json) : this(json.optional("whole")?.count() ?: 0, json.optional("cut")?.count() ?: 0)

    /** [completed] is the size of the file that the [received] bytes ended, if they did. */
    fun after(received: Long, completed: Long) = Fetched(whole + completed, maxOf(cut + received - completed, 0))

    /** The total to report. [cut] is rounded up to a power of two, as its exact value could identify a device. */
    val reported: Long get() = whole + if (cut > 1) (cut - 1).takeHighestOneBit() * 2 else cut

    fun toJson() = mapOf("whole" to whole, "cut" to cut, "format" to FORMAT)
}
