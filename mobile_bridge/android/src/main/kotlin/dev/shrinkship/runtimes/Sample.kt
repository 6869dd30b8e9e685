package dev.shrinkship.runtimes

import dev.shrinkship.Contract
import dev.shrinkship.Tensor
import dev.shrinkship.TensorSpec
import dev.shrinkship.protocol.Bound
import dev.shrinkship.protocol.Probe
import dev.shrinkship.protocol.Sample
import kotlin.math.abs
import kotlin.math.floor

// The trial's sample. Its inputs are generated from seeds, so they cost no download and hold none of the user's data.

private const val KEPT_VALUES = 16

internal fun sampleInputs(contract: Contract, seed: Long): List<Tensor> =
    probeInputs(contract, Probe(seed, 1), emptyList())

internal fun probeInputs(contract: Contract, probe: Probe, ranges: List<Pair<Double, Double>?>): List<Tensor> =
    contract.inputs.mapIndexed { index, spec ->
        val low = spec.low ?: spec.high?.minus(1) ?: 0.0
        val range = ranges.getOrNull(index)
        noise(spec, range ?: (low to (spec.high ?: (low + 1))), probe.seed + index, if (range == null) 1 else probe.run)
    }

/** Whether a model that gave [got] for the sample's seed is correct. [engine] is called on each probe. */
internal fun Sample.passes(contract: Contract, got: List<Tensor>, engine: Engine): Boolean =
    matches(got, probes.asSequence().map { engine.run(probeInputs(contract, it, ranges)) })

/** [got] is for the sample's seed. The outputs for its probes are read one call at a time, as they may be large. */
internal fun Sample.matches(got: List<Tensor>, probed: Sequence<List<Tensor>>): Boolean {
    val near = got.size == outputs.size && got.size == tolerances.size && got.indices.all { index ->
        val kept = keptValues(got[index])
        kept.size == outputs[index].size &&
            kept.zip(outputs[index]).all { (own, signed) -> abs(own - signed) <= tolerances[index] }
    }
    if (!near) return false
    val allowed = LongArray(checks.size) { checks[it].misses }
    for ((call, given) in (sequenceOf(got) + probed).withIndex()) {
        for ((place, check) in checks.withIndex()) {
            allowed[place] -= check.bounds.count { it.call == call.toLong() && !it.holds(given, check.output) }.toLong()
        }
    }
    return allowed.all { it >= 0 }
}

private fun Bound.holds(outputs: List<Tensor>, output: Long): Boolean =
    output < outputs.size && outputs[output.toInt()].let { index < it.size && it[index.toInt()] in low..high }

/** The evenly spaced values of an output that a manifest keeps. */
private fun keptValues(output: Tensor): List<Double> =
    (0 until output.size step maxOf(output.size / KEPT_VALUES, 1)).take(KEPT_VALUES).map(output::get)

/** MurmurHash3's 32-bit finaliser over a counter, spread across the input's range. */
private fun noise(spec: TensorSpec, range: Pair<Double, Double>, seed: Long, run: Int): Tensor {
    val (low, high) = range
    return Tensor.generate(spec.dtype, spec.shape) { index ->
        var bits = (index / run).toUInt() + seed.toUInt() * 0x9E3779B9u
        bits = (bits xor (bits shr 16)) * 0x85EBCA6Bu
        bits = (bits xor (bits shr 13)) * 0xC2B2AE35u
        val share = (bits xor (bits shr 16)).toDouble() / (1L shl 32)
        if (spec.dtype.isFloat) low + share * (high - low) else floor(low + share * (high - low + 1))
    }
}
