package dev.shrinkship.runtimes

import dev.shrinkship.EngineException
import dev.shrinkship.Tensor
import dev.shrinkship.android.EXECUTORCH_VERSION_KEY
import dev.shrinkship.android.silenceOnnxRuntime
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

/**
 * The inference runtimes. An app may have either or both, so only the engines' own files name their classes.
 * Everything here throws only [EngineException].
 */
internal object Engines {
    const val EXECUTORCH = "executorch"
    const val ONNXRUNTIME = "onnxruntime"
    val RUNTIMES = listOf(EXECUTORCH, ONNXRUNTIME)

    /** Loads a runtime, and says what it is. [execuTorchVersion] is `DeviceFacts.execuTorchVersion`. */
    fun start(runtime: String, execuTorchVersion: String? = null): StartedRuntime = guarded("$runtime cannot start") {
        when (runtime) {
            EXECUTORCH -> ExecuTorchEngine.backends().let { StartedRuntime(declaredVersion(execuTorchVersion), it) }
            ONNXRUNTIME -> silenceOnnxRuntime().let { StartedRuntime(OnnxEngine.version()) }
            else -> error("this Shrinkship does not know it")
        }
    }

    /** Loads a model file, to run on one thread as it was measured. The file must not change while it is loaded. */
    fun load(runtime: String, file: File): Engine = guarded("$runtime could not load the model") {
        when (runtime) {
            EXECUTORCH -> ExecuTorchEngine.load(file)
            ONNXRUNTIME -> silenceOnnxRuntime().let { OnnxEngine.load(file) }
            else -> error("this Shrinkship does not know it")
        }
    }

    /** ExecuTorch's Android library cannot tell its version, and a guess would bring files that it cannot load. */
    fun declaredVersion(declared: String?): String {
        check(declared != null && Regex("[0-9]{1,4}\\.[0-9]{1,4}\\.[0-9].*").matches(declared.trim())) {
            "give its version in three parts, such as 1.6.0, as the manifest's meta-data $EXECUTORCH_VERSION_KEY"
        }
        return declared.trim()
    }
}

/** Each runtime has its own exceptions. One that the app lacks, or lacks for this ABI, gives a LinkageError. */
private fun <T> guarded(failure: String, action: () -> T): T =
    try {
        action()
    } catch (error: Exception) {
        throw EngineException("$failure: ${error.message ?: error}", error)
    } catch (error: LinkageError) {
        val cause = "the app lacks its library, or a build of it for this ABI (${error.cause ?: error})"
        throw EngineException("$failure: $cause", error)
    } catch (error: OutOfMemoryError) {
        throw EngineException("$failure: out of memory", error)
    }
