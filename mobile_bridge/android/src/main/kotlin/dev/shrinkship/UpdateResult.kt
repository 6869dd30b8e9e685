package dev.shrinkship

/** What an update came to. */
public enum class UpdateStatus {
    /** No model was loaded, and now one is. */
    ACTIVATED,

    /** Another release or variant is on disk, for the next open or [Model.reload]. A withdrawn one has been left. */
    PENDING,

    /** There is nothing to change. */
    CURRENT,

    /** The release would void enrolled templates. [UpdateResult.space] names its space, for [Model.acceptSpace]. */
    NEEDS_CONSENT,

    /** The app declined or cancelled, the server's `Retry-After` is not over, or another process holds the cache. */
    DEFERRED,

    /** Nothing offered works on this device. [UpdateResult.rejected] says why for each variant. */
    UNAVAILABLE,

    /** See [UpdateResult.error]. The model that was loaded still is. */
    FAILED,
}

/** What [Model.update] did. */
public class UpdateResult internal constructor(
    public val status: UpdateStatus,
    /** The release that is running, or for [UpdateStatus.PENDING] the one that [Model.reload] will try. */
    public val release: Long?,
    /** Its variant. */
    public val variant: String?,
    /** The device's tier, if the server answered. */
    public val tier: String?,
    /** Manifests and patches. */
    public val downloadedBytes: Long,
    /** Whether a file was made from one that the device held. */
    public val isPatched: Boolean,
    /** Why the update went no further. */
    public val reason: String,
    /** Why each variant lost. */
    public val rejected: Map<String, String>,
    /** A [NetworkException], [TrustException], [FormatException] or [StorageException]. */
    public val error: ShrinkshipException?,
    /** The embedding space that needs consent. */
    public val space: String?,
    /** Seconds until the next update is due: the server's interval or a back-off, with jitter. */
    public val checkAfterS: Double,
    /** The embedding space of the enrolled templates, if a withdrawal has brought a variant that cannot match them. */
    public val staleSpace: String?,
) {
    override fun toString(): String =
        listOfNotNull(status, release?.let { "$variant of release $it" }, reason.ifEmpty { null }).joinToString(": ")
}
