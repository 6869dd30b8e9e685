package dev.shrinkship

import dev.shrinkship.local.Activation
import dev.shrinkship.local.Holding
import dev.shrinkship.local.Loaded
import dev.shrinkship.local.Recorder
import dev.shrinkship.local.Settings
import dev.shrinkship.local.holdings
import dev.shrinkship.rules.afterConsent
import dev.shrinkship.rules.staleSpace
import dev.shrinkship.runtimes.millisecondsSince
import dev.shrinkship.update.DownloadProgress
import dev.shrinkship.update.Hooks
import dev.shrinkship.update.Update
import java.io.Closeable
import java.io.File
import java.io.IOException
import java.util.concurrent.locks.ReentrantLock
import java.util.function.BooleanSupplier
import java.util.function.LongPredicate
import kotlin.concurrent.withLock

/**
 * One model of an app, made by [Bridge.model]. It holds native memory until [close].
 *
 * Any thread may use it. Calls to [run] take turns, and wait for a [reload]. The properties never wait, so they are
 * safe on the main thread; during a reload they describe the model from before it. Keep the functions off that thread.
 */
public class Model internal constructor(private val settings: Settings) : Closeable {
    /** What the properties show. It changes in one step. */
    private class Status(val loaded: Loaded?, val reason: String, val isClosed: Boolean = false)

    private val lock = ReentrantLock(true) // fair, or a thread that runs in a loop could keep a reload waiting
    private val recorder = Recorder(settings)

    @Volatile
    private var status = Status(null, "")

    init {
        if (!settings.options.reporting) settings.cache.dropJournal()
        settings.cache.dropStaleBundle()
        reload()
    }

    /** Whether a model is loaded. */
    public val isReady: Boolean get() = status.loaded != null

    /** Why the model is not ready, or why a better one was passed over at the last open or reload. */
    public val reason: String get() = status.reason

    /** The number of the loaded release. */
    public val release: Long? get() = holding?.set?.release

    /** The name of the loaded variant. */
    public val variant: String? get() = holding?.variant?.name

    /** The lower tier whose floor the variant meets, if it misses that of the device's own tier. */
    public val steppedDown: String? get() = holding?.set?.steppedDown

    /** The release's other files, such as labels, by name. Read them at once, and again after [reload]. */
    public val assets: Map<String, File> get() = holding?.assets.orEmpty().toMap()

    /** The inputs and outputs. Throws [NotReadyException] if no model is loaded. */
    public val contract: Contract get() = loaded().holding.manifest.contract

    /** The embedding space of the outputs. Store it with each enrolled template. */
    public val space: String? get() = holding?.variant?.space

    /** The match threshold against the app's enrolled templates, for a model that has one. */
    public val threshold: Double?
        get() = status.loaded?.run { holding.variant.thresholdFor(enrolledSpace ?: holding.variant.space) }

    /**
     * The embedding space of the app's templates, if a withdrawal has brought a variant that cannot match them.
     * [threshold] is then null, until the app calls [acceptSpace] with [space] and has its users enrol again.
     */
    public val staleSpace: String? get() = status.loaded?.run { staleSpace(enrolledSpace, holding.variant) }

    private val holding get() = status.loaded?.holding

    /**
     * The match threshold against templates enrolled in [space], or null if they cannot be matched.
     * Throws [NotReadyException] if no model is loaded.
     */
    public fun thresholdFor(space: String?): Double? = loaded().holding.variant.thresholdFor(space)

    /**
     * Allows a variant of this embedding space, knowing that users must enrol again once it runs.
     * Throws [StorageException] if that cannot be saved.
     */
    public fun acceptSpace(space: String): Unit = lock.withLock {
        val state = try {
            settings.cache.edit { it.afterConsent(space, this.space) }
        } catch (error: IOException) {
            throw unwritable(error)
        }
        val loaded = status.loaded
        if (loaded != null && space == this.space) {
            status = Status(Loaded(loaded.holding, loaded.engine, state.space), status.reason)
        }
    }

