package dev.shrinkship.protocol

import kotlin.math.log2

// What a device sends back: a few bucketed timings, and nothing that tells it from others like it.

internal const val SAMPLES = 16
internal const val OUTCOME_SAMPLES = 4
private const val PER_OCTAVE = 8
private const val BUCKETS = 28 * PER_OCTAVE // from one microsecond to four and a half minutes

internal fun bucketOf(ms: Double): Int {
    val micros = maxOf(ms * 1000, 1.0)
    // The octave comes from the exponent, since log2 here is a quotient that can fall short at a power of two.
    val octave = Math.getExponent(micros)
    return minOf(PER_OCTAVE * octave + (PER_OCTAVE * log2(Math.scalb(micros, -octave))).toInt(), BUCKETS - 1)
}

internal enum class Verdict {
    PASSED,
    SLOW,
    MEMORY,
    WRONG_OUTPUT,
    LOAD_FAILED,
    CRASHED,
    ;

    val isBudgetMiss get() = this == SLOW || this == MEMORY

    override fun toString() = name.lowercase()
}

/** What a report is about. */
internal data class Subject(val contract: String, val release: Long, val variant: String, val steppedDown: Boolean) {
    constructor(json: Json) : this(
        contract = json["contract"].sha256(),
        release = json["release"].count(),
        variant = json["variant"].name(),
        steppedDown = json.optional("stepped_down")?.flag() ?: false,
    )

    fun toJson() =
        mapOf("contract" to contract, "release" to release, "variant" to variant, "stepped_down" to steppedDown)

    /**
     * What both kinds of report start with. They have no day: that is the server's, as a device's clock may be
     * wrong.
     */
    fun report(kind: String, model: String, profile: String): Map<String, Any?> =
        mapOf("kind" to kind, "model" to model, "profile" to profile, "format" to FORMAT) + toJson()
}

/**
 * [p95] is a bucket, and is missing where the variant never ran. [downloadedBytes] is all that was fetched for it.
 * [repeat] says that the device has had this verdict on this release before, so that the guard counts it once.
 */
internal data class TrialReport(
    val model: String,
    val subject: Subject,
    val verdict: Verdict,
    val p95: Int?,
    val downloadedBytes: Long,
    val repeat: Boolean,
) {
    constructor(json: Json) : this(
        model = json["model"].name(),
        subject = Subject(json),
        verdict = json["verdict"].oneOf(Verdict.entries),
        p95 = json.nullable("p95")?.count(BUCKETS - 1L)?.toInt(),
        downloadedBytes = json.optional("downloaded_bytes")?.count() ?: 0,
        repeat = json.optional("repeat")?.flag() ?: false,
    )

    /** [profile] is the segment of the check-in, and is empty while the report waits in the journal. */
    fun toJson(profile: String = "") = subject.report("trial", model, profile) +
        mapOf("verdict" to "$verdict", "p95" to p95, "downloaded_bytes" to downloadedBytes, "repeat" to repeat)
}
