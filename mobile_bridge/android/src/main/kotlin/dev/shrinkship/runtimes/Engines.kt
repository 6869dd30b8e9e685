package dev.shrinkship.runtimes

import dev.shrinkship.EngineException
import dev.shrinkship.Tensor
import dev.shrinkship.protocol.EXECUTORCH
import dev.shrinkship.protocol.ONNXRUNTIME
import java.io.Closeable
import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder

/**
 * A loaded model: tensors in, tensors of the caller's own out. It throws only [EngineException].
 *
 * Calls take turns, and [close] waits for the one in progress. It trusts its input: the contract's check comes first.
 */
internal abstract class Engine(private val runtime: String) : Closeable {
    private var closed = false
    private val buffers = HashMap<Int, ByteBuffer>()

    @Synchronized
    fun run(inputs: List<Tensor>): List<Tensor> = guarded("$runtime could not run the model") {
        check(!closed) { "it is closed" }
        execute(inputs, inputs.mapIndexed(::staged))
    }

    @Synchronized
    final override fun close() {
        if (closed) return
        closed = true
        buffers.clear()
        guarded("$runtime could not free the model") { free() }
    }

    /** [values] holds each input's bytes, in a direct buffer of exactly their size. */
    protected abstract fun execute(inputs: List<Tensor>, values: List<ByteBuffer>): List<Tensor>

    protected abstract fun free()

    // Direct buffers are slow to allocate and late to be freed, so each input keeps its own. That also keeps them
    // alive for ExecuTorch, which holds on to their addresses.
    private fun staged(index: Int, input: Tensor): ByteBuffer {
        val bytes = input.toByteBuffer()
        val size = bytes.remaining()
        val kept = buffers[index]?.takeIf { it.capacity() >= size } ?: ByteBuffer.allocateDirect(size)
        buffers[index] = kept
        kept.duplicate().put(bytes)
        return kept.duplicate().apply { limit(size) }.slice().order(ByteOrder.nativeOrder())
    }
}

/** A runtime's full version, and the backends that are linked in, as a manifest spells them. */
internal class StartedRuntime(val version: String, val backends: List<String> = emptyList())

/** What the app's `AndroidManifest.xml` says about its runtimes. */
internal class AppManifest(val execuTorchVersion: String? = null, val hasTelemetryProvider: Boolean = false)

/**
 * Starts one runtime, and loads its files. An app may lack the runtime's library, so a loader names none of its
 * classes: only the [Engine] does, which the JVM links at the first call.
 */
internal interface EngineLoader {
    fun start(app: AppManifest): StartedRuntime

    fun load(file: File): Engine
}

internal val ENGINES = mapOf(EXECUTORCH to ExecuTorchLoader, ONNXRUNTIME to OnnxLoader)

/** The inference runtimes, by name. Both functions throw only [EngineException]. */
internal object Engines {
    /** Loads a runtime's library, and gives its version and backends. */
    fun start(runtime: String, app: AppManifest = AppManifest()): StartedRuntime =
        guarded("$runtime cannot start") { loaderOf(runtime).start(app) }

    /** Loads a model file, to run on one thread as it was measured. The file must not change while it is loaded. */
    fun load(runtime: String, file: File): Engine =
        guarded("$runtime could not load the model") { loaderOf(runtime).load(file) }

    private fun loaderOf(runtime: String): EngineLoader = ENGINES[runtime]
        ?: throw EngineException("there is no runtime '$runtime'; this bridge has ${ENGINES.keys.joinToString()}")
}

/** Each runtime has its own exceptions. One that the app lacks, or lacks for this ABI, gives a LinkageError. */
private fun <T> guarded(failure: String, action: () -> T): T =
    try {
        action()
    } catch (error: Exception) {
        throw error as? EngineException ?: EngineException("$failure: ${error.message ?: error}", error)
    } catch (error: LinkageError) {
        val cause = "the app lacks its library, or a build of it for this ABI (${error.cause ?: error})"
        throw EngineException("$failure: $cause", error)
    } catch (error: OutOfMemoryError) {
        throw EngineException("$failure: out of memory", error)
    }