    /**
     * One tensor for each of the contract's inputs in, and one for each output back. Uses no network.
     *
     * @throws InputException if a shape, type or value is outside the contract
     * @throws NotReadyException if no model is loaded
     * @throws EngineException if the runtime fails
     */
    public fun run(vararg inputs: Tensor): List<Tensor> = lock.withLock {
        val loaded = loaded()
        val checked = loaded.holding.manifest.contract.checked(inputs)
        val started = System.nanoTime()
        loaded.engine.run(checked).also { recorder.addCall(loaded.holding.set, millisecondsSince(started)) }
    }

    /**
     * Notes whether one of the contract's outcomes, such as "accepted", came true. Another name is an
     * [InputException].
     */
    @JvmOverloads
    public fun recordOutcome(name: String, value: Boolean = true): Unit = lock.withLock {
        val declared = contract.outcomes
        if (name !in declared) {
            throw InputException(
                "the contract has no outcome '$name'; it has ${declared.joinToString().ifEmpty { "none" }}",
            )
        }
        if (settings.options.reporting) recorder.addOutcome(loaded().holding.set, name, value)
    }

    /**
     * Checks in, downloads what is new, and sends reports. It is the only call that uses the network, and blocks until
     * it is done; [run] goes on meanwhile. What goes wrong is in the result, and is not thrown. Updates of one model
     * take turns, across processes too. A new release waits for [reload], unless the one that runs has been withdrawn.
     *
     * @param allow gets a download's size in bytes beforehand, and may decline it on a metered connection
     * @param progress gets the bytes done and the total
     * @param cancel is asked during each wait. True ends the update, and the next one resumes its download. So does
     *   interrupting the thread.
     * @throws NotReadyException if the model was closed
     */
    @JvmOverloads
    public fun update(
        allow: LongPredicate? = null,
        progress: DownloadProgress? = null,
        cancel: BooleanSupplier? = null,
    ): UpdateResult {
        val before = status
        if (before.isClosed) throw notReady(before)
        recorder.save()
        val result = Update(settings, Hooks(allow, progress, cancel), before.loaded?.holding) { ensureLoaded() }.run()
        if (result.status == UpdateStatus.PENDING) lock.withLock {
            if (holding?.let { settings.cache.state().mustLeave(it.set) } == true) reload()
        }
        return result
    }

    /** Unloads the model, then loads the best one held, trying a pending one first. Returns [isReady]. */
    public fun reload(): Boolean = lock.withLock {
        if (isOnlyCopy()) return true
        var next = Status(null, "the last reload failed")
        try {
            unload()
            next = activated()
        } finally {
            status = next
        }
        isReady
    }

    /** Frees the model's memory, and saves the day's samples. [reload] opens it again. */
    override fun close(): Unit = lock.withLock {
        try {
            unload()
        } finally {
            status = Status(null, "it was closed", isClosed = true)
        }
    }

    /** Whether the cache has been cleared under the loaded model, so that unloading it would leave none. */
    private fun isOnlyCopy() =
        holding?.file?.exists() == false && holdings(settings, settings.cache.state(), HashMap()).none()

    private fun unload() {
        status.loaded?.engine?.close()
        recorder.save()
    }

    private fun ensureLoaded(): Holding? = lock.withLock {
        if (!isReady && !status.isClosed) status = activated()
        holding
    }

    private fun activated(): Status {
        val activation = Activation(settings)
        val loaded = activation.run()
        val fallback = if (loaded == null) "no release has been downloaded; call update()" else ""
        return Status(loaded, settings.device.explain(activation.reasons).ifEmpty { fallback })
    }

    private fun loaded(): Loaded = status.let { it.loaded ?: throw notReady(it) }

    private fun notReady(status: Status) =
        NotReadyException("the model '${settings.model}' is not ready: ${status.reason}")
}
