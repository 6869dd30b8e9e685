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
    public val name: String = json["name"].text()
    public val dtype: DType = json["dtype"].oneOf(DType.entries)

    /** The shape, or with [minShape] the largest one. */
    public val shape: List<Int> = shapeOf(json["shape"])

    /** If given, each dimension runs from here up to [shape]. */
    public val minShape: List<Int>? = json.nullable("min_shape")?.let(::shapeOf)

    /** The least value allowed, if there is one. */
    public val low: Double? = json.nullable("low")?.number()

    /** The greatest value allowed, if there is one. */
    public val high: Double? = json.nullable("high")?.number()

    /** [input] as the runtime can safely take it. */
    internal fun checked(input: Tensor): Tensor {
        fun refuse(problem: String): Nothing = throw InputException("input '$name' $problem; the model takes $this")
        if (!allows(input.shape)) refuse("has shape ${input.shape}")
        val cast = input.cast(dtype)
        // Casting within a kind only: pixels given as uint8 to a float model were most likely never scaled.
        val fits = when {
            input.dtype == dtype -> true
            dtype.isInteger -> input.dtype.isInteger && (0 until input.size).all { cast[it] == input[it] }
            else -> dtype.isFloat && input.dtype.isFloat
        }
        if (!fits) refuse("is ${input.dtype}")
        if (low != null || high != null) {
            val least = low ?: Double.NEGATIVE_INFINITY
            val most = high ?: Double.POSITIVE_INFINITY
            for (index in 0 until input.size) {
                // Written so that NaN fails too.
                if (input[index] !in least..most) refuse("has the value ${input[index].spelled(10)} at $index")
            }
        }
        return cast
    }

    private fun allows(sizes: List<Int>): Boolean {
        val smallest = minShape ?: return sizes == shape
        return sizes.size == shape.size && sizes.indices.all { sizes[it] in smallest.getOrElse(it) { 0 }..shape[it] }
    }

    override fun toString(): String {
        val sizes = (minShape ?: shape).zip(shape) { least, most -> if (least == most) "$most" else "$least..$most" }
        val text = "$dtype$sizes"
        if (low == null && high == null) return text
        return "$text with values from ${low?.spelled(10) ?: "-inf"} to ${high?.spelled(10) ?: "inf"}"
    }
}

/** What an app's code relies on. `device.json` pins its hash, so no update changes it. */
public class Contract internal constructor(json: Json) {
    public val inputs: List<TensorSpec> = json["inputs"].list { TensorSpec(it) }
    public val outputs: List<TensorSpec> = json["outputs"].list { TensorSpec(it) }

    /** Names what shapes cannot, such as a tokenizer. */
    public val meaning: String = json.optional("meaning")?.text().orEmpty()

    /** What the app may pass to [Model.recordOutcome]. */
    public val outcomes: List<String> = json.optional("outcomes")?.list(MAX_OUTCOMES) { it.name() }.orEmpty()

    /** The check that keeps input outside the contract away from native code. */
    internal fun checked(given: Array<out Tensor>): List<Tensor> {
        if (given.size != inputs.size) {
            val names = inputs.joinToString { it.name }
            throw InputException("the model takes ${inputs.size} input(s) ($names), and got ${given.size}")
        }
        return inputs.mapIndexed { index, spec -> spec.checked(given[index]) }
    }
}

private fun shapeOf(json: Json) = json.list(MAX_RANK) { it.count(Int.MAX_VALUE.toLong()).toInt() }
