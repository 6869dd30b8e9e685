package dev.shrinkship.local

import dev.shrinkship.ShrinkshipException
import dev.shrinkship.orNull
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
import dev.shrinkship.rules.judgeTrial
import dev.shrinkship.rules.lastFailure
import dev.shrinkship.rules.runtimeStamp
import dev.shrinkship.rules.shouldReport
import dev.shrinkship.rules.subjectOf
import dev.shrinkship.runtimes.Engine
import dev.shrinkship.runtimes.Engines
import dev.shrinkship.runtimes.closedOnFailure
import dev.shrinkship.runtimes.p95AtMost
import dev.shrinkship.runtimes.passes
import dev.shrinkship.runtimes.quantile
import dev.shrinkship.runtimes.runTrial
import dev.shrinkship.runtimes.sampleInputs
import dev.shrinkship.unlessRefused
import java.io.IOException

private const val MAX_POSTPONED = 3

/** [enrolledSpace] is the embedding space of the app's templates. */
internal class Loaded(val installed: Installed, val engine: Engine, val enrolledSpace: String?)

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
    val isInconclusive get() = verdict == Verdict.SLOW && slowedBy != null
}

/** Loads the best set that the device holds, after a trial if it is new. Uses no network. */
internal class Activation(private val context: ModelContext) {
    private val cache = context.cache

    /** Why each better set was passed over. */
    val reasons = LinkedHashMap<String, String>()

    /** The pending set, if its trial was postponed. It stays pending while another set is activated. */
    private var postponed: ModelSet? = null

    fun run(): Loaded? {
        cache.refusal()?.let { refusal ->
            reasons["the cache"] = "cannot be used: $refusal"
            return activateUnrecorded()
        }
        val state = cache.state()
        val best = installedSets(context, state, reasons).firstOrNull()
        if (best == null && state.sets.isEmpty() && state.blocks.isEmpty()) return null
        val isAccepted = state.acceptedSpace != null && state.acceptedSpace == best?.variant?.space
        if (best != null && best.set == state.active && state.onTrial == null && !isAccepted) {
            loadProven(state, best)?.let { return Loaded(best, it, state.space) }
        }
        return try {
            cache.editing { activateLocked() }
        } catch (error: IOException) {
            reasons["the cache"] = "cannot be written: ${error.message}"
            activateUnrecorded()
        }
    }

    private fun activateLocked(): Loaded? {
        val left = cache.state()
        val orderly = left.onTrial?.let { wasOrderly(cache.exitNote) || context.platform.endedInOrder(it) } == true
        val state = cache.save(left.afterExit(orderly))
        installedSets(context, state, reasons).firstNotNullOfOrNull(::loadOrTry)?.let { return it }
        return installedToRetry(context, cache.state()).firstNotNullOfOrNull(::loadOrTry)?.also {
            reasons -= it.installed.set.label
            retractFailures(it.installed.set)
        }
    }

    private fun loadOrTry(installed: Installed): Loaded? {
        val before = cache.state()
        val file = installed.variant.file
        loadProven(before, installed)?.let { engine ->
            val after = engine.closedOnFailure { cache.save(activated(before, installed, installed.set)) }
            return Loaded(installed, engine, after.space)
        }
        before.unfinishedVerdict(file)?.let { verdict ->
            val how = if (verdict == Verdict.CRASHED) ", as the process died" else " before the app was closed"
            return record(before, installed, Outcome(verdict, "did not finish its trials$how"), Verdict.CRASHED)
        }
        return notingExit(cache.exitNote) {
            val state = cache.save(before.beforeTrial(OnTrial(file.sha256, context.platform.pid, context.now())))
            var outcome = trial(state, installed)
            // The app or the system may have been busy just then.
            if (outcome.verdict.isBudgetMiss && !outcome.isInconclusive) {
                outcome = trial(state, installed, justSlow = outcome.verdict == Verdict.SLOW)
            }
            if (outcome.isInconclusive && mayPostpone(state, installed)) {
                reasons[installed.set.label] =
                    "${outcome.reason}, but that was ${outcome.slowedBy}, so it will be tried again"
                if (installed.set == cache.save(state.afterExit(orderly = true)).pending) postponed = installed.set
                null
            } else {
                record(state, installed, outcome, outcome.verdict)
            }
        }
    }

