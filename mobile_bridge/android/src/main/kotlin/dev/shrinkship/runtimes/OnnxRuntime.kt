package dev.shrinkship.runtimes

import ai.onnxruntime.OnnxJavaType
import ai.onnxruntime.OnnxTensor
import ai.onnxruntime.OnnxValue
import ai.onnxruntime.OrtEnvironment
import ai.onnxruntime.OrtLoggingLevel
import ai.onnxruntime.OrtSession
import android.system.Os
import dev.shrinkship.DType
import dev.shrinkship.EngineException
import dev.shrinkship.Tensor
import dev.shrinkship.isAndroid
import dev.shrinkship.protocol.ONNXRUNTIME
import java.io.File
import java.nio.ByteBuffer

internal const val TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
internal const val TELEMETRY_PROVIDER = "ai.onnxruntime.TelemetryInitializer"
internal const val REMOVE_PROVIDER =
    "onnxruntime is refused while its telemetry starts with the app: in the manifest's <application>, add " +
        "<provider android:name=\"$TELEMETRY_PROVIDER\" tools:node=\"remove\" " +
        "android:authorities=\"\${applicationId}.onnxruntime_telemetry_initializer\" />"

internal object OnnxLoader : EngineLoader {
    override fun start(app: AppManifest): StartedRuntime {
        if (app.hasTelemetryProvider) throw EngineException(REMOVE_PROVIDER)
        disableTelemetry()
        return StartedRuntime(OnnxEngine.version())
    }

    override fun load(file: File): Engine {
        disableTelemetry()
        return OnnxEngine.load(file)
    }

    /**
     * ONNX Runtime reports to its maker by default, and reads this variable when it first starts. Its `setTelemetry`
     * alone comes too late for the first event. A value that the app has set stands.
     */
    private fun disableTelemetry() {
        if (!System.getenv(TELEMETRY_VARIABLE).isNullOrEmpty()) return
        check(isAndroid) {
            "it would send telemetry, and a JVM cannot change its own environment: set $TELEMETRY_VARIABLE=1"
        }
        Os.setenv(TELEMETRY_VARIABLE, "1", true)
    }
}

internal class OnnxEngine private constructor(
    private val environment: OrtEnvironment,
    private val options: OrtSession.SessionOptions,
    private val session: OrtSession,
) : Engine(ONNXRUNTIME) {
    private val names = session.inputNames.toList() // in the model's order

    override fun execute(inputs: List<Tensor>, values: List<ByteBuffer>): List<Tensor> {
        check(inputs.size == names.size) { "it takes ${names.size} input(s), and got ${inputs.size}" }
        val feed = LinkedHashMap<String, OnnxTensor>()
        try {
            for ((index, input) in inputs.withIndex()) {
                val shape = LongArray(input.shape.size) { input.shape[it].toLong() }
                feed[names[index]] = OnnxTensor.createTensor(environment, values[index], shape, typeOf(input.dtype))
            }
            return session.run(feed).use { outputs -> List(outputs.size()) { copied(outputs[it]) } }
        } finally {
            feed.values.forEach { it.close() }
        }
    }

    override fun free() {
        options.use { session.close() }
    }

    private fun copied(output: OnnxValue): Tensor {
        check(output is OnnxTensor) { "an output is no tensor" }
        val dtype = DType.entries.find { typeOf(it) == output.info.type } ?: error("an output is ${output.info.type}")
        val shape = output.info.shape.map { it.toInt() }
        // An empty tensor has no native buffer to read.
        return Tensor.filled(dtype, shape) { if (it.hasRemaining()) it.put(output.byteBuffer) }
    }

    private fun typeOf(dtype: DType): OnnxJavaType = when (dtype) {
        DType.FLOAT32 -> OnnxJavaType.FLOAT
        DType.FLOAT16 -> OnnxJavaType.FLOAT16
        DType.INT64 -> OnnxJavaType.INT64
        DType.INT32 -> OnnxJavaType.INT32
        DType.INT16 -> OnnxJavaType.INT16
        DType.INT8 -> OnnxJavaType.INT8
        DType.UINT8 -> OnnxJavaType.UINT8
        DType.BOOL -> OnnxJavaType.BOOL
    }

    companion object {
        fun version(): String = environment().version

        fun load(file: File): Engine {
            val environment = environment()
            val options = OrtSession.SessionOptions() // which have to outlive the session
            try {
                options.setIntraOpNumThreads(1)
                options.setSessionLogLevel(OrtLoggingLevel.ORT_LOGGING_LEVEL_FATAL) // failures arrive as exceptions
                return OnnxEngine(environment, options, environment.createSession(file.path, options))
            } catch (error: Exception) {
                options.close()
                throw error
            }
        }

        // The process has one, which the app may be using too, so it is never closed.
        private fun environment() = OrtEnvironment.getEnvironment().apply { setTelemetry(false) }
    }
}
