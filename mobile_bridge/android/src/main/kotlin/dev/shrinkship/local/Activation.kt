package dev.shrinkship.local

import dev.shrinkship.ShrinkshipException
import dev.shrinkship.orNull
import dev.shrinkship.protocol.Subject
import dev.shrinkship.protocol.TrialReport
import dev.shrinkship.protocol.Verdict
import dev.shrinkship.protocol.bucketOf
import dev.shrinkship.rules.ModelSet
import dev.shrinkship.rules.OnTrial
import dev.shrinkship.rules.State
import dev.shrinkship.rules.afterActivation
import dev.shrinkship.rules.afterExit
import dev.shrinkship.rules.afterFailure
import dev.shrinkship.rules.afterManifest
import dev.shrinkship.rules.beforeTrial
import dev.shrinkship.rules.conditions
import dev.shrinkship.rules.isNews
import dev.shrinkship.rules.judgeTrial
import dev.shrinkship.rules.lastFailure
import dev.shrinkship.rules.runtimeOf
import dev.shrinkship.runtimes.Engine
import dev.shrinkship.runtimes.Engines
import dev.shrinkship.runtimes.closedOnFailure
import dev.shrinkship.runtimes.p95AtMost
import dev.shrinkship.runtimes.passes
import dev.shrinkship.runtimes.quantile
import dev.shrinkship.runtimes.runTrial
import dev.shrinkship.runtimes.sampleInputs
import java.io.IOException

private const val MAX_POSTPONED = 3

/** [enrolledSpace] is the embedding space of the app's templates. */
internal class Loaded(val holding: Holding, val engine: Engine, val enrolledSpace: String?)

/**
 * Only a pass keeps its engine, so that a failed model leaves memory before the next one is loaded.
 * With [slowedBy], the system slowed the trial, and it has no timing.
 */