    /** A device that has a model postpones a slowed trial, but only a few times: battery saver may always be on. */
    private fun mayPostpone(state: State, installed: Installed) =
        (state.attempts[installed.variant.file.sha256] ?: 0) <= MAX_POSTPONED &&
            installedSets(context, state, HashMap()).any { it.set.hasPassed && state.isAllowed(it.set) }

    private fun record(
        state: State,
        installed: Installed,
        outcome: Outcome,
        blockAs: Verdict,
    ) = outcome.engine.closedOnFailure {
        val variant = installed.variant
        val profile = context.profileFor(variant)
        // The report has the cost of the download, which a later trial must not add again.
        val held = installed.set.copy(downloadedBytes = 0)
        val after = if (outcome.verdict == Verdict.PASSED) {
            val passed = held.copy(passedOn = runtimeStamp(variant, profile), p95Ms = outcome.p95Ms ?: 0.0)
            activated(state, installed, passed)
        } else {
            reasons[held.label] = outcome.reason
            val under = conditions(state, variant, profile)
            state.afterFailure(held, variant.file, under, blockAs, outcome.reason, context.now())
        }
        // The state first: a process that dies in between must not make the rollout guard count a trial twice.
        cache.save(after)
        if (!outcome.isInconclusive && shouldReport(state, installed.set, outcome.verdict)) {
            report(installed.set, outcome, repeat = state.hadVerdict(held.release, blockAs))
        }
        outcome.engine?.let { Loaded(installed, it, after.space) }
    }

    /** The manifest's `min_release` is ignored if it came from a dropped key or another server. */
    private fun activated(state: State, installed: Installed, held: ModelSet): State =
        (if (held.distrusted || held.foreign) state else state.afterManifest(installed.manifest))
            .afterActivation(held, installed.variant)
            .copy(pending = postponed)

    /** In a cache that cannot be written no crash could be remembered, so a new download has to wait. */
    private fun activateUnrecorded(): Loaded? {
        val state = cache.state()
        return installedSets(context, state, reasons)
            .filter { it.set.hasPassed || it.set.bundled }
            .firstNotNullOfOrNull { installed ->
                val engine = loadProven(state, installed) ?: trial(state, installed).engine
                engine?.let { Loaded(installed, it, state.space) }
            }
            ?.also { if (state.space == null) it.installed.variant.space?.let(cache::noteSpace) }
    }

    /** The engine of a set that needs no new trial. If it will not load, the trial that follows records the cause. */
    private fun loadProven(state: State, installed: Installed): Engine? {
        val variant = installed.variant
        val proven = installed.set.passedOn == runtimeStamp(variant, context.profileFor(variant))
        if (!proven || variant.file.sha256 in state.attempts) return null
        return unlessRefused { Engines.load(variant.runtime, installed.file) }
    }

    private fun trial(state: State, installed: Installed, justSlow: Boolean = false): Outcome {
        val variant = installed.variant
        val contract = installed.manifest.contract
        val slowedBefore = context.platform.slowedBy()
        val (trial, right) = try {
            val inputs = sampleInputs(contract, variant.sample.seed)
            val trial = runTrial(variant.runtime, installed.file, inputs, context.latencyBudget(state))
            trial to trial.engine.closedOnFailure { variant.sample.passes(contract, trial.outputs, trial.engine) }
        } catch (error: ShrinkshipException) {
            return Outcome(Verdict.LOAD_FAILED, "failed its trial: ${error.message}")
        }
        val profile = context.profileFor(variant)
        val slowedBy = slowedBefore ?: context.platform.slowedBy()
        // A slowed trial that cannot wait is not judged on its timing, unless the file has failed before.
        val isTimed = slowedBy == null || mayPostpone(state, installed) || lastFailure(state, variant, profile) != null
        val p95Ms = if (isTimed) p95AtMost(trial.timesMs) else 0.0
        val (verdict, reason) = judgeTrial(installed.set, state, profile, right, trial.peakMemoryBytes, p95Ms, justSlow)
        val passed = verdict == Verdict.PASSED
        if (!passed) trial.engine.close()
        val timing = quantile(trial.timesMs, 0.95).takeIf { slowedBy == null }
        return Outcome(verdict, reason, timing, trial.engine.takeIf { passed }, slowedBy)
    }

    private fun report(held: ModelSet, outcome: Outcome, repeat: Boolean) {
        if (!context.options.reporting || held.foreign) return
        val p95 = outcome.p95Ms?.let(::bucketOf)
        val report = TrialReport(context.model, subjectOf(held), outcome.verdict, p95, held.downloadedBytes, repeat)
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
