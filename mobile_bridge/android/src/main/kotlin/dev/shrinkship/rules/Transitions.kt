package dev.shrinkship.rules

import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.DAY_S
import dev.shrinkship.protocol.MAX_DENIED
import dev.shrinkship.protocol.Manifest
import dev.shrinkship.protocol.Offer
import dev.shrinkship.protocol.Profile
import dev.shrinkship.protocol.SignedVariant
import dev.shrinkship.protocol.Verdict
import kotlin.math.pow

// Each change to a device's state. No I/O.

private const val MAX_BLOCKS = 32
private const val MAX_BLOCK_DAYS = 32.0
private const val FIRST_STAY_DAYS = 8
private const val MAX_WITHDRAWN = 1024

// A busy moment can make a trial miss its budget, so the first blocks are short. A device with a model gets only one.
private val SHORT_BLOCKS_S = listOf(0.0, 60.0, 3600.0)

// Well above the one call in 20 that a p95 budget allows, so that noise does not make a day slow.
private const val SLOW_SHARE = 3.0 / 16

/**
 * The stored state, as it holds for an app that uses the server [origin] and bundles the manifest [bundle].
 *
 * Another server numbers its releases differently. The active and bundled sets then run only until the new server
 * confirms or replaces them, and the recalls hold until its first offer.
 */
internal fun State.afterOpen(origin: String, bundle: String? = null): State {
    if (this.origin != null && this.origin != origin) {
        return State(
            secret,
            origin,
            foreignBundle = bundle,
            active = active?.copy(foreign = true),
            withdrawn = withdrawn,
            denied = denied,
            keys = keys,
            space = space,
            acceptedSpace = acceptedSpace,
        )
    }
    // A device is never below a min_release that has passed on it. Caches of 0.1.0 may hold one that has not.
    val binding =
        minReleases.filter { (contract, lowest) ->
            active != null && (active.contract != contract || active.release >= lowest)
        }
    return copy(origin = origin, minReleases = binding)
}

/** A cache that was cleared under a loaded model learns of it again, so that a withdrawal can still recall it. */
internal fun State.withRunning(running: ModelSet?): State = copy(active = active ?: running)

/** Gives up the previous set to make room for a new one, unless it is the way back from the active one. */
internal fun State.withoutPrevious(): State =
    if (active != null && isAllowed(active)) copy(previous = null) else this

internal fun State.afterOffer(offer: Offer, now: Double): State {
    val offered = listOfNotNull(offer.stable, offer.candidate).map { it.release }
    if (offered.isEmpty()) { // a server that has lost its releases must not undo a withdrawal or a denial
        return copy(
            withdrawn = (withdrawn + offer.withdrawn).distinct().sorted().takeLast(MAX_WITHDRAWN),
            denied = (denied + offer.denied).distinct().takeLast(MAX_DENIED),
        )
    }
    val told = copy(withdrawn = offer.withdrawn, denied = offer.denied)
    val confirmed = listOfNotNull(offer.stable, offer.candidate).map { it.manifest.sha256 }
    return told.copy(
        active = active?.run { copy(foreign = foreign && manifest.sha256 !in confirmed) },
        foreignBundle = foreignBundle?.takeIf { it !in confirmed },
        denied = offer.denied.takeLast(MAX_DENIED),
        pending = pending?.takeUnless(told::isRecalled),
        blocks = blocks.filter { it.set.release in offered || it.period.left(now) > 0 },
        tier = offer.tier,
        maxMemoryMb = offer.maxMemoryMb,
        maxP95Ms = offer.maxP95Ms,
    )
}

/** Notes where the offer ranks the active set. A first choice needs no change, whatever the tier now is. */
internal fun State.afterRanking(offer: Offer, profile: Profile): State {
    val choices = listOfNotNull(offer.stable, offer.candidate).find { it.release == active?.release }?.choices.orEmpty()
    val own = choices.find { it.variant == active?.variant }
    if (active == null || own == null) return this
    val terms = if (own === choices.first()) selectionTerms(profile) else active.selectedFor
    return copy(active = active.copy(steppedDown = own.steppedDown, selectedFor = terms))
}

internal fun State.afterCheckIn(failed: Boolean, pauseS: Double, now: Double): State =
    copy(
        failedUpdates = if (failed) failedUpdates + 1 else 0,
        pause = if (pauseS > 0) Period(now, pauseS) else Period(),
    )

/** Raises the stored min_release to that of a release that has passed on this device. */
internal fun State.afterManifest(manifest: Manifest): State {
    if (manifest.minRelease <= minRelease(manifest.contractHash)) return this
    return copy(minReleases = minReleases + (manifest.contractHash to manifest.minRelease))
}

