package dev.shrinkship.update

import dev.shrinkship.NetworkException
import dev.shrinkship.local.Settings
import dev.shrinkship.orNull
import dev.shrinkship.protocol.FORMAT
import dev.shrinkship.protocol.Json
import dev.shrinkship.protocol.usageReport
import dev.shrinkship.rules.Journal

private val NOT_TAKEN = setOf(408, 429, 503)

/** With no identifier the server could not tell a resend from a new report, so it must certainly not have the first. */
internal fun maySendAgain(sent: Boolean, status: Int?): Boolean = !sent || status in NOT_TAKEN

/** Turns the journal into reports, of which each counts at most once. [profile] is the segment of the check-in. */
internal class Reporter(private val settings: Settings, private val transport: Transport, private val profile: String) {
    private val cache = settings.cache

    fun sendTrials() = send { it.copy(trials = emptyList()) to Journal(trials = it.trials) }

    /** Reports the days that are over. */
    fun sendUsage() = send { it.closeDays(settings.today()).let { (rest, closed) -> rest to Journal(usage = closed) } }

    /** Reports leave the journal before they are sent, so a process that is killed cannot send one twice. */
    private fun send(takeOut: (Journal) -> Pair<Journal, Journal>) {
        if (!settings.options.reporting || transport.postFailed) return
        val taken = orNull {
            cache.editing { takeOut(cache.journal()).also { cache.save(it.first) }.second }
        } ?: return
        val budget = settings.latencyBudget(cache.state())
        val reports = taken.trials.map { it.toJson(profile) } +
            taken.usage.map { usageReport(it, settings.model, profile, budget) }
        if (reports.isNotEmpty() && post(reports)) {
            orNull { cache.editing { cache.save(cache.journal().withUnsent(taken)) } }
        }
    }

    /** Returns whether the reports are to be sent again. */
    private fun post(reports: List<Map<String, Any?>>): Boolean {
        val body =
            mapOf("app_key" to settings.config.appKey, "reports" to reports, "all_bytes" to true, "format" to FORMAT)
        var sent = false
        return try {
            transport.post("${settings.config.server}/v1/reports", Json.encode(body)) { sent = true }
            false
        } catch (error: NetworkException) {
            maySendAgain(sent, error.status)
        } catch (_: DeferredException) {
            maySendAgain(sent, null)
        }
    }
}
