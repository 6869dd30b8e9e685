package dev.shrinkship.rules

import dev.shrinkship.protocol.FORMAT
import dev.shrinkship.protocol.Json
import dev.shrinkship.protocol.OUTCOME_SAMPLES
import dev.shrinkship.protocol.SAMPLES
import dev.shrinkship.protocol.Subject
import dev.shrinkship.protocol.TrialReport
import dev.shrinkship.protocol.bucketOf
import kotlin.random.Random

// `reports.json`: the samples and trial outcomes that wait to be sent. No I/O.

private const val MAX_WAITING = 16
private const val BUFFERED = 1024

/** Each value is an independent, uniform draw from the same [count] events. */
internal data class Draws(val count: Long = 0, val values: List<Double> = emptyList()) {
    constructor(json: Json) :
        this(json.optional("count")?.count() ?: 0, json.optional("values")?.list { it.number() }.orEmpty())

    fun above(limit: Double?): Int = values.count { limit != null && it > limit }

    fun merge(other: Draws): Draws {
        if (count == 0L || values.size != other.values.size) return if (other.count > 0) other else this
        val total = count + other.count
        return Draws(total, values.zip(other.values) { mine, its -> if (Random.nextLong(total) < count) mine else its })
    }

    fun toJson() = mapOf("count" to count, "values" to values)
}

/** One variant's use since [day], by the device's clock. */
internal data class Usage(
    val subject: Subject,
    val day: Long,
    val timesMs: Draws = Draws(),
    val outcomes: Map<String, Draws> = emptyMap(),
) {
    constructor(json: Json) : this(
        subject = Subject(json["subject"]),
        day = json["day"].long(),
        timesMs = json.optional("times_ms")?.let(::Draws) ?: Draws(),
        outcomes = json.optional("outcomes")?.byName { Draws(it) }.orEmpty(),
    )

    fun merge(other: Usage) = copy(
        timesMs = timesMs.merge(other.timesMs),
        outcomes = outcomes + other.outcomes.mapValues { (name, draws) -> outcomes[name]?.merge(draws) ?: draws },
    )

    fun toJson() = mapOf(
        "subject" to subject.toJson(),
        "day" to day,
        "times_ms" to timesMs.toJson(),
        "outcomes" to outcomes.mapValues { it.value.toJson() },
    )
}

/** [reportedDay] is the last day on which usage was sent. */
internal data class Journal(
    val trials: List<TrialReport> = emptyList(),
    val usage: List<Usage> = emptyList(),
    val reportedDay: Long? = null,
) {
    constructor(json: Json) : this(
        trials = json.optional("trials")?.list { TrialReport(it) }.orEmpty(),
        usage = json.optional("usage")?.list { Usage(it) }.orEmpty(),
        reportedDay = json.nullable("reported_day")?.long(),
    )

    fun withTrial(trial: TrialReport) = copy(trials = (trials + trial).takeLast(MAX_WAITING))

    /** A variant has one running total, so that it gets at most one report a day however many processes use it. */
    fun withUsage(more: Usage, today: Long): Journal {
        val earlier = usage.find { it.subject == more.subject }
        val total = earlier?.merge(more) ?: if (reportedDay == today) more.copy(day = today) else more
        return copy(usage = (usage.filter { it !== earlier } + total).takeLast(MAX_WAITING))
    }

    /** Puts back what the server did not take. Newer use joins its variant's total, which stays one report. */
    fun withUnsent(unsent: Journal): Journal {
        val totals = unsent.usage.map { old -> usage.find { it.subject == old.subject }?.let(old::merge) ?: old }
        val others = usage.filter { new -> totals.none { it.subject == new.subject } }
        return copy(
            trials = (unsent.trials + trials).takeLast(MAX_WAITING),
            usage = (totals + others).takeLast(MAX_WAITING),
        )
    }

    /** Takes out the usage that began on another day than today. */
    fun closeDays(today: Long): Pair<Journal, List<Usage>> {
        val (open, closed) = usage.partition { it.day == today }
        if (closed.isEmpty()) return this to closed
        return copy(usage = open, reportedDay = today) to closed.filter { it.timesMs.values.size == SAMPLES }
    }

    fun toJson() = mapOf(
        "trials" to trials.map { it.toJson() },
        "usage" to usage.map(Usage::toJson),
        "reported_day" to reportedDay,
        "format" to FORMAT,
    )
}

/** Samples a loaded model's calls in fixed memory. Not thread-safe. */
internal class Meter(subject: Subject, day: Long) {
    private var usage = Usage(subject, day)
    private val timesMs = DoubleArray(BUFFERED)
    private var buffered = 0

    fun addCall(ms: Double) {
        timesMs[buffered++] = ms
        if (buffered == BUFFERED) usage()
    }

    fun addOutcome(name: String, value: Boolean) {
        val draws = Draws(1, List(OUTCOME_SAMPLES) { if (value) 1.0 else 0.0 })
        usage = usage.merge(Usage(usage.subject, usage.day, outcomes = mapOf(name to draws)))
    }

    fun usage(): Usage {
        if (buffered > 0) {
            val drawn = Draws(buffered.toLong(), List(SAMPLES) { timesMs[Random.nextInt(buffered)] })
            usage = usage.copy(timesMs = usage.timesMs.merge(drawn))
            buffered = 0
        }
        return usage
    }
}

internal fun subjectOf(held: ModelSet) = Subject(held.contract, held.release, held.variant, held.steppedDown != null)

/** One day's use. An outcome's number is how many of its draws were true. */
internal fun usageReport(usage: Usage, model: String, profile: String, maxP95Ms: Double?): Map<String, Any?> =
    usage.subject.report("usage", model, profile) + mapOf(
        "samples" to usage.timesMs.values.map(::bucketOf).sorted(),
        "over_budget" to usage.timesMs.above(maxP95Ms),
        "outcomes" to usage.outcomes.toSortedMap().mapValues { it.value.values.sum().toInt() },
    )