private class Outcome(
    val verdict: Verdict,
    val reason: String,
    val p95Ms: Double? = null,
    val engine: Engine? = null,
    val slowedBy: String? = null,
) {
    val isDoubtful get() = verdict == Verdict.SLOW && slowedBy != null
}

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
        if (best == null && state.sets.isEmpty() && state.blocks.isEmpty()) return null
        val isAccepted = state.acceptedSpace != null && state.acceptedSpace == best?.variant?.space
        if (best != null && best.set == state.active && state.onTrial == null && !isAccepted) {
            loadProven(state, best)?.let { return Loaded(best, it, state.space) }
        }
        return try {
            cache.editing { recorded() }
        } catch (error: IOException) {
            reasons["the cache"] = "cannot be written: ${error.message}"
            unrecorded()
        }
    }

    private fun recorded(): Loaded? {
        val left = cache.state()
        val orderly = left.onTrial?.let { wasOrderly(cache.exitNote) || settings.platform.endedInOrder(it) } == true
        val state = cache.save(left.afterExit(orderly))
        holdings(settings, state, reasons).firstNotNullOfOrNull(::loadOrTry)?.let { return it }
        return heldAsLastResort(settings, cache.state()).firstNotNullOfOrNull(::loadOrTry)?.also {
            reasons -= it.holding.set.label
            retractFailures(it.holding.set)
        }
    }

    private fun loadOrTry(holding: Holding): Loaded? {
        val before = cache.state()
        val file = holding.variant.file
        loadProven(before, holding)?.let { engine ->
            val after = engine.closedOnFailure { cache.save(activated(before, holding, holding.set)) }
            return Loaded(holding, engine, after.space)
        }
        before.unfinishedVerdict(file)?.let { verdict ->
            val how = if (verdict == Verdict.CRASHED) ", as the process died" else " before the app was closed"
            return record(before, holding, Outcome(verdict, "did not finish its trials$how"), Verdict.CRASHED)
        }
        return notingExit(cache.exitNote) {
            val state = cache.save(before.beforeTrial(OnTrial(file.sha256, settings.platform.pid, settings.now())))
            var outcome = trial(state, holding)
            // The app or the system may have been busy just then.
            if (outcome.verdict.isBudgetMiss && !outcome.isDoubtful) {
                outcome = trial(state, holding, justSlow = outcome.verdict == Verdict.SLOW)
            }
            if (outcome.isDoubtful && mayPostpone(state, holding)) {
                reasons[holding.set.label] =
                    "${outcome.reason}, but that was ${outcome.slowedBy}, so it will be tried again"
                if (holding.set == cache.save(state.afterExit(orderly = true)).pending) postponed = holding.set
                null
            } else {
                record(state, holding, outcome, outcome.verdict)
            }
        }
    }

    /** A device that has a model can wait for a fair trial, but not for ever: battery saver may always be on. */
    private fun mayPostpone(state: State, holding: Holding) =
        (state.attempts[holding.variant.file.sha256] ?: 0) <= MAX_POSTPONED &&
            holdings(settings, state, HashMap()).any { it.set.hasPassed && state.inGoodStanding(it.set) }

    private fun record(
        state: State,
        holding: Holding,
        outcome: Outcome,
        blockAs: Verdict,
    ) = outcome.engine.closedOnFailure {
        val variant = holding.variant
        val profile = settings.profileFor(variant)
        // The report has the cost of the download, which a later trial must not add again.
        val held = holding.set.copy(downloadedBytes = 0)
        val after = if (outcome.verdict == Verdict.PASSED) {
            activated(state, holding, held.copy(passedOn = runtimeOf(variant, profile), p95Ms = outcome.p95Ms ?: 0.0))
        } else {
            reasons[held.label] = outcome.reason
            val under = conditions(state, variant, profile)
            state.afterFailure(held, variant.file, under, blockAs, outcome.reason, settings.now())
        }
        // The state first: a process that dies in between must not make the rollout guard count a trial twice.
        cache.save(after)
        if (!outcome.isDoubtful && isNews(state, holding.set, outcome.verdict)) {
            report(holding.set, outcome, repeat = state.hasHad(held.release, blockAs))
        }
        outcome.engine?.let { Loaded(holding, it, after.space) }
    }

    /** What a dropped key or another server has said binds nothing here. */
    private fun activated(state: State, holding: Holding, held: ModelSet): State =
        (if (held.distrusted || held.foreign) state else state.afterManifest(holding.manifest))
            .afterActivation(held, holding.variant)
            .copy(pending = postponed)

    /** In a cache that cannot be written no crash could be remembered, so a new download has to wait. */
    private fun unrecorded(): Loaded? {
        val state = cache.state()
        return holdings(settings, state, reasons)
            .filter { it.set.hasPassed || it.set.bundled }
            .firstNotNullOfOrNull { holding ->
                (loadProven(state, holding) ?: trial(state, holding).engine)?.let { Loaded(holding, it, state.space) }
            }
            ?.also { if (state.space == null) it.holding.variant.space?.let(cache::noteSpace) }
    }

    /** The engine of a set that needs no new trial. If it will not load, the trial that follows records the cause. */
    private fun loadProven(state: State, holding: Holding): Engine? {
        val variant = holding.variant
        val proven = holding.set.passedOn == runtimeOf(variant, settings.profileFor(variant))
        if (!proven || variant.file.sha256 in state.attempts) return null
        return unlessRefused { Engines.load(variant.runtime, holding.file) }
    }

    private fun trial(state: State, holding: Holding, justSlow: Boolean = false): Outcome {
        val variant = holding.variant
        val contract = holding.manifest.contract
        val slowedBefore = settings.platform.slowedBy()
        val (trial, right) = try {
            val inputs = sampleInputs(contract, variant.sample.seed)
            val trial = runTrial(variant.runtime, holding.file, inputs, settings.latencyBudget(state))
            trial to trial.engine.closedOnFailure { variant.sample.passes(contract, trial.outputs, trial.engine) }
        } catch (error: ShrinkshipException) {
            return Outcome(Verdict.LOAD_FAILED, "failed its trial: ${error.message}")
        }
        val profile = settings.profileFor(variant)
        val slowedBy = slowedBefore ?: settings.platform.slowedBy()
        // A slowed trial that cannot wait is not judged on its timing, unless the file has failed before.
        val isTimed = slowedBy == null || mayPostpone(state, holding) || lastFailure(state, variant, profile) != null
        val p95Ms = if (isTimed) p95AtMost(trial.timesMs) else 0.0
        val (verdict, reason) = judgeTrial(holding.set, state, profile, right, trial.peakMemoryBytes, p95Ms, justSlow)
        val passed = verdict == Verdict.PASSED
        if (!passed) trial.engine.close()
        val timing = quantile(trial.timesMs, 0.95).takeIf { slowedBy == null }
        return Outcome(verdict, reason, timing, trial.engine.takeIf { passed }, slowedBy)
    }

    private fun report(held: ModelSet, outcome: Outcome, repeat: Boolean) {
        if (!settings.options.reporting || held.foreign) return
        val p95 = outcome.p95Ms?.let(::bucketOf)
        val report = TrialReport(settings.model, Subject(held), outcome.verdict, p95, held.downloadedBytes, repeat)
        orNull { cache.save(cache.journal().withTrial(report)) } // a lost report must not cost the app its model
    }

    /** The set has now passed, so what ended its earlier trials was not the model. */
    private fun retractFailures(held: ModelSet) {
        val journal = cache.journal()
        val failures = journal.trials.filter {
            it.subject.release == held.release && it.subject.variant == held.variant && it.verdict != Verdict.PASSED
        }
        orNull { cache.save(journal.copy(trials = journal.trials - failures.toSet())) }
    }
}
