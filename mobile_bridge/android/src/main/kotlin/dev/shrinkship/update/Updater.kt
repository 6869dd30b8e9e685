package dev.shrinkship.update

import dev.shrinkship.BusyException
import dev.shrinkship.DeferredException
import dev.shrinkship.NetworkException
import dev.shrinkship.ShrinkshipException
import dev.shrinkship.StorageException
import dev.shrinkship.UpdateResult
import dev.shrinkship.UpdateStatus
import dev.shrinkship.UpdateStatus.ACTIVATED
import dev.shrinkship.UpdateStatus.CURRENT
import dev.shrinkship.UpdateStatus.DEFERRED
import dev.shrinkship.UpdateStatus.FAILED
import dev.shrinkship.UpdateStatus.NEEDS_CONSENT
import dev.shrinkship.UpdateStatus.PENDING
import dev.shrinkship.UpdateStatus.UNAVAILABLE
import dev.shrinkship.cancellable
import dev.shrinkship.local.Installed
import dev.shrinkship.local.ModelContext
import dev.shrinkship.local.NoRoomException
import dev.shrinkship.local.bundledSets
import dev.shrinkship.local.installedSets
import dev.shrinkship.orNull
import dev.shrinkship.protocol.Denied
import dev.shrinkship.protocol.Json
import dev.shrinkship.protocol.MB
import dev.shrinkship.protocol.Offer
import dev.shrinkship.protocol.OfferedRelease
import dev.shrinkship.protocol.Profile
import dev.shrinkship.protocol.SignedVariant
import dev.shrinkship.rules.ModelSet
import dev.shrinkship.rules.afterCheckIn
import dev.shrinkship.rules.afterDay
import dev.shrinkship.rules.afterOffer
import dev.shrinkship.rules.afterRanking
import dev.shrinkship.rules.lastFailure
import dev.shrinkship.rules.nextCheckS
import dev.shrinkship.rules.shortlist
import dev.shrinkship.rules.wantedReleases
import dev.shrinkship.rules.withRunning
import dev.shrinkship.unwritable
import java.io.IOException
import kotlin.math.roundToLong
import kotlin.random.Random

private const val MAX_OFFER_BYTES = 4L * MB

/** How an update ended. It is [about] the running set, unless it names another. */
private class UpdateOutcome(
    val status: UpdateStatus,
    val reason: String = "",
    val about: Pair<ModelSet, SignedVariant>? = null,
    val error: ShrinkshipException? = null,
    val space: String? = null,
) {
    constructor(error: ShrinkshipException) :
        this(
            FAILED,
            error.message.orEmpty(),
            error = if (error is NoRoomException) StorageException(error.message) else error,
        )
}

/**
 * One update: check in, verify, download, hand over for trial, and report.
 *
 * [running] is the set in use. [ensureLoaded] activates the best one if there is none, and returns that in use.
 */
