package dev.shrinkship.rules

import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.Denied
import dev.shrinkship.protocol.FORMAT
import dev.shrinkship.protocol.Json
import dev.shrinkship.protocol.Profile
import dev.shrinkship.protocol.SignedVariant
import dev.shrinkship.protocol.Verdict
import dev.shrinkship.protocol.spelled

// `state.json`: what a device holds and remembers about one model. Transitions.kt has each change to it. No I/O.

internal const val MAX_SLOW_DAYS = 3
private const val MAX_DEATHS = 2

// A model that hangs is only ever ended by its user, so orderly exits have a limit too.
private const val MAX_ATTEMPTS = 8
private const val CRASH_RETRIES = 2
private val CRASH_RETRY_WAITS_S = listOf(0.0, 60.0, 240.0, 960.0, 3600.0)

/** A wait. It also ends if the clock is set to before its start, so that a wrong clock cannot prolong it. */
internal data class Period(val start: Double = 0.0, val seconds: Double = 0.0) {
    constructor(json: Json) : this(json.optional("start")?.number() ?: 0.0, json.optional("seconds")?.number() ?: 0.0)

    fun left(now: Double): Double = if (now >= start) maxOf(start + seconds - now, 0.0) else 0.0

    fun toJson() = mapOf("start" to start, "seconds" to seconds)
}

/**
 * One variant of a release with its assets. The signed [manifest] names their files.
 *
 * [passedOn] is the runtime and version on which it last passed a trial, at [p95Ms]. Of its [calls] on [day],
 * [slowCalls] missed the latency budget; [slowDays] counts the slow days in a row before that one.
 * It is [distrusted] once the app no longer trusts any key that signed it, and [foreign] if it may have come
 * from a server that the app no longer uses.
 * [selectedFor] is the tier and budgets under which it was chosen. During [stay] the device does not go back to the
 * variant that it left for being slow in use.
 */
internal data class ModelSet(
    val contract: String,
    val release: Long,
    val variant: String,
    val manifest: Blob,
    val steppedDown: String? = null,
    val bundled: Boolean = false,
    val downloadedBytes: Long = 0,
    val passedOn: String = "",
    val p95Ms: Double = 0.0,
    val day: Long = 0,
    val calls: Long = 0,
    val slowCalls: Double = 0.0,
    val slowDays: Long = 0,
    val distrusted: Boolean = false,
    val foreign: Boolean = false,
    val selectedFor: String = "",
    val stay: Period = Period(),
) {
    constructor(json: Json) : this(
        contract = json["contract"].sha256(),
        release = json["release"].count(),
        variant = json["variant"].name(),
        manifest = Blob(json["manifest"]),
        steppedDown = json.nullable("stepped_down")?.name(),
        bundled = json.optional("bundled")?.flag() ?: false,
        downloadedBytes = json.optional("downloaded_bytes")?.count() ?: 0,
        passedOn = json.optional("passed_on")?.text().orEmpty(),
        p95Ms = json.optional("p95_ms")?.number() ?: 0.0,
        day = json.optional("day")?.long() ?: 0,
        calls = json.optional("calls")?.count() ?: 0,
        slowCalls = json.optional("slow_calls")?.number() ?: 0.0,
        slowDays = json.optional("slow_days")?.count() ?: 0,
        distrusted = json.optional("distrusted")?.flag() ?: false,
        foreign = json.optional("foreign")?.flag() ?: false,
        selectedFor = json.optional("selected_for")?.text().orEmpty(),
        stay = json.optional("stay")?.let(::Period) ?: Period(),
    )

    val label get() = "$variant of release $release"
    val hasPassed get() = passedOn.isNotEmpty()

    fun isSame(other: ModelSet?) = other != null && other.manifest == manifest && other.variant == variant

    fun toJson() = mapOf(
        "contract" to contract,
        "release" to release,
        "variant" to variant,
        "manifest" to manifest.toJson(),
        "stepped_down" to steppedDown,
        "bundled" to bundled,
        "downloaded_bytes" to downloadedBytes,
        "passed_on" to passedOn,
        "p95_ms" to p95Ms,
        "day" to day,
        "calls" to calls,
        "slow_calls" to slowCalls,
        "slow_days" to slowDays,
        "distrusted" to distrusted,
        "foreign" to foreign,
        "selected_for" to selectedFor,
        "stay" to stay.toJson(),
    )
}

