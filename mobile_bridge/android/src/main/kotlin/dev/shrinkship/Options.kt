package dev.shrinkship

/**
 * The options that all models of a [Bridge] share.
 *
 * @property reporting With false, no report or outcome is kept or sent, and opening a model deletes waiting ones.
 * @property maxCacheMb A quota on the files of all models, checked before each download.
 * @property allowHttp Plain HTTP is otherwise refused, except to a loopback server. Android's network security
 *   configuration has its own say.
 * @property timeoutS The longest wait for a reply's headers, and how far its body may fall behind 1,000 bytes a
 *   second. Also the longest wait for another process's update.
 * @property profile What the device reports about itself in place of what it would find.
 * @throws InputException if [maxCacheMb] or [timeoutS] is not above zero
 */
public class BridgeOptions @JvmOverloads constructor(
    public val reporting: Boolean = true,
    public val maxCacheMb: Double? = null,
    public val allowHttp: Boolean = false,
    public val timeoutS: Double = 20.0,
    public val profile: ProfileOverrides = ProfileOverrides(),
) {
    init {
        checkLimit("maxCacheMb", maxCacheMb)
        checkLimit("timeoutS", timeoutS)
    }
}

/**
 * What the device says about itself, in place of what it would find. Null leaves a field alone.
 *
 * @property chip The chip's model, such as `"sm8550"`.
 * @property ramMb The total memory in MiB.
 * @property abi Android's name for the process's ABI, such as `"arm64-v8a"`.
 * @property os A name and major version, such as `"android-14"`.
 * @property speed A class from 0 to 31, in which two steps double the speed.
 * @property execuTorchVersion Such as `"1.6.0"`, in place of the manifest's meta-data.
 */
public class ProfileOverrides @JvmOverloads constructor(
    public val chip: String? = null,
    public val ramMb: Int? = null,
    public val os: String? = null,
    public val abi: String? = null,
    public val speed: Int? = null,
    public val execuTorchVersion: String? = null,
)

internal fun checkLimit(name: String, value: Double?): Double? {
    if (value != null && !(value > 0)) throw InputException("$name must be above zero, not $value")
    return value
}