internal class Update(
    private val context: ModelContext,
    private val hooks: Hooks,
    private var running: Installed?,
    private val ensureLoaded: () -> Installed?,
) {
    private val cache = context.cache
    private val wasIdle = running == null
    private val transport =
        Transport(context.config.server, context.options.allowHttp, context.options.timeoutS, hooks::stopIfCancelled)
    private var offer: Offer? = null
    private var downloader: Downloader? = null
    private var rejected = emptyMap<String, String>()
    private val awaitingConsent = ArrayList<Option>()

    fun run(): UpdateResult {
        val pause = cache.state().pause.left(context.now())
        if (pause > 0) {
            val reason = "the server asked for a pause, of which ${pause.roundToLong()} s are left"
            return result(goingBack(UpdateOutcome(DEFERRED, reason)), pause)
        }
        return cancellable(hooks::stopIfCancelled) {
            val outcome = try {
                // Before the profile, whose speed probe would write to a cache that a newer Shrinkship owns.
                cache.refusal()?.let { throw unwritable(IOException(it)) }
                attempt(context.profile())
            } catch (deferred: DeferredException) {
                UpdateOutcome(DEFERRED, deferred.message)
            } catch (error: ShrinkshipException) {
                UpdateOutcome(error)
            }
            scheduled(goingBack(outcome))
        }
    }

    private fun attempt(profile: Profile): UpdateOutcome = try {
        cache.updating(context.options.timeoutS) { attemptLocked(profile) }
    } catch (error: IOException) {
        if (cache.refusal() == null) noteRecalls(profile)
        throw if (error is BusyException) DeferredException(error.message) else unwritable(error)
    }

    private fun attemptLocked(profile: Profile): UpdateOutcome {
        cache.edit { withTrustedKeys(context, it.withRunning(running?.set)) }
        val noted = cache.recalls.all()
        val offer = checkIn(profile)
        val downloader = Downloader(context, transport, offer, urlOf(profile), hooks).also { downloader = it }
        cache.edit { it.afterOffer(offer, context.now()).afterRanking(offer, profile).afterDay(context.today()) }
        cache.recalls.remove(noted)
        val segment = profile.toSegment()
        // Before any download or trial, which may never end: the rollout guard is waiting for these.
        sendTrials(context, transport, segment)
        sendUsage(context, transport, segment)
        val installer = Installer(context, downloader, profile)
        val outcome = try {
            follow(offer, profile, installer)
        } catch (deferred: DeferredException) {
            UpdateOutcome(DEFERRED, deferred.message)
        } catch (error: NetworkException) {
            if (error.endsUpdate) throw error // trial reports can wait for a better connection
            UpdateOutcome(error)
        }
        unlessCancelledOrUnwritable { // if not, the next update does both
            sendTrials(context, transport, segment)
            installer.deleteUnneeded(running?.set)
        }
        return outcome
    }

    private fun checkIn(profile: Profile): Offer =
        Json.decode(transport.get(urlOf(profile), MAX_OFFER_BYTES), "the offer") { Offer(it) }.also { offer = it }

    private fun urlOf(profile: Profile) =
        "${context.config.server}/v1/offers/${context.model}/${context.contract}/${profile.toSegment()}"

    /** A withdrawal holds even where the state cannot be saved. */
    private fun noteRecalls(profile: Profile) {
        val offer = offer ?: checkIn(profile)
        val told = cache.state().copy(withdrawn = offer.withdrawn, denied = offer.denied)
        val recalled = (told.sets + listOfNotNull(running?.set) + bundledSets(context, HashMap()))
            .filter(told::isRecalled)
        cache.recalls.add(recalled.map { Denied(it.variant, it.release) })
    }

    /** Takes the candidate if it is meant for this device and works on it, and otherwise the stable release. */
    private fun follow(offer: Offer, profile: Profile, installer: Installer): UpdateOutcome {
        running = ensureLoaded()
        val state = cache.state()
        val best = installedSets(context, state, HashMap()).firstOrNull()
        val good = best?.set?.takeIf { state.isAllowed(it) && !it.foreign }
        var error: ShrinkshipException? = null
        var reason =
            if (good != null) "" else offer.note.ifEmpty { "the server offers no release that this device may use" }
        for (offered in wantedReleases(offer, state, context.model, profile, good)) {
            val held = good?.takeIf { it.manifest == offered.manifest }
            try {
                install(options(offered, held, profile, installer), profile, installer)?.let { return it }
                val why = context.device.explain(rejected)
                if (held == null) reason = "no variant of release ${offered.release} fits this device: $why"
            } catch (refused: ShrinkshipException) {
                if (refused is NetworkException) throw refused
                error = error ?: refused
            }
        }
        val leaving = good == null && state.waivesConsent(context.contract)
        if (leaving) install(awaitingConsent, profile, installer)?.let { return it }
        return error?.let(::UpdateOutcome) ?: unchanged(best, reason)
    }

    /** What to try of a release. [held] is the variant of it that the device has already. */
    private fun options(
        offered: OfferedRelease,
        held: ModelSet?,
        profile: Profile,
        installer: Installer,
    ): List<Option> {
        val explains = held == null || rejected.isEmpty() // why a newer release lost matters more
        if (explains) rejected = offered.rejected
        if (offered.choices.isEmpty()) return emptyList()
        val manifest = installer.verified(offered)
        val listed = shortlist(offered.choices, manifest, cache.state(), profile, held, context.now())
        if (explains) rejected = rejected + listed.rejected
        awaitingConsent += listed.awaitingConsent.map { Option(offered, manifest, it.first, it.second) }
        return listed.tries.map { Option(offered, manifest, it.first, it.second) }
    }

    /** Installs the first that passes. A device that runs a model leaves the trial to its next reload. */
    private fun install(options: List<Option>, profile: Profile, installer: Installer): UpdateOutcome? {
        for (option in options) {
            val new = installer.makePending(option, running)
            if (running != null) return UpdateOutcome(PENDING, about = new to option.variant)
            running = ensureLoaded()
            if (running != null) return UpdateOutcome(ACTIVATED)
            val failure = lastFailure(cache.state(), option.variant, profile)
            rejected = rejected + (option.variant.name to (failure?.reason ?: "could not be tried"))
        }
        return null
    }

    /** The end of an update that installed nothing. */
    private fun unchanged(best: Installed?, reason: String): UpdateOutcome {
        val running = running
        if (best != null && running != null && !best.set.isSame(running.set)) {
            return UpdateOutcome(PENDING, reason, best.set to best.variant)
        }
        val waiting = awaitingConsent.firstOrNull()?.run { offered.release to variant }
            ?: running?.takeIf { cache.state().needsConsent(it.variant) }?.run { set.release to variant }
        return when {
            waiting != null -> {
                val why = "release ${waiting.first} does not match the enrolled templates; acceptSpace() allows that"
                UpdateOutcome(NEEDS_CONSENT, why, space = waiting.second.space)
            }
            running == null ->
                UpdateOutcome(UNAVAILABLE, reason.ifEmpty { "the model that the device holds could not be loaded" })
            wasIdle -> UpdateOutcome(ACTIVATED, reason)
            else -> UpdateOutcome(if (reason.isEmpty()) CURRENT else UNAVAILABLE, reason)
        }
    }

    /** Whatever else went wrong, a device that runs a withdrawn set and holds another has that one pending. */
    private fun goingBack(outcome: UpdateOutcome): UpdateOutcome {
        val state = cache.state()
        val withdrawn = running?.set?.takeIf(state::mustLeave)
        if (withdrawn == null || (outcome.status != DEFERRED && outcome.status != FAILED)) return outcome
        val best = installedSets(context, state, HashMap()).firstOrNull()?.takeUnless { it.set.isSame(withdrawn) }
            ?: return outcome
        return UpdateOutcome(PENDING, outcome.reason, best.set to best.variant, outcome.error)
    }

    private fun scheduled(outcome: UpdateOutcome): UpdateResult {
        val pause = (outcome.error as? NetworkException)?.retryAfterS ?: 0.0
        val state = unlessCancelledOrUnwritable {
            cache.edit { it.afterCheckIn(outcome.error != null, pause, context.now()) }
        }
        val asked = offer?.takeIf { outcome.error == null && state != null }?.checkAfterS?.toDouble() ?: pause
        return result(outcome, nextCheckS(asked, state?.failedUpdates ?: 1, Random.nextDouble()))
    }

    private fun result(outcome: UpdateOutcome, checkAfterS: Double): UpdateResult {
        val about = outcome.about ?: running?.run { set to variant }
        val state = cache.state()
        return UpdateResult(
            status = outcome.status,
            release = about?.first?.release,
            variant = about?.first?.variant,
            tier = offer?.tier,
            downloadedBytes = downloader?.received ?: 0,
            isPatched = downloader?.patched ?: false,
            reason = outcome.reason,
            rejected = rejected,
            error = outcome.error,
            space = outcome.space,
            checkAfterS = checkAfterS,
            staleSpace = state.space?.takeIf { about != null && state.needsConsent(about.second) },
        )
    }
}

private fun <T> unlessCancelledOrUnwritable(action: () -> T): T? = try {
    orNull(action)
} catch (_: DeferredException) {
    null
}
