package dev.shrinkship

import java.io.IOException

private const val MAX_ATTEMPTS = 2

/** [enrolledSpace] is the embedding space of the app's templates. */
internal class Loaded(val holding: Holding, val engine: Engine, val enrolledSpace: String?)

/** Only a pass keeps its engine, so that a failed model leaves memory before the next one is loaded. */
private class Outcome(val verdict: Verdict, val reason: String, val p95Ms: Double? = null, val engine: Engine? = null)

/** Loads the best set that the device holds, after a trial if it is new. Uses no network. */
internal class Activation(private val settings: Settings) {
    private val cache = settings.cache

    /** Why each better set was passed over. */
    val reasons = LinkedHashMap<String, String>()

    /** The pending set, if it is to outlast this activation. */
    private var postponed: ModelSet? = null

    fun run(): Loaded? {
        cache.refusal()?.let { refusal ->
            reasons["the cache"] = "cannot be used: $refusal"
            return unrecorded()
        }
        val state = cache.state()
        val best = holdings(settings, state, reasons).firstOrNull()
        if (best == null && state.sets.isEmpty()) return null
        if (best != null && best.set == state.active) {
            loadProven(state, best)?.let { return Loaded(best, it, state.space) }
        }
        return try {
            cache.editing { recorded() }
        } catch (error: IOException) {
            reasons["the cache"] = "cannot be written: ${error.message}"
            unrecorded()
        }
    }

    private fun recorded(): Loaded? =
        holdings(settings, cache.state(), reasons).firstNotNullOfOrNull { holding ->
            val state = cache.state()
            val engine = loadProven(state, holding) ?: return@firstNotNullOfOrNull recordedTrial(state, holding)
            engine.closedOnFailure { Loaded(holding, engine, cache.save(activated(state, holding, holding.set)).space) }
        }

    private fun recordedTrial(before: State, holding: Holding): Loaded? {
        val held = holding.set
        val variant = holding.variant
        val crashed = (before.attempts[variant.file.sha256] ?: 0) >= MAX_ATTEMPTS
        val state = if (crashed) before else cache.save(before.beforeTrial(variant.file))
        val outcome = when {
            crashed -> Outcome(Verdict.CRASHED, "did not finish $MAX_ATTEMPTS trials, as the process died")
            else -> trial(state, holding)
        }
        return outcome.engine.closedOnFailure {
            // Android keeps a background process on the slow cores, so its timings say little about the model.
            val inBackground = settings.device.isInBackground()
            val doubtful = inBackground && outcome.verdict == Verdict.SLOW
            if (doubtful && before.active?.let { it.hasPassed && before.inGoodStanding(it) } == true) {
                reasons[held.label] = "${outcome.reason}, but that was in the background, so it will be tried again"
                if (held == cache.save(before).pending) postponed = held
                return@closedOnFailure null
            }
            val profile = settings.profileFor(variant)
            val after = if (outcome.verdict == Verdict.PASSED) {
                val passed =
                    held.copy(passedOn = runtimeOf(variant, profile), p95Ms = outcome.p95Ms ?: 0.0, downloadedBytes = 0)
                activated(state, holding, passed)
            } else {
                reasons[held.label] = outcome.reason
                val under = conditions(state, variant, profile)
                state.afterFailure(held, variant.file, under, outcome.verdict, outcome.reason, settings.now())
            }
            // The state first: a process that dies in between must not make the rollout guard count a trial twice.
            cache.save(after)
            val p95Ms = outcome.p95Ms.takeUnless { inBackground }
            if (!doubtful) report(held, outcome.verdict, p95Ms, repeat = state.hasHad(held.release, outcome.verdict))
            outcome.engine?.let { Loaded(holding, it, after.space) }
        }
    }

    private fun activated(state: State, holding: Holding, held: ModelSet): State =
        state.afterManifest(holding.manifest).afterActivation(held, holding.variant).copy(pending = postponed)

    /** In a cache that cannot be written no crash could be remembered, so a new download has to wait. */
    private fun unrecorded(): Loaded? {
        val state = cache.state()
        return holdings(settings, state, reasons)
            .filter { it.set.hasPassed || it.set.bundled }
            .firstNotNullOfOrNull { holding -> trial(state, holding).engine?.let { Loaded(holding, it, state.space) } }
    }

    /** The engine of a set that needs no new trial. If it will not load, the trial that follows records the cause. */
    private fun loadProven(state: State, holding: Holding): Engine? {
        val variant = holding.variant
        val proven = holding.set.passedOn == runtimeOf(variant, settings.profileFor(variant))
        if (!proven || variant.file.sha256 in state.attempts) return null
        return unlessRefused { Engines.load(variant.runtime, holding.file) }
    }

    private fun trial(state: State, holding: Holding): Outcome {
        val variant = holding.variant
        val contract = holding.manifest.contract
        val (trial, right) = try {
            val inputs = sampleInputs(contract, variant.sample.seed)
            val trial = runTrial(variant.runtime, holding.file, inputs, settings.latencyBudget(state))
            trial to trial.engine.closedOnFailure { variant.sample.passes(contract, trial.outputs, trial.engine) }
        } catch (error: ShrinkshipException) {
            return Outcome(Verdict.LOAD_FAILED, "failed its trial: ${error.message}")
        }
        val profile = settings.profileFor(variant)
        val (verdict, reason) =
            judgeTrial(holding.set, state, profile, right, trial.peakMemoryBytes, p95AtMost(trial.timesMs))
        val passed = verdict == Verdict.PASSED
        if (!passed) trial.engine.close()
        return Outcome(verdict, reason, quantile(trial.timesMs, 0.95), trial.engine.takeIf { passed })
    }

    private fun report(held: ModelSet, verdict: Verdict, p95Ms: Double?, repeat: Boolean) {
        if (!settings.options.reporting) return
        val p95 = p95Ms?.let(::bucketOf)
        val report = TrialReport(settings.model, Subject(held), verdict, p95, held.downloadedBytes, repeat)
        orNull { cache.save(cache.journal().withTrial(report)) } // a lost report must not cost the app its model
    }
}
