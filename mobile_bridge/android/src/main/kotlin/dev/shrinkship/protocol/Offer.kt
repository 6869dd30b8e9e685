package dev.shrinkship.protocol

internal const val COHORTS = 100_000
internal const val MAX_DENIED = 256

/** [file] turns the file with hash [base] into [target]. A full download has the empty file as its base. */
internal class Patch(json: Json) {
    val base = json["base"].sha256()
    val target = Blob(json["target"])
    val file = Blob(json["file"])
    val format = json["format"].long()

    val isFull get() = base == Blob.EMPTY.sha256
}

/** A variant to try. [steppedDown] names the lower tier whose floor it meets, if it misses the device's own. */
internal class Choice(json: Json) {
    val variant = json["variant"].name()
    val steppedDown = json.nullable("stepped_down")?.name()
}

/** [manifest] is the signed envelope. [choices] are ranked, and [rejected] says why each other variant lost. */
internal class OfferedRelease(json: Json) {
    val release = json["release"].count()
    val manifest = Blob(json["manifest"])
    val choices = json["choices"].list { Choice(it) }
    val patches = json["patches"].list { Patch(it) }
    val rejected = json["rejected"].byName { it.text() }
}

/** A variant that this device must leave, in one release or in all. */
internal data class Denied(val variant: String, val release: Long?) {
    constructor(json: Json) : this(json["variant"].name(), json.nullable("release")?.count())

    fun toJson() = mapOf("variant" to variant, "release" to release)
}

/**
 * The server's answer to a profile. It is not signed, and only points at manifests that are.
 * `docs/reference/protocol.md` has the fields.
 */
internal class Offer(json: Json) {
    val tier = json["tier"].orNull()?.name()
    val stable = json.nullable("stable")?.let(::OfferedRelease)
    val candidate = json.nullable("candidate")?.let(::OfferedRelease)
    val cohorts = json.optional("cohorts")?.count() ?: 0
    val withdrawn = json.optional("withdrawn")?.list { it.count() }.orEmpty()
    val denied = json.optional("denied")?.list { Denied(it) }.orEmpty()
    val maxMemoryMb = json.nullable("max_memory_mb")?.number()
    val maxP95Ms = json.nullable("max_p95_ms")?.number()
    val files = json["files"].text()
    val urls = json.optional("urls")?.byHash { it.text() }.orEmpty()
    val checkAfterS = json["check_after_s"].count()
    val note = json.optional("note")?.text().orEmpty()
}
