package dev.shrinkship

/** The root of the errors that Shrinkship throws on purpose. Each message names the cause. All are unchecked. */
public open class ShrinkshipException internal constructor(message: String, cause: Throwable? = null) :
    RuntimeException(message, cause)

/** A file or message is damaged, or comes from a newer version of Shrinkship. */
public open class FormatException internal constructor(message: String, cause: Throwable? = null) :
    ShrinkshipException(message, cause)

/** A file comes from a newer version of Shrinkship. It is not damaged, so nothing may replace it. */
internal class NewerFormatException(message: String) : FormatException(message)

/** A patch is damaged, or was made for another base. */
internal class PatchException(message: String, cause: Throwable? = null) : FormatException(message, cause)

/** A signature or hash does not match, or a signed manifest is not the one that the app asked for. */
public class TrustException internal constructor(message: String, cause: Throwable? = null) :
    ShrinkshipException(message, cause)

/** An argument does not fit: a tensor outside the contract, say. */
public class InputException internal constructor(message: String, cause: Throwable? = null) :
    ShrinkshipException(message, cause)

/** The runtime is missing, or refused to load or run a file. */
public class EngineException internal constructor(message: String, cause: Throwable? = null) :
    ShrinkshipException(message, cause)

/**
 * The server could not be reached, or did not give what was asked.
 *
 * @property status The reply's HTTP status, or null if no usable reply came.
 * @property retryAfterS The seconds that the server's `Retry-After` asked for, or 0.
 */
public class NetworkException internal constructor(
    message: String,
    public val status: Int? = null,
    public val retryAfterS: Double = 0.0,
    cause: Throwable? = null,
) : ShrinkshipException(message, cause)

/** The disk or the cache's quota has no room, or the cache cannot be written. */
public class StorageException internal constructor(message: String, cause: Throwable? = null) :
    ShrinkshipException(message, cause)

/** No model is loaded, or it was closed. [Model.reason] says why. */
public class NotReadyException internal constructor(message: String) : ShrinkshipException(message)

/** The app declined or cancelled a download. */
internal class DeferredException(override val message: String) : RuntimeException(message)

/** Null if [action] throws a [ShrinkshipException]. */
internal inline fun <T> unlessRefused(action: () -> T): T? = try {
    action()
} catch (_: ShrinkshipException) {
    null
}
