package dev.shrinkship.protocol

import dev.shrinkship.Contract

internal const val MAX_MANIFEST_BYTES = 4L * MB
private const val MAX_PROBES = 64

/** A further synthetic input. In the inputs that the sample has a range for, each value comes [run] times. */
internal class Probe(val seed: Long, val run: Int) {
    constructor(json: Json) : this(json[0].count(), json[1].count(Int.MAX_VALUE.toLong(), min = 1).toInt())
}

/** Where the value at a flat [index] must lie. Call 0 is on the sample's seed, and call 1 on its first probe. */
internal class Bound(json: Json) {
    val call = json[0].count()
    val index = json[1].count()
    val low = json[2].number()
    val high = json[3].number()
}

/** Bounds on one output, of which at most [misses] may fail. */
internal class Check(json: Json) {
    val output = json["output"].count()
    val misses = json["misses"].count()
    val bounds = json["bounds"].list { Bound(it) }
}

/**
 * The trial's synthetic inputs, as seeds, and what a correct runtime gives for them.
 *
 * [outputs] has evenly spaced values of each output for [seed]. They tell little of an output that is mostly zeros,
 * so [checks] bound the most distinctive values.
 * [ranges] has, for each input, the range of the probes' values, or null to take the contract's.
 */
internal class Sample(json: Json) {
    val seed = json["seed"].count()
    val outputs = json["outputs"].list { values -> values.list { it.number() } }
    val tolerances = json["tolerances"].list { it.number() }
    val probes = json.optional("probes")?.list(MAX_PROBES) { Probe(it) }.orEmpty()
    val ranges = json.optional("ranges")?.list(item = ::rangeOf).orEmpty()
    val checks = json.optional("checks")?.list { Check(it) }.orEmpty()
}

internal fun rangeOf(json: Json): Pair<Double, Double>? = json.orNull()?.let { it[0].number() to it[1].number() }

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
