package dev.shrinkship

import dev.shrinkship.protocol.Json
import dev.shrinkship.protocol.spelled

private const val MAX_RANK = 8
private const val MAX_OUTCOMES = 8

/**
 * One input or output of a model. It prints as errors spell it, such as `int64[1, 1..16] with values from 0 to
 * 7999`.
 */
public class TensorSpec internal constructor(json: Json) {
    /** The name that the publisher gave it. */
    public val name: String = json["name"].text()

    /** The type of its values. */
    public val dtype: DType = json["dtype"].oneOf(DType.entries)

    /** The shape, or with [minShape] the largest one. */
    public val shape: List<Int> = shapeOf(json["shape"])

    /** The smallest shape, if sizes may vary. Each dimension then runs from here up to [shape]. */
    public val minShape: List<Int>? = json.nullable("min_shape")?.let(::shapeOf)

    /** The least value allowed, if there is one. */
    public val low: Double? = json.nullable("low")?.number()

    /** The greatest value allowed, if there is one. */
    public val high: Double? = json.nullable("high")?.number()

    override fun toString(): String {
        val sizes = (minShape ?: shape).zip(shape) { least, most -> if (least == most) "$most" else "$least..$most" }
        val text = "$dtype$sizes"
        if (low == null && high == null) return text
        return "$text with values from ${low?.spelled(10) ?: "-inf"} to ${high?.spelled(10) ?: "inf"}"
    }
}

/** The inputs and outputs that an app's code relies on. `device.json` pins its hash, so no update changes it. */
public class Contract internal constructor(json: Json) {
    /** What [Model.run] takes, in order. */
    public val inputs: List<TensorSpec> = json["inputs"].list { TensorSpec(it) }

    /** What [Model.run] returns, in order. */
    public val outputs: List<TensorSpec> = json["outputs"].list { TensorSpec(it) }

    /** What the tensors stand for, where shapes cannot tell, such as the name of a tokenizer. It may be empty. */
    public val meaning: String = json.optional("meaning")?.text().orEmpty()

    /** The names that the app may pass to [Model.recordOutcome]. */
    public val outcomes: List<String> = json.optional("outcomes")?.list(MAX_OUTCOMES) { it.name() }.orEmpty()
}

private fun shapeOf(json: Json) = json.list(MAX_RANK) { it.count(Int.MAX_VALUE.toLong()).toInt() }