/** A file that failed its trial. The block holds only under the same [conditions]: runtime and budgets. */
internal data class Block(
    val file: String,
    val set: ModelSet,
    val conditions: String,
    val verdict: Verdict,
    val reason: String,
    val failures: Long,
    val period: Period,
) {
    constructor(json: Json) : this(
        file = json["file"].sha256(),
        set = ModelSet(json["set"]),
        conditions = json["conditions"].text(),
        verdict = json["verdict"].oneOf(Verdict.entries),
        reason = json["reason"].text(),
        failures = json["failures"].count(),
        period = Period(json["period"]),
    )

    /** Whether the same trial could pass at a quieter moment. */
    val mayPassLater get() = verdict.isBudgetMiss || (verdict == Verdict.CRASHED && failures <= CRASH_RETRIES)

    fun toJson() = mapOf(
        "file" to file,
        "set" to set.toJson(),
        "conditions" to conditions,
        "verdict" to "$verdict",
        "reason" to reason,
        "failures" to failures,
        "period" to period.toJson(),
    )
}

/** The trial that the process [pid] began [at] that time, and has not ended. */
internal data class OnTrial(val file: String, val pid: Long, val at: Double) {
    constructor(json: Json) : this(json["file"].sha256(), json["pid"].count(), json["at"].number())

    fun toJson() = mapOf("file" to file, "pid" to pid, "at" to at)
}

/**
 * [secret] decides the device's cohorts, and never leaves it. [keys] are the hashes of the keys last trusted.
 *
 * [origin] stands for the server that all this came from, and [foreignBundle] is the manifest that the app bundled
 * when that last changed. [attempts] counts each file's trials that began and never ended, and [orderlyExits] those
 * of them in which the app was closed. [minReleases] is by contract. [space] is the embedding space of the app's
 * templates, and [acceptedSpace] one that the app has agreed to move to.
 * [withdrawn], [denied], [tier] and the budgets are from the last offer. [pause] is a wait that the server asked for.
 */
