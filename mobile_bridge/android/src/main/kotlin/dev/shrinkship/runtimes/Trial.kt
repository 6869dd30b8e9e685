package dev.shrinkship.runtimes

import dev.shrinkship.Tensor
import dev.shrinkship.millisecondsSince
import dev.shrinkship.stopIfCancelled
import java.io.File
import kotlin.math.sqrt

private const val WARM_UP = 2
private const val MIN_RUNS = 20
private const val MAX_RUNS = 400
private const val USUAL_MS = 200
private const val CLOSE_CALL_MS = 10_000

/** A loaded model file, and how it does on this device. Whoever gets one closes its [engine]. */
internal class Trial(
    val engine: Engine,
    val outputs: List<Tensor>,
    val peakMemoryBytes: Long,
    val timesMs: List<Double>,
)

/** Memory is what the model adds to the runtime's, which has started by now. */
internal fun runTrial(runtime: String, file: File, inputs: List<Tensor>, maxP95Ms: Double?): Trial {
    val memory = MemoryMeter()
    val engine = Engines.load(runtime, file)
    return engine.closedOnFailure {
        val outputs = List(WARM_UP) { engine.run(inputs) }.last()
        val peakMemoryBytes = memory.addedBytes()
        val times = sampleTimes(maxP95Ms) {
            stopIfCancelled()
            val started = System.nanoTime()
            engine.run(inputs)
            millisecondsSince(started)
        }
        Trial(engine, outputs, peakMemoryBytes, times)
    }
}

/** Times calls for a short while, or for longer if the p95 is too close to the budget for a few calls to tell. */
internal fun sampleTimes(maxP95Ms: Double?, timedCall: () -> Double): List<Double> {
    val times = ArrayList<Double>()
    do {
        repeat(MIN_RUNS) { times += timedCall() }
        val close = maxP95Ms != null && quantile(times, 0.5) <= maxP95Ms && maxP95Ms < 1.15 * p95AtMost(times)
    } while (times.size < MAX_RUNS && times.sum() <= if (close) CLOSE_CALL_MS else USUAL_MS)
    return times
}

/** An upper confidence bound on the p95, which is compared with the budget. It holds five times in six. */
internal fun p95AtMost(times: List<Double>): Double = quantile(times, minOf(0.95 + sqrt(0.95 * 0.05 / times.size), 1.0))

internal fun quantile(values: List<Double>, share: Double): Double {
    val sorted = values.sorted()
    val position = share * sorted.lastIndex
    val below = position.toInt()
    return sorted[below] + (position - below) * (sorted[minOf(below + 1, sorted.lastIndex)] - sorted[below])
}

/** No collector frees a model's native memory, so an engine must not be dropped by an exception. */
internal fun <T> Engine?.closedOnFailure(action: () -> T): T = try {
    action()
} catch (error: Throwable) {
    this?.close()
    throw error
}
