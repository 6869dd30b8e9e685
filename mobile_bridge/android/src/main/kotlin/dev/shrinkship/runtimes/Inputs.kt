package dev.shrinkship.runtimes

import dev.shrinkship.Contract
import dev.shrinkship.InputException
import dev.shrinkship.Tensor
import dev.shrinkship.TensorSpec
import dev.shrinkship.protocol.spelled

/** The check that keeps input outside the contract away from native code. */
internal fun checkInputs(contract: Contract, given: Array<out Tensor>): List<Tensor> {
    val specs = contract.inputs
    if (given.size != specs.size) {
        val names = specs.joinToString { it.name }
        throw InputException("the model takes ${specs.size} input(s) ($names), and got ${given.size}")
    }
    return specs.mapIndexed { index, spec -> checkInput(spec, given[index]) }
}

/** [input] as the runtime can safely take it. */
internal fun checkInput(spec: TensorSpec, input: Tensor): Tensor = with(spec) {
    fun refuse(problem: String): Nothing = throw InputException("input '$name' $problem; the model takes $spec")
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
    cast
}

private fun TensorSpec.allows(sizes: List<Int>): Boolean {
    val smallest = minShape ?: return sizes == shape
    return sizes.size == shape.size && sizes.indices.all { sizes[it] in smallest.getOrElse(it) { 0 }..shape[it] }
}