internal data class State(
    val secret: String,
    val origin: String? = null,
    val foreignBundle: String? = null,
    val active: ModelSet? = null,
    val previous: ModelSet? = null,
    val pending: ModelSet? = null,
    val attempts: Map<String, Long> = emptyMap(),
    val orderlyExits: Map<String, Long> = emptyMap(),
    val onTrial: OnTrial? = null,
    val blocks: List<Block> = emptyList(),
    val keys: List<String> = emptyList(),
    val minReleases: Map<String, Long> = emptyMap(),
    val withdrawn: List<Long> = emptyList(),
    val denied: List<Denied> = emptyList(),
    val tier: String? = null,
    val maxMemoryMb: Double? = null,
    val maxP95Ms: Double? = null,
    val space: String? = null,
    val acceptedSpace: String? = null,
    val failedUpdates: Long = 0,
    val pause: Period = Period(),
) {
    constructor(json: Json) : this(
        secret = json["secret"].sha256(),
        origin = json.nullable("origin")?.sha256(),
        foreignBundle = json.nullable("foreign_bundle")?.sha256(),
        active = json.nullable("active")?.let(::ModelSet),
        previous = json.nullable("previous")?.let(::ModelSet),
        pending = json.nullable("pending")?.let(::ModelSet),
        attempts = json.optional("attempts")?.byHash { it.count() }.orEmpty(),
        orderlyExits = json.optional("orderly_exits")?.byHash { it.count() }.orEmpty(),
        onTrial = json.nullable("on_trial")?.let(::OnTrial),
        blocks = json.optional("blocks")?.list { Block(it) }.orEmpty(),
        keys = json.optional("keys")?.list { it.sha256() }.orEmpty(),
        minReleases = json.optional("min_releases")?.byHash { it.count() }.orEmpty(),
        withdrawn = json.optional("withdrawn")?.list { it.count() }.orEmpty(),
        denied = json.optional("denied")?.list { Denied(it) }.orEmpty(),
        tier = json.nullable("tier")?.name(),
        maxMemoryMb = json.nullable("max_memory_mb")?.number(),
        maxP95Ms = json.nullable("max_p95_ms")?.number(),
        space = json.nullable("space")?.text(),
        acceptedSpace = json.nullable("accepted_space")?.text(),
        failedUpdates = json.optional("failed_updates")?.count() ?: 0,
        pause = json.optional("pause")?.let(::Period) ?: Period(),
    )

    val sets get() = listOfNotNull(pending, active, previous)

    fun minRelease(contract: String): Long = minReleases[contract] ?: 0

    /** A budget that the app leaves out is the tier's. */
    fun withBudgets(profile: Profile) =
        profile.copy(maxMemoryMb = profile.maxMemoryMb ?: maxMemoryMb, maxP95Ms = profile.maxP95Ms ?: maxP95Ms)

    fun budgetsText(profile: Profile): String =
        with(withBudgets(profile)) { "mb=${(maxMemoryMb ?: 0.0).spelled()},ms=${(maxP95Ms ?: 0.0).spelled()}" }

    /** What a set's [ModelSet.selectedFor] is compared with. */
    fun selectionTerms(profile: Profile): String = "${tier.orEmpty()},${budgetsText(profile)}"

    /** Whether its release is withdrawn or its variant is denied. */
    fun isRecalled(held: ModelSet) = held.release in withdrawn ||
        denied.any { it.variant == held.variant && (it.release == null || it.release == held.release) }

    /** Whether a set may run: it is not recalled, below `min_release`, or signed only by a dropped key. */
    fun isAllowed(held: ModelSet) =
        held.release >= minRelease(held.contract) && !isRecalled(held) && !held.distrusted

    /** Whether the device has to stop running a set as soon as it has another. The state's record of it is newer. */
    fun mustLeave(running: ModelSet) = !isAllowed(listOf(active, previous).find(running::isSame) ?: running)

    /** Whether the active set has been recalled. A change of key or server is no reason to void the templates. */
    fun waivesConsent(contract: String) = active != null && active.contract == contract && isRecalled(active)

    /** The sets to run, best first. The active one is the last resort even if withdrawn, as it beats having none. */
    fun runOrder(contract: String, bundled: List<ModelSet>): List<ModelSet> {
        val unseen = bundled.filter { sets.none(it::isSame) }
            .map { it.copy(foreign = it.manifest.sha256 == foreignBundle) }
        val good = (sets + unseen).filter(::isAllowed).sortedWith(compareBy({ it.foreign }, { -it.release }))
        return (good + listOfNotNull(active?.takeIf { it !in good })).filter { it.contract == contract }
    }

    /** The file's last failure under these conditions, whether or not its wait is over. */
    fun blockOn(file: Blob, conditions: String) = blocks.find { it.file == file.sha256 && it.conditions == conditions }

    /**
     * The sets that a device with nothing else to run tries again, though its process died in their trials.
     * A user or the system may have ended it. The waits give an app that does crash the time to fetch another model.
     */
    fun crashRetries(contract: String, now: Double): List<ModelSet> = blocks
        .filter {
            val waitS = CRASH_RETRY_WAITS_S[it.failures.coerceIn(1L, CRASH_RETRY_WAITS_S.size.toLong()).toInt() - 1]
            it.verdict == Verdict.CRASHED && Period(it.period.start, waitS).left(now) == 0.0
        }
        .map { it.set }
        .filter { it.contract == contract && (isAllowed(it) || it.isSame(active)) }

    /** The verdict on a file whose trials keep not ending, or null while it gets another. */
    fun unfinishedVerdict(file: Blob): Verdict? {
        val begun = attempts[file.sha256] ?: 0
        val crashedBefore = blocks.any { it.file == file.sha256 && it.verdict == Verdict.CRASHED }
        if (begun - (orderlyExits[file.sha256] ?: 0) >= if (crashedBefore) 1 else MAX_DEATHS) return Verdict.CRASHED
        return Verdict.SLOW.takeIf { begun >= MAX_ATTEMPTS }
    }

    /** Whether the variant would void the app's enrolled templates, and the app has not agreed to that. */
    fun needsConsent(variant: SignedVariant) = staleSpace(space, variant) != null && variant.space != acceptedSpace

    /** The sets held, and those that failed but may be tried again. */
    fun setsToKeep(): List<ModelSet> = sets + blocks
        .filter { it.mayPassLater || (it.verdict == Verdict.CRASHED && active == null) }
        .map { it.set }
        .filter { it.release >= (active?.release ?: 0) && isAllowed(it) }

    /** Whether an earlier trial of any of the release's variants ended in this verdict. */
    fun hadVerdict(release: Long, verdict: Verdict): Boolean = when {
        verdict == Verdict.PASSED -> sets.any { it.release == release && it.hasPassed }
        else -> blocks.any { it.set.release == release && it.verdict == verdict }
    }

    fun toJson() = mapOf(
        "secret" to secret,
        "origin" to origin,
        "foreign_bundle" to foreignBundle,
        "active" to active?.toJson(),
        "previous" to previous?.toJson(),
        "pending" to pending?.toJson(),
        "attempts" to attempts,
        "orderly_exits" to orderlyExits,
        "on_trial" to onTrial?.toJson(),
        "blocks" to blocks.map(Block::toJson),
        "keys" to keys,
        "min_releases" to minReleases,
        "withdrawn" to withdrawn,
        "denied" to denied.map(Denied::toJson),
        "tier" to tier,
        "max_memory_mb" to maxMemoryMb,
        "max_p95_ms" to maxP95Ms,
        "space" to space,
        "accepted_space" to acceptedSpace,
        "failed_updates" to failedUpdates,
        "pause" to pause.toJson(),
        "format" to FORMAT,
    )
}

/** The space of the [enrolled] templates, if the variant's outputs cannot be matched with them. */
internal fun staleSpace(enrolled: String?, variant: SignedVariant): String? =
    enrolled?.takeUnless { variant.space == null || variant.space == it || it in variant.crossThresholds }
