package dev.shrinkship

// `state.json`: what a device holds and remembers about one model. Transitions.kt has each change to it. No I/O.

internal const val DAY_S = 86_400.0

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
 * It is [distrusted] once the app no longer trusts any key that signed it.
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
    )

    val label get() = "$variant of release $release"
    val hasPassed get() = passedOn.isNotEmpty()

    fun isSame(other: ModelSet?) = other != null && other.release == release && other.variant == variant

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

/**
 * [secret] decides the device's cohorts, and never leaves it. [keys] are the hashes of the keys last trusted.
 *
 * [attempts] counts each file's trials that began and never ended. [minReleases] is by contract. [space] is the
 * embedding space of the app's templates, and [acceptedSpace] one that the app has agreed to move to.
 * [withdrawn], [denied] and the budgets are from the last offer. [pause] is a wait that the server asked for.
 */
internal data class State(
    val secret: String,
    val active: ModelSet? = null,
    val previous: ModelSet? = null,
    val pending: ModelSet? = null,
    val attempts: Map<String, Long> = emptyMap(),
    val blocks: List<Block> = emptyList(),
    val keys: List<String> = emptyList(),
    val minReleases: Map<String, Long> = emptyMap(),
    val withdrawn: List<Long> = emptyList(),
    val denied: List<Denied> = emptyList(),
    val maxMemoryMb: Double? = null,
    val maxP95Ms: Double? = null,
    val space: String? = null,
    val acceptedSpace: String? = null,
    val failedUpdates: Long = 0,
    val pause: Period = Period(),
) {
    constructor(json: Json) : this(
        secret = json["secret"].sha256(),
        active = json.nullable("active")?.let(::ModelSet),
        previous = json.nullable("previous")?.let(::ModelSet),
        pending = json.nullable("pending")?.let(::ModelSet),
        attempts = json.optional("attempts")?.byHash { it.count() }.orEmpty(),
        blocks = json.optional("blocks")?.list { Block(it) }.orEmpty(),
        keys = json.optional("keys")?.list { it.sha256() }.orEmpty(),
        minReleases = json.optional("min_releases")?.byHash { it.count() }.orEmpty(),
        withdrawn = json.optional("withdrawn")?.list { it.count() }.orEmpty(),
        denied = json.optional("denied")?.list { Denied(it) }.orEmpty(),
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

    fun isRecalled(held: ModelSet) = held.release in withdrawn ||
        denied.any { it.variant == held.variant && (it.release == null || it.release == held.release) }

    fun inGoodStanding(held: ModelSet) =
        held.release >= minRelease(held.contract) && !isRecalled(held) && !held.distrusted

    /** The sets to run, best first. The active one is the last resort even if withdrawn, as it beats having none. */
    fun lineup(contract: String, bundled: List<ModelSet>): List<ModelSet> {
        val unseen = bundled.filter { each -> sets.none { it.manifest == each.manifest && it.variant == each.variant } }
        val good = (sets + unseen).filter(::inGoodStanding).sortedByDescending { it.release }
        return (good + listOfNotNull(active?.takeIf { it !in good })).filter { it.contract == contract }
    }

    /** The file's last failure under these conditions, whether or not its wait is over. */
    fun blockOn(file: Blob, conditions: String) = blocks.find { it.file == file.sha256 && it.conditions == conditions }

    /** Whether the variant would void the app's enrolled templates, and the app has not agreed to that. */
    fun needsConsent(variant: SignedVariant): Boolean {
        if (space == null || variant.space == null) return false
        return variant.space != space && variant.space != acceptedSpace && space !in variant.crossThresholds
    }

    /** The sets held, and newer ones that only missed a budget and may be tried again. */
    fun worthKeeping(): List<ModelSet> = sets + blocks
        .filter { it.verdict.isBudgetMiss }
        .map { it.set }
        .filter { it.release > (active?.release ?: -1) && inGoodStanding(it) }

    /** Whether an earlier trial of any of the release's variants ended in this verdict. */
    fun hasHad(release: Long, verdict: Verdict): Boolean = when {
        verdict == Verdict.PASSED -> sets.any { it.release == release && it.hasPassed }
        else -> blocks.any { it.set.release == release && it.verdict == verdict }
    }

    fun toJson() = mapOf(
        "secret" to secret,
        "active" to active?.toJson(),
        "previous" to previous?.toJson(),
        "pending" to pending?.toJson(),
        "attempts" to attempts,
        "blocks" to blocks.map(Block::toJson),
        "keys" to keys,
        "min_releases" to minReleases,
        "withdrawn" to withdrawn,
        "denied" to denied.map(Denied::toJson),
        "max_memory_mb" to maxMemoryMb,
        "max_p95_ms" to maxP95Ms,
        "space" to space,
        "accepted_space" to acceptedSpace,
        "failed_updates" to failedUpdates,
        "pause" to pause.toJson(),
        "format" to FORMAT,
    )
}
