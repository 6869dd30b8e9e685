package dev.shrinkship

/** How a call of [Model.update] ended. */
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

/** The result of [Model.update]. It prints as its status, variant, release and reason. */
public class UpdateResult internal constructor(
    /** How the update ended. */
    public val status: UpdateStatus,
    /** The release that is running, or for [UpdateStatus.PENDING] the one that [Model.reload] will try. */
    public val release: Long?,
    /** The variant of [release]. Both are null if the device has no model. */
    public val variant: String?,
    /** The device's tier, if the server answered. */
    public val tier: String?,
    /** The bytes of manifests and patches that this update received, and of its check-in if there were any. */
    public val downloadedBytes: Long,
    /** Whether a file was made from one that the device held. */
    public val isPatched: Boolean,
    /** Why the update went no further, or empty. */
    public val reason: String,
    /** Why each variant was not chosen, by its name. */
    public val rejected: Map<String, String>,
    /** What failed, if anything: a [NetworkException], [TrustException], [FormatException] or [StorageException]. */
    public val error: ShrinkshipException?,
    /** For [UpdateStatus.NEEDS_CONSENT], the embedding space to pass to [Model.acceptSpace]. */
    public val space: String?,
    /** Seconds until the next update is due: the server's interval or a back-off, with jitter. */
    public val checkAfterS: Double,
    /** The embedding space of the enrolled templates, if a withdrawal has brought a variant that cannot match them. */
    public val staleSpace: String?,
) {
    override fun toString(): String =
        listOfNotNull(status, release?.let { "$variant of release $it" }, reason.ifEmpty { null }).joinToString(": ")
}