/** Distrusts what only a dropped key signed. [stillSigned] has the held manifests that still verify, by hash. */
internal fun State.afterKeyRemoval(stillSigned: Map<String, Manifest>): State {
    fun judged(held: ModelSet?) = held?.copy(distrusted = held.distrusted || held.manifest.sha256 !in stillSigned)
    val state =
        copy(active = judged(active), previous = judged(previous), pending = judged(pending), minReleases = emptyMap())
    val binding = state.sets.filter { it.hasPassed && !it.distrusted && !it.foreign }
    return binding.map { stillSigned.getValue(it.manifest.sha256) }.fold(state, State::afterManifest)
}

/** Makes [new] the pending set. Each time that a device leaves a variant for slow days, its `stay` doubles. */
internal fun State.afterDownload(new: ModelSet, profile: Profile, now: Double): State {
    val stay = when {
        active == null || active.release != new.release -> Period()
        active.slowDays < MAX_SLOW_DAYS -> active.stay
        else -> Period(now, maxOf(2 * active.stay.seconds, FIRST_STAY_DAYS * DAY_S))
    }
    return copy(pending = new.copy(selectedFor = selectionTerms(profile), stay = stay))
}

internal fun State.beforeTrial(trial: OnTrial): State = copy(attempts = attempts.counted(trial.file), onTrial = trial)

/** Closes the trial that a process left open. */
internal fun State.afterExit(orderly: Boolean): State =
    copy(
        orderlyExits = if (orderly && onTrial != null) orderlyExits.counted(onTrial.file) else orderlyExits,
        onTrial = null,
    )

/** Blocks the file for a day, then twice as long each time. Shorter waits come first for a missed budget. */
internal fun State.afterFailure(
    held: ModelSet,
    file: Blob,
    conditions: String,
    verdict: Verdict,
    reason: String,
    now: Double,
): State {
    val failures = (blockOn(file, conditions)?.failures ?: 0) + 1
    val hasModel = active != null && isAllowed(active)
    val shortS = if (!verdict.isBudgetMiss) emptyList() else if (hasModel) SHORT_BLOCKS_S.take(1) else SHORT_BLOCKS_S
    val doublings = (failures - 1 - shortS.size).toDouble()
    val waitS = if (doublings < 0) shortS[failures.toInt() - 1] else minOf(2.0.pow(doublings), MAX_BLOCK_DAYS) * DAY_S
    val block = Block(file.sha256, held, conditions, verdict, reason, failures, Period(now, waitS))
    val state = withoutRecord(file)
    return state.copy(pending = pending?.takeUnless(held::isSame), blocks = (state.blocks + block).takeLast(MAX_BLOCKS))
}

/** Keeps one previous set, if possible of another release, since a withdrawal recalls all variants of one. */
internal fun State.afterActivation(held: ModelSet, variant: SignedVariant): State {
    val wayBack = listOfNotNull(active, previous)
        .filter { !held.isSame(it) && !it.foreign && it.contract == held.contract && isAllowed(it) }
        .minByOrNull { it.release == held.release }
    val moves = variant.space != null && (space == null || variant.space == acceptedSpace)
    val state = if (moves) copy(space = variant.space, acceptedSpace = null) else this
    return state.withoutRecord(variant.file).copy(active = held, previous = wayBack, pending = null)
}

/** The app's templates move to [space] when a variant of it runs, which may be now. */
internal fun State.afterConsent(space: String, runningSpace: String?): State =
    if (space == runningSpace) copy(space = space, acceptedSpace = null) else copy(acceptedSpace = space)

/** Adds calls that began on [day]. Those of a day that is already judged count towards the open one. */
internal fun State.afterUse(release: Long, variant: String, day: Long, calls: Long, slowCalls: Double): State {
    val state = if (active != null && day > active.day) afterDay(day) else this
    val used = state.active?.takeIf { it.release == release && it.variant == variant } ?: return state
    val totals =
        used.copy(day = maxOf(day, used.day), calls = used.calls + calls, slowCalls = used.slowCalls + slowCalls)
    return state.copy(active = totals)
}

/** Judges the day that was open. Days without calls neither lengthen nor break a run of slow ones. */
internal fun State.afterDay(today: Long): State {
    if (active == null || active.calls == 0L || active.day == today) return this
    val slowDays = if (active.slowCalls >= SLOW_SHARE * active.calls) active.slowDays + 1 else 0
    return copy(active = active.copy(day = today, calls = 0, slowCalls = 0.0, slowDays = slowDays))
}

private fun Map<String, Long>.counted(sha256: String) = this + (sha256 to (this[sha256] ?: 0) + 1)

private fun State.withoutRecord(file: Blob) = copy(
    attempts = attempts - file.sha256,
    orderlyExits = orderlyExits - file.sha256,
    onTrial = null,
    blocks = blocks.filter { it.file != file.sha256 },
)
