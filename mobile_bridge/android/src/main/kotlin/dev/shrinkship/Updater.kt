package dev.shrinkship

import dev.shrinkship.UpdateStatus.ACTIVATED
import dev.shrinkship.UpdateStatus.CURRENT
import dev.shrinkship.UpdateStatus.DEFERRED
import dev.shrinkship.UpdateStatus.FAILED
import dev.shrinkship.UpdateStatus.NEEDS_CONSENT
import dev.shrinkship.UpdateStatus.PENDING
import dev.shrinkship.UpdateStatus.UNAVAILABLE
import java.io.File
import java.io.IOException
import kotlin.math.roundToLong
import kotlin.random.Random

private const val MAX_OFFER_BYTES = 4L * MB

/** How an update ended. It is [about] the running set, unless it names another. */
private class Ending(
    val status: UpdateStatus,
    val reason: String = "",
    val about: ModelSet? = null,
    val error: ShrinkshipException? = null,
    val space: String? = null,
) {
    constructor(error: ShrinkshipException) : this(FAILED, error.message.orEmpty(), error = error)
}

/**
 * One update: check in, verify, download, hand over for trial, and report.
 *
 * [running] is the set in use. [ensureLoaded] activates the best one if there is none, and returns that in use.
 */
internal class Update(
    private val settings: Settings,
    private val hooks: Hooks,
    private var running: ModelSet?,
    private val ensureLoaded: () -> ModelSet?,
) {
    private val cache = settings.cache
    private val wasIdle = running == null
    private val transport =
        Transport(settings.config.server, settings.options.allowHttp, settings.options.timeoutS, hooks::stopIfCancelled)
    private var offer: Offer? = null
    private var downloader: Downloader? = null
    private var rejected = emptyMap<String, String>()
    private var consent: Ending? = null

    fun run(): UpdateResult = try {
        cache.updating(whileWaiting = { hooks.stopIfCancelled() }) {
            val pause = cache.state().pause.left(settings.now())
            if (pause > 0) {
                result(
                    Ending(DEFERRED, "the server asked for a pause, of which ${pause.roundToLong()} s are left"),
                    pause,
                )
            } else {
                scheduled(attempt())
            }
        }
    } catch (deferred: DeferredException) {
        result(Ending(DEFERRED, deferred.message), nextCheckS(0.0, 0, Random.nextDouble()))
    } catch (error: IOException) {
        result(Ending(unwritable(error)), nextCheckS(0.0, 1, Random.nextDouble()))
    }

    private fun attempt(): Ending {
        val profile = settings.profile()
        val segment = profile.toSegment()
        val url = "${settings.config.server}/v1/offers/${settings.model}/${settings.contract}/$segment"
        cache.edit { withKeys(it) }
        val offer = try {
            Json.decode(transport.get(url, MAX_OFFER_BYTES), "the offer") { Offer(it) }
        } catch (error: ShrinkshipException) {
            return Ending(error)
        }
        val downloader = Downloader(settings, transport, offer, url, hooks)
        this.offer = offer
        this.downloader = downloader
        cache.edit { it.afterOffer(offer, settings.now()).afterDay(settings.today()) }
        val reporter = Reporter(settings, transport, segment)
        // Before any download or trial, which may never end: the rollout guard is waiting for these.
        reporter.sendTrials()
        reporter.sendUsage()
        val ending = try {
            follow(offer, profile, downloader)
        } catch (deferred: DeferredException) {
            Ending(DEFERRED, deferred.message)
        } catch (error: NetworkException) {
            if (error.endsUpdate) return Ending(error) // trial reports can wait for a better connection
            Ending(error)
        }
        reporter.sendTrials()
        cache.editing { spare(cache.state(), downloader).forEach(File::delete) }
        return ending
    }

    /** Takes the candidate if it is meant for this device and works on it, and otherwise the stable release. */
    private fun follow(offer: Offer, profile: Profile, downloader: Downloader): Ending {
        running = ensureLoaded()
        val state = cache.state()
        val best = holdings(settings, state, HashMap()).firstOrNull()?.set
        val good = best?.takeIf(state::inGoodStanding)
        var error: ShrinkshipException? = null
        var reason =
            if (good != null) "" else offer.note.ifEmpty { "the server offers no release that this device may use" }
        for (offered in wantedReleases(offer, state, settings.model, profile, best)) {
            val held = good?.takeIf { it.release == offered.release }
            try {
                take(offered, held, profile, downloader)?.let { return it }
                val why = settings.device.explain(rejected)
                if (held == null) reason = "no variant of release ${offered.release} fits this device: $why"
            } catch (refused: ShrinkshipException) {
                if (refused is NetworkException) throw refused
                error = error ?: if (refused is NoRoomException) StorageException(refused.message) else refused
            }
        }
        return when {
            error != null -> Ending(error)
            best != null && running != null && !best.isSame(running) -> Ending(PENDING, reason, best)
            else -> consent ?: when {
                running == null ->
                    Ending(UNAVAILABLE, reason.ifEmpty { "the model that the device holds could not be loaded" })
                wasIdle -> Ending(ACTIVATED, reason)
                else -> Ending(if (reason.isEmpty()) CURRENT else UNAVAILABLE, reason)
            }
        }
    }

    /** Installs the first choice that passes. [held] is the variant of this release that the device has already. */
    private fun take(offered: OfferedRelease, held: ModelSet?, profile: Profile, downloader: Downloader): Ending? {
        rejected = offered.rejected
        if (offered.choices.isEmpty()) return null
        val signed = downloader.manifest(offered)
        val manifest = verify(signed, settings.config.trustedKeys)
        val minRelease = cache.state().minRelease(settings.contract)
        checkManifest(manifest, settings.model, settings.contract, offered.release, minRelease)
        val state = cache.edit { it.afterManifest(manifest) }
        val listed = shortlist(offered.choices, manifest, state, profile, held, settings.now())
        rejected = rejected + listed.rejected
        if (listed.consent != null && consent == null) {
            val reason = "release ${offered.release} would void the enrolled templates; acceptSpace() allows that"
            consent = Ending(NEEDS_CONSENT, reason, space = listed.consent)
        }
        for ((choice, variant) in listed.tries) {
            val cost = fetch(listOf(variant.file) + manifest.assets.values, offered, downloader)
            cache.put(offered.manifest, signed.inputStream())
            val new = ModelSet(settings.contract, offered.release, variant.name, offered.manifest, choice.steppedDown)
                .copy(downloadedBytes = cost)
            cache.edit { it.copy(pending = new) }
            if (running != null) return Ending(PENDING, about = new)
            running = ensureLoaded()
            if (running != null) return Ending(ACTIVATED)
            val failure = lastFailure(cache.state(), variant, profile)
            rejected = rejected + (variant.name to (failure?.reason ?: "could not be tried"))
        }
        return null
    }

    /** Short of room, deletes leftovers, or the previous set too, but only if that makes enough. */
    private fun fetch(files: List<Blob>, offered: OfferedRelease, downloader: Downloader): Long = try {
        downloader.fetch(files, offered.patches)
    } catch (error: NoRoomException) {
        cache.editing {
            val state = listOf(cache.state(), cache.state().withoutPrevious())
                .find { spare(it, downloader).sumOf(File::length) >= error.missing } ?: throw error
            spare(state, downloader).forEach(File::delete) // first: a full disk has no room for a state file either
            cache.save(state)
        }
        downloader.fetch(files, offered.patches)
    }

    private fun withKeys(state: State): State {
        val trusted = settings.config.trustedKeys
        val keys = trusted.map(::keyHash).sorted()
        if (keys.containsAll(state.keys)) return state.copy(keys = keys)
        val stillSigned = state.sets.mapNotNull { held ->
            val signed = cache.signedManifest(held.manifest)
            unlessRefused { held.manifest.sha256 to if (held.bundled) manifestIn(signed) else verify(signed, trusted) }
        }
        return state.afterKeyRemoval(stillSigned.toMap()).copy(keys = keys)
    }

    /** The files that nothing in [state] needs. The caller holds [Cache.editing]. */
    private fun spare(state: State, downloader: Downloader): List<File> =
        cache.allBut(
            cache.filesOf(state.worthKeeping() + listOfNotNull(running)) + downloader.staged,
            downloader.unfinished,
        )

    private fun scheduled(ending: Ending): UpdateResult {
        val pause = (ending.error as? NetworkException)?.retryAfterS ?: 0.0
        val state = cache.edit { it.afterCheckIn(ending.error != null, pause, settings.now()) }
        val asked = offer?.takeIf { ending.error == null }?.checkAfterS?.toDouble() ?: pause
        return result(ending, nextCheckS(asked, state.failedUpdates, Random.nextDouble()))
    }

    private fun result(ending: Ending, checkAfterS: Double) = UpdateResult(
        status = ending.status,
        release = (ending.about ?: running)?.release,
        variant = (ending.about ?: running)?.variant,
        tier = offer?.tier,
        downloadedBytes = downloader?.received ?: 0,
        isPatched = downloader?.patched ?: false,
        reason = ending.reason,
        rejected = rejected,
        error = ending.error,
        space = ending.space,
        checkAfterS = checkAfterS,
    )
}
