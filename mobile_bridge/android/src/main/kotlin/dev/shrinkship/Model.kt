package dev.shrinkship

import dev.shrinkship.local.Activation
import dev.shrinkship.local.Installed
import dev.shrinkship.local.Loaded
import dev.shrinkship.local.ModelContext
import dev.shrinkship.local.Recorder
import dev.shrinkship.local.installedSets
import dev.shrinkship.rules.afterConsent
import dev.shrinkship.rules.staleSpace
import dev.shrinkship.runtimes.checkInputs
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
public class Model internal constructor(private val context: ModelContext) : Closeable {
    /** What the properties show. It changes in one step. */
    private class Status(val loaded: Loaded?, val reason: String, val isClosed: Boolean = false)

    private val lock = ReentrantLock(true) // fair, or a thread that runs in a loop could keep a reload waiting
    private val recorder = Recorder(context)

    @Volatile
    private var status = Status(null, "")

    init {
        if (!context.options.reporting) context.cache.dropJournal()
        context.cache.dropStaleBundle()
        reload()
    }

    /** Whether a model is loaded, so that [run] can be called. If not, see [reason]. */
    public val isReady: Boolean get() = status.loaded != null

    /** Why the model is not ready, or why a better one was passed over at the last open or reload. */
    public val reason: String get() = status.reason

    /** The number of the loaded release, or null. */
    public val release: Long? get() = installed?.set?.release

    /** The name of the loaded variant, or null. */
    public val variant: String? get() = installed?.variant?.name

    /** The lower tier whose floor the variant meets, if it misses that of the device's own tier. */
    public val steppedDown: String? get() = installed?.set?.steppedDown

    /** The release's other files, such as labels, by name. Read them at once, and again after [reload]. */
    public val assets: Map<String, File> get() = installed?.assets.orEmpty().toMap()

    /**
     * The names, types, shapes and ranges of the inputs and outputs.
     *
     * @throws NotReadyException if no model is loaded
     */
    public val contract: Contract get() = loaded().installed.manifest.contract

    /** The embedding space of the outputs. Store it with each enrolled template. */
    public val space: String? get() = installed?.variant?.space

    /** The match threshold against the app's enrolled templates, for a model that has one. */
    public val threshold: Double?
        get() = status.loaded?.run { installed.variant.thresholdFor(enrolledSpace ?: installed.variant.space) }

    /**
     * The embedding space of the app's templates, if a withdrawal has brought a variant that cannot match them.
     * [threshold] is then null, until the app calls [acceptSpace] with [space] and has its users enrol again.
     */
    public val staleSpace: String? get() = status.loaded?.run { staleSpace(enrolledSpace, installed.variant) }

    private val installed get() = status.loaded?.installed

    /**
     * The match threshold against templates enrolled in [space], or null if they cannot be matched.
     *
     * @param space what [Model.space] was when the templates were enrolled
     * @throws NotReadyException if no model is loaded
     */
    public fun thresholdFor(space: String?): Double? = loaded().installed.variant.thresholdFor(space)

    /**
     * Allows variants of another embedding space. Once one runs, users must enrol again.
     *
     * @param space the [UpdateResult.space] of a result that is [UpdateStatus.NEEDS_CONSENT]
     * @throws StorageException if the consent cannot be saved
     */
    public fun acceptSpace(space: String): Unit = lock.withLock {
        val state = try {
            context.cache.edit { it.afterConsent(space, this.space) }
        } catch (error: IOException) {
            throw unwritable(error)
        }
        val loaded = status.loaded
        if (loaded != null && space == this.space) {
            status = Status(Loaded(loaded.installed, loaded.engine, state.space), status.reason)
        }
    }

    /**
     * Runs the model, with no network.
     *
     * @param inputs one tensor for each of the contract's inputs, in its order
     * @return one tensor for each output; later calls do not change them
     * @throws InputException if a shape, type or value is outside the contract
     * @throws NotReadyException if no model is loaded
     * @throws EngineException if the runtime fails
     */
    public fun run(vararg inputs: Tensor): List<Tensor> = lock.withLock {
        val loaded = loaded()
        val checked = checkInputs(loaded.installed.manifest.contract, inputs)
        val started = System.nanoTime()
        loaded.engine.run(checked).also { recorder.addCall(loaded.installed.set, millisecondsSince(started)) }
    }

    /**
     * Notes whether an outcome came true. A sample of each day's values is reported.
     *
     * @param name one of [Contract.outcomes], such as "accepted"
     * @param value whether it came true
     * @throws InputException if the contract has no such outcome
     * @throws NotReadyException if no model is loaded
     */
    @JvmOverloads
    public fun recordOutcome(name: String, value: Boolean = true): Unit = lock.withLock {
        val declared = contract.outcomes
        if (name !in declared) {
            throw InputException(
                "the contract has no outcome '$name'; it has ${declared.joinToString().ifEmpty { "none" }}",
            )
        }
        if (context.options.reporting) recorder.addOutcome(loaded().installed.set, name, value)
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
     * @return what happened, and when the next update is due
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
        val result = Update(context, Hooks(allow, progress, cancel), before.loaded?.installed) { ensureLoaded() }.run()
        if (result.status == UpdateStatus.PENDING) lock.withLock {
            if (installed?.let { context.cache.state().mustLeave(it.set) } == true) reload()
        }
        return result
    }

    /**
     * Unloads the model, then loads the best one held, trying a pending one first. Uses no network.
     *
     * @return [isReady]; if it is false, see [reason]
     */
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
        installed?.file?.exists() == false && installedSets(context, context.cache.state(), HashMap()).none()

    private fun unload() {
        status.loaded?.engine?.close()
        recorder.save()
    }

    private fun ensureLoaded(): Installed? = lock.withLock {
        if (!isReady && !status.isClosed) status = activated()
        installed
    }

    private fun activated(): Status {
        val activation = Activation(context)
        val loaded = activation.run()
        val fallback = if (loaded == null) "no release has been downloaded; call update()" else ""
        return Status(loaded, context.device.explain(activation.reasons).ifEmpty { fallback })
    }

    private fun loaded(): Loaded = status.let { it.loaded ?: throw notReady(it) }

    private fun notReady(status: Status) =
        NotReadyException("the model '${context.model}' is not ready: ${status.reason}")
}
