package dev.shrinkship.update

import dev.shrinkship.DeferredException
import dev.shrinkship.NetworkException
import dev.shrinkship.local.ModelContext
import dev.shrinkship.orNull
import dev.shrinkship.protocol.FORMAT
import dev.shrinkship.protocol.Json
import dev.shrinkship.rules.Journal
import dev.shrinkship.rules.usageReport

// Turns the journal into reports, of which each counts at most once. A `profile` here is the check-in's URL segment.

private val NOT_TAKEN = setOf(408, 429, 503)

/** Whether the server certainly did not take the reports. They have no identifier, so it would count a repeat. */
internal fun maySendAgain(sent: Boolean, status: Int?): Boolean = !sent || status in NOT_TAKEN

internal fun sendTrials(context: ModelContext, transport: Transport, profile: String) =
    send(context, transport, profile) { it.copy(trials = emptyList()) to Journal(trials = it.trials) }

/** Reports the days that are over. */
internal fun sendUsage(context: ModelContext, transport: Transport, profile: String) =
    send(context, transport, profile) { journal ->
        val (rest, closed) = journal.closeDays(context.today())
        rest to Journal(usage = closed)
    }

/** Reports leave the journal before they are sent, so a process that is killed cannot send one twice. */
private fun send(
    context: ModelContext,
    transport: Transport,
    profile: String,
    takeOut: (Journal) -> Pair<Journal, Journal>,
) {
    if (!context.options.reporting || transport.postFailed) return
    val cache = context.cache
    val taken = orNull { cache.editing { takeOut(cache.journal()).also { cache.save(it.first) }.second } } ?: return
    val budget = context.latencyBudget(cache.state())
    val reports = taken.trials.map { it.toJson(profile) } +
        taken.usage.map { usageReport(it, context.model, profile, budget) }
    if (reports.isNotEmpty() && post(context, transport, reports)) {
        orNull { cache.editing { cache.save(cache.journal().withUnsent(taken)) } }
    }
}

/** Returns whether the reports are to be sent again. */
private fun post(context: ModelContext, transport: Transport, reports: List<Map<String, Any?>>): Boolean {
    val body = mapOf("app_key" to context.config.appKey, "reports" to reports, "all_bytes" to true, "format" to FORMAT)
    var sent = false
    return try {
        transport.post("${context.config.server}/v1/reports", Json.encode(body)) { sent = true }
        false
    } catch (error: NetworkException) {
        maySendAgain(sent, error.status)
    } catch (_: DeferredException) {
        maySendAgain(sent, null)
    }
}
