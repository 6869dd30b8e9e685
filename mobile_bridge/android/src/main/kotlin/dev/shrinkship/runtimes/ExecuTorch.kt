package dev.shrinkship.runtimes

import dev.shrinkship.DType
import dev.shrinkship.Tensor
import dev.shrinkship.protocol.EXECUTORCH
import org.pytorch.executorch.EValue
import org.pytorch.executorch.ExecuTorchRuntime
import org.pytorch.executorch.Module
import java.io.File
import java.nio.ByteBuffer
import org.pytorch.executorch.DType as NativeType
import org.pytorch.executorch.Tensor as NativeTensor

/** The meta-data in which an app's manifest gives the version of its ExecuTorch. */
internal const val EXECUTORCH_VERSION_KEY = "dev.shrinkship.executorch_version"

internal object ExecuTorchLoader : EngineLoader {
    override fun start(app: AppManifest): StartedRuntime {
        val backends = ExecuTorchEngine.backends() // first, so that an app without the library is told just that
        return StartedRuntime(declaredVersion(app.execuTorchVersion), backends)
    }

    override fun load(file: File): Engine = ExecuTorchEngine.load(file)

    /** ExecuTorch's Android library cannot tell its version, and a guess would bring files that it cannot load. */
    fun declaredVersion(declared: String?): String {
        check(declared != null && Regex("[0-9]{1,4}\\.[0-9]{1,4}\\.[0-9].*").matches(declared.trim())) {
            "give its version in three parts, such as 1.6.0, as the manifest's meta-data $EXECUTORCH_VERSION_KEY"
        }
        return declared.trim()
    }
}

/** ExecuTorch's Java classes carry neither bool nor int16 tensors, so a model with one fails its trial. */
internal class ExecuTorchEngine private constructor(private val module: Module) : Engine(EXECUTORCH) {
    override fun execute(inputs: List<Tensor>, values: List<ByteBuffer>): List<Tensor> {
        val feed = Array(inputs.size) { EValue.from(wrapped(inputs[it], values[it])) }
        return module.forward(*feed).map { copied(it.toTensor()) }
    }

    override fun free() {
        module.destroy()
    }

    private fun wrapped(input: Tensor, values: ByteBuffer): NativeTensor {
        val shape = LongArray(input.shape.size) { input.shape[it].toLong() }
        return when (input.dtype) {
            DType.FLOAT32 -> NativeTensor.fromBlob(values.asFloatBuffer(), shape)
            DType.FLOAT16 -> NativeTensor.fromBlob(values.asShortBuffer(), shape)
            DType.INT64 -> NativeTensor.fromBlob(values.asLongBuffer(), shape)
            DType.INT32 -> NativeTensor.fromBlob(values.asIntBuffer(), shape)
            DType.INT8 -> NativeTensor.fromBlob(values, shape)
            DType.UINT8 -> NativeTensor.fromBlobUnsigned(values, shape)
            DType.INT16, DType.BOOL -> error("its Android library takes no ${input.dtype} input")
        }
    }

    // An output is a view of the module's own memory, which the next call overwrites.
    private fun copied(output: NativeTensor): Tensor {
        val shape = output.shape().map { it.toInt() }
        return when (val type = output.dtype()) {
            NativeType.FLOAT -> Tensor.filled(DType.FLOAT32, shape) { it.asFloatBuffer().put(output.dataAsFloatArray) }
            NativeType.HALF -> Tensor.filled(DType.FLOAT16, shape) { it.asShortBuffer().put(output.dataAsShortArray) }
            NativeType.INT64 -> Tensor.filled(DType.INT64, shape) { it.asLongBuffer().put(output.dataAsLongArray) }
            NativeType.INT32 -> Tensor.filled(DType.INT32, shape) { it.asIntBuffer().put(output.dataAsIntArray) }
            NativeType.INT8 -> Tensor.filled(DType.INT8, shape) { it.put(output.dataAsByteArray) }
            NativeType.UINT8 -> Tensor.filled(DType.UINT8, shape) { it.put(output.dataAsUnsignedByteArray) }
            else -> error("its Android library gives no $type output")
        }
    }

    companion object {
        /** The first call loads the native library. Of its backends, only XNNPACK is sure to have its hardware. */
        fun backends(): List<String> =
            if ("XnnpackBackend" in ExecuTorchRuntime.getRegisteredBackends()) listOf("xnnpack") else emptyList()

        fun load(file: File): Engine {
            // Mapped, an embedding table costs only the pages that are looked up, and the system can drop those.
            // Each segment gets a read-only mapping of its own, so the two of a tied table may share their bytes.
            val module = Module.load(file.path, Module.LOAD_MODE_MMAP, 1)
            try {
                module.loadMethod("forward") // where a missing backend or kernel shows
            } catch (error: Exception) {
                module.destroy()
                throw error
            }
            return ExecuTorchEngine(module)
        }
    }
}
