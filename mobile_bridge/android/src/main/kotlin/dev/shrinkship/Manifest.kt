package dev.shrinkship

/** The trial's synthetic input, as a seed, and a few values of each output that it must give. */
internal data class Sample(val seed: Long, val outputs: List<List<Double>>, val tolerances: List<Double>) {
    constructor(json: Json) : this(
        seed = json["seed"].count(),
        outputs = json["outputs"].list { values -> values.list { it.number() } },
        tolerances = json["tolerances"].list { it.number() },
    )
}

/**
 * One runnable file. An embedding model has a match [threshold] and a [space]. Templates enrolled in another space
 * still match only if [crossThresholds] has a threshold for that space.
 */
internal class SignedVariant(json: Json) {
    val name = json["name"].name()
    val file = Blob(json["file"])
    val runtime = json["runtime"].text()
    val runtimeVersion = json["runtime_version"].text()
    val backends = json["backends"].list { it.text() }
    val metric = json["metric"].number()
    val peakMemoryBytes = json["peak_memory_bytes"].count()
    val p95Ms = json["p95_ms"].number()
    val sample = Sample(json["sample"])
    val threshold = json.nullable("threshold")?.number()
    val space = json.nullable("space")?.text()
    val crossThresholds = json.optional("cross_thresholds")?.byText { it.number() }.orEmpty()

    fun thresholdFor(enrolled: String?): Double? =
        if (space == null || space == enrolled) threshold else crossThresholds[enrolled]
}

/** One release, as the publisher signs it. Higher metrics are better. */
internal class Manifest(json: Json) {
    val model = json["model"].name()
    val release = json["release"].count()
    val minRelease = json["min_release"].count()
    val contractHash = json["contract_hash"].sha256()
    val contract = Contract(json["contract"])
    val variants = json["variants"].list { SignedVariant(it) }
    val assets = json["assets"].byName { Blob(it) }

    /** No device runs a variant that scores under this. */
    val lowestFloor = json["floors"].byName { it.number() }.values.minOrNull() ?: Double.NEGATIVE_INFINITY
}
