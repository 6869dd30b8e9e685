package dev.shrinkship

import kotlin.math.abs
import kotlin.math.floor

// The trial's sample. Its input is grown from a seed, so it costs no download and holds none of the user's data.

private const val KEPT_VALUES = 16

internal fun sampleInputs(contract: Contract, seed: Long): List<Tensor> =
    contract.inputs.mapIndexed { index, spec -> noise(spec, seed + index) }

internal fun Sample.matches(got: List<Tensor>): Boolean =
    got.size == outputs.size && got.size == tolerances.size && got.indices.all { index ->
        val kept = keptValues(got[index])
        kept.size == outputs[index].size &&
            kept.zip(outputs[index]).all { (own, signed) -> abs(own - signed) <= tolerances[index] }
    }

/** The evenly spaced values of an output that a manifest keeps. */
private fun keptValues(output: Tensor): List<Double> =
    (0 until output.size step maxOf(output.size / KEPT_VALUES, 1)).take(KEPT_VALUES).map(output::get)

/** MurmurHash3's 32-bit finaliser over a counter, spread across the input's range. */
private fun noise(spec: TensorSpec, seed: Long): Tensor {
    val low = spec.low ?: spec.high?.minus(1) ?: 0.0
    val high = spec.high ?: (low + 1)
    return Tensor.generate(spec.dtype, spec.shape) { index ->
        var bits = index.toUInt() + seed.toUInt() * 0x9E3779B9u
        bits = (bits xor (bits shr 16)) * 0x85EBCA6Bu
        bits = (bits xor (bits shr 13)) * 0xC2B2AE35u
        val share = (bits xor (bits shr 16)).toDouble() / (1L shl 32)
        if (spec.dtype.isFloat) low + share * (high - low) else floor(low + share * (high - low + 1))
    }
}
