package dev.shrinkship

/** Turns the journal into reports, and sends each at most once. [profile] is the segment of the check-in. */
internal class Reporter(private val settings: Settings, private val transport: Transport, private val profile: String) {
    private val cache = settings.cache

    fun sendTrials() =
        send { journal -> journal.copy(trials = emptyList()) to journal.trials.map { it.toJson(profile) } }

    /** Reports the days that are over. */
    fun sendUsage() = send { journal ->
        val (rest, closed) = journal.closeDays(settings.today())
        rest to closed.map { usageReport(it, settings.model, profile, settings.latencyBudget(cache.state())) }
    }

    /** Reports leave the journal first. With no identifier, the server could not tell a resend from a new one. */
    private fun send(takeOut: (Journal) -> Pair<Journal, List<Map<String, Any?>>>) {
        // Android sends nothing from an interrupted thread, so the reports would be lost.
        if (!settings.options.reporting || Thread.currentThread().isInterrupted) return
        val reports = cache.editing {
            val (rest, taken) = takeOut(cache.journal())
            cache.save(rest)
            taken
        }
        if (reports.isEmpty()) return
        val body = Json.encode(mapOf("app_key" to settings.config.appKey, "reports" to reports, "format" to FORMAT))
        unlessRefused { transport.post("${settings.config.server}/v1/reports", body) }
    }
}
