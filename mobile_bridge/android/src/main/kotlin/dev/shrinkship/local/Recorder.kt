package dev.shrinkship.local

import dev.shrinkship.millisecondsSince
import dev.shrinkship.orNull
import dev.shrinkship.protocol.SAMPLES
import dev.shrinkship.rules.Meter
import dev.shrinkship.rules.ModelSet
import dev.shrinkship.rules.Usage
import dev.shrinkship.rules.afterUse
import dev.shrinkship.rules.subjectOf
import java.util.concurrent.Future
import java.util.concurrent.ScheduledThreadPoolExecutor
import java.util.concurrent.TimeUnit

// Android freezes an app ten seconds after it leaves the screen, so a short visit has to be saved before that.
private const val FIRST_SAVE_S = 5L
private const val LATER_SAVE_S = 60L
private const val SLOWDOWN_CHECK_MS = 1000

/** Its one thread lives only while a save is due. */
private val timer = ScheduledThreadPoolExecutor(0).apply {
    setThreadFactory { Thread(it, "shrinkship-samples").apply { isDaemon = true } }
    removeOnCancelPolicy = true
    setKeepAliveTime(1, TimeUnit.SECONDS)
}

/**
 * Samples a model's calls and outcomes, and saves them. Android ends a process without notice, so that happens on a
 * timer too: soon after the day's first call, and then each minute while calls go on. A call never waits for the disk.
 */
internal class Recorder(private val context: ModelContext) {
    private val saving = Any()
    private var meter: Meter? = null
    private var due: Future<*>? = null
    private var lastDay: Long? = null
    private var askedAt: Long? = null

    @Volatile
    private var isReported = false

    /** Whether the system slowed the process at any of the meter's calls. They then say nothing against the model. */
    private var wasSlowed = false

    @Synchronized
    fun addCall(held: ModelSet, ms: Double) {
        meterFor(held).addCall(ms)
        if (askedAt?.let { millisecondsSince(it) < SLOWDOWN_CHECK_MS } == true) return
        askedAt = System.nanoTime()
        wasSlowed = wasSlowed || context.platform.slowedBy() != null
    }

    @Synchronized
    fun addOutcome(held: ModelSet, name: String, value: Boolean) = meterFor(held).addOutcome(name, value)

    /** Must be called before another set is loaded. The state learns of slow calls, whether or not the app reports. */
    fun save(): Unit = synchronized(saving) {
        val (usage, slowed) = take() ?: return
        val cache = context.cache
        val budget = context.latencyBudget(cache.state())
        orNull {
            if (budget != null && !slowed) {
                val calls = usage.timesMs.count
                val slow = calls.toDouble() * usage.timesMs.above(budget) / SAMPLES
                cache.edit { it.afterUse(usage.subject.release, usage.subject.variant, usage.day, calls, slow) }
            }
            if (isReported) {
                cache.editing { cache.save(cache.journal().withUsage(usage, context.today())) }
            }
        }
    }

    @Synchronized
    private fun take(): Pair<Usage, Boolean>? {
        due?.cancel(false)
        return meter?.let { it.usage() to wasSlowed }.also { meter = null }
    }

    private fun meterFor(held: ModelSet): Meter = meter ?: context.today().let { today ->
        due = timer.schedule(::save, if (today == lastDay) LATER_SAVE_S else FIRST_SAVE_S, TimeUnit.SECONDS)
        lastDay = today
        askedAt = null
        wasSlowed = false
        isReported = context.options.reporting && !held.foreign
        Meter(subjectOf(held), today).also { meter = it }
    }
}
