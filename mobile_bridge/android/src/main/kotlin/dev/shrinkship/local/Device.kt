package dev.shrinkship.local

import dev.shrinkship.EngineException
import dev.shrinkship.ProfileOverrides
import dev.shrinkship.newerFormat
import dev.shrinkship.orNull
import dev.shrinkship.protocol.FORMAT
import dev.shrinkship.protocol.Profile
import dev.shrinkship.protocol.RuntimeInfo
import dev.shrinkship.protocol.majorMinor
import dev.shrinkship.readJson
import dev.shrinkship.readProcFile
import dev.shrinkship.runtimes.AppManifest
import dev.shrinkship.runtimes.ENGINES
import dev.shrinkship.runtimes.Engines
import dev.shrinkship.runtimes.measureSpeed
import dev.shrinkship.writeJson
import java.io.File
import java.util.concurrent.ConcurrentHashMap
import kotlin.math.roundToInt

/** What the system says about the device, before a profile coarsens it. */
internal data class DeviceFacts(
    val chip: String,
    val ramMb: Int,
    val os: String,
    val abi: String,
    val execuTorchVersion: String? = null,
    /** Whether the app's manifest starts ONNX Runtime's telemetry. */
    val hasTelemetryProvider: Boolean = false,
)

/** This device as a profile. Each part is found only when it is needed. */
internal class Device(private val probeFile: File, private val given: ProfileOverrides, readFacts: () -> DeviceFacts) {
    private val facts by lazy(readFacts)
    private val started = ConcurrentHashMap<String, RuntimeInfo>()
    private val startErrors = ConcurrentHashMap<String, String>()

    /** The reasons in words. A runtime that is there but cannot start looks like a missing one, so add its error. */
    fun explain(reasons: Map<String, String>): String {
        val why = reasons.entries.joinToString("; ") { (name, reason) -> "$name $reason" }
        return (listOf(why) + startErrors.filterKeys { it in why }.values).joinToString("; ")
    }

    /** Just enough of the profile for `cannotLoad`. It starts no other runtime. */
    fun profileForLoading(runtime: String) =
        Profile(abi = given.abi ?: facts.abi, runtimes = listOfNotNull(start(runtime)))

    fun profile() = Profile(
        chip = given.chip ?: facts.chip,
        ramMb = given.ramMb ?: facts.ramMb,
        os = given.os ?: facts.os,
        abi = given.abi ?: facts.abi,
        runtimes = ENGINES.keys.mapNotNull(::start),
        speed = given.speed ?: speed(),
    )

    private fun start(runtime: String): RuntimeInfo? = try {
        started.getOrPut(runtime) {
            val app = AppManifest(given.execuTorchVersion ?: facts.execuTorchVersion, facts.hasTelemetryProvider)
            val found = Engines.start(runtime, app)
            RuntimeInfo(runtime, majorMinor(found.version), found.backends)
        }
    } catch (error: EngineException) {
        startErrors[runtime] = error.message.orEmpty()
        null
    }

    /** The highest speed class measured so far on this chip and OS version, since a busy moment only lowers it. */
    private fun speed(): Int {
        val speed = measureSpeed().roundToInt()
        val best = readJson(probeFile) { best ->
            best["speed"].long().toInt().takeIf { best["chip"].text() == facts.chip && best["os"].text() == facts.os }
        }
        if (best != null && best >= speed) return best
        // Another model's update may be writing it too, and a damaged one only costs a new probe.
        val probe = mapOf("chip" to facts.chip, "os" to facts.os, "speed" to speed, "format" to FORMAT)
        if (newerFormat(probeFile) == null) orNull {
            probeFile.parentFile.mkdirs()
            writeJson(probeFile, probe)
        }
        return speed
    }
}

/** What a process can tell with no Context. The ABI's names are Android's. */
internal fun readProcessFacts(): DeviceFacts {
    fun property(name: String) = System.getProperty(name).orEmpty().lowercase()
    fun line(path: String, names: String) =
        Regex("^(?:$names)\\s*:(.+)", RegexOption.MULTILINE).find(readProcFile(path))?.groupValues?.last()
    val chip = line("/proc/cpuinfo", "model name|Hardware|Model")
    val machine = property("os.arch")
    return DeviceFacts(
        chip = chip?.replace(Regex("[(](?:R|TM)[)]|@.*"), "")?.trim() ?: machine,
        ramMb = ((line("/proc/meminfo", "MemTotal")?.filter(Char::isDigit)?.toLongOrNull() ?: 0) / 1024).toInt(),
        os = "${property("os.name")}-${property("os.version").substringBefore('.')}",
        abi = when {
            machine == "aarch64" -> "arm64-v8a"
            machine.startsWith("arm") -> "armeabi-v7a"
            machine == "amd64" -> "x86_64"
            machine == "i386" || machine == "i686" -> "x86"
            else -> machine
        },
    )
}
