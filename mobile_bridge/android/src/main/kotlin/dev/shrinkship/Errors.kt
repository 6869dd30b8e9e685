package dev.shrinkship

/** The root of the errors that Shrinkship throws on purpose. Each message names the cause. All are unchecked. */
public open class ShrinkshipException internal constructor(message: String, cause: Throwable? = null) :
    RuntimeException(message, cause)

/** A file or message is damaged, or comes from a newer version of Shrinkship. */
public open class FormatException internal constructor(message: String, cause: Throwable? = null) :
    ShrinkshipException(message, cause)

/** It comes from a newer version, so it is not damaged, and nothing may replace it. */
internal class NewerFormatException(message: String) : FormatException(message)

/** A patch is damaged, or was made for another base. */
internal class PatchException(message: String, cause: Throwable? = null) : FormatException(message, cause)

/** A signature or hash does not hold. */
public class TrustException internal constructor(message: String, cause: Throwable? = null) :
    ShrinkshipException(message, cause)

/** An argument does not fit: a tensor outside the contract, say. */
public class InputException internal constructor(message: String, cause: Throwable? = null) :
    ShrinkshipException(message, cause)

/** The runtime is missing, or refused to load or run a file. */
public class EngineException internal constructor(message: String, cause: Throwable? = null) :
    ShrinkshipException(message, cause)

/** The server could not be reached, or did not give what was asked. [status] is its HTTP status, if it answered. */
public class NetworkException internal constructor(
    message: String,
    public val status: Int? = null,
    public val retryAfterS: Double = 0.0,
    cause: Throwable? = null,
) : ShrinkshipException(message, cause)

/** The disk or the cache's quota has no room, or the cache cannot be written. */
public class StorageException internal constructor(message: String, cause: Throwable? = null) :
    ShrinkshipException(message, cause)

/** No model is loaded. */
public class NotReadyException internal constructor(message: String) : ShrinkshipException(message)
