package dev.shrinkship

import android.content.Context
import dev.shrinkship.android.cacheOf
import dev.shrinkship.android.disableTelemetryProvider
import dev.shrinkship.android.platformOf
import dev.shrinkship.android.readDeviceFacts
import dev.shrinkship.local.Cache
import dev.shrinkship.local.Device
import dev.shrinkship.local.DeviceFacts
import dev.shrinkship.local.ModelContext
import dev.shrinkship.local.Platform
import dev.shrinkship.local.SpaceNote
import dev.shrinkship.local.readProcessFacts
import dev.shrinkship.protocol.DeviceConfig
import dev.shrinkship.protocol.Json
import java.io.File
import java.io.IOException
import java.io.InputStream

/**
 * The entry point for an app: one server, one cache, any number of models. Threads and processes may share a cache.
 *
 * ```
 * val model = Bridge.open(context).model("digits", maxP95Ms = 20.0)
 * if (model.update().status == UpdateStatus.PENDING) model.reload()
 * if (model.isReady) model.run(Tensor.of(pixels, 1, 1, 8, 8))
 * ```
 */
public class Bridge internal constructor(
    private val config: DeviceConfig,
    private val cacheDir: File,
    private val options: BridgeOptions,
    facts: () -> DeviceFacts,
    private val now: () -> Double = { System.currentTimeMillis() / 1000.0 },
    private val platform: Platform = Platform(),
) {
    // A model's name cannot start with an underscore, so this is no model's folder.
    private val device = Device(File(cacheDir, "_speed.json"), options.profile, facts)

    /**
     * Opens a model from the cache, offline. It checks hashes and may run a trial, so keep it off the main thread.
     * With nothing to load, the model is not [Model.isReady] until [Model.update] has brought a release.
     * Each call loads a copy of its own, so keep the result.
     *
     * @param name the model's name in `device.json`
     * @param bundled a release that ships inside the app
     * @param maxMemoryMb the app's memory budget; left out, it is the tier's
     * @param maxP95Ms the app's latency budget; left out, it is the tier's
     * @param enrolledSpace the embedding space of the app's templates, for a device that has no note of it
     * @throws InputException if `device.json` does not name the model, or a budget is not above zero
     */
    @JvmOverloads
    public fun model(
        name: String,
        bundled: BundledRelease? = null,
        maxMemoryMb: Double? = null,
        maxP95Ms: Double? = null,
        enrolledSpace: String? = null,
    ): Model {
        val contract = config.contracts[name] ?: run {
            val known = config.contracts.keys.joinToString().ifEmpty { "none" }
            throw InputException("the device config pins no contract for the model '$name'; it has $known")
        }
        val folder = File(cacheDir, name)
        val spaceNote = SpaceNote(platform.spaceNote(folder), enrolledSpace?.ifEmpty { null })
        val context = ModelContext(
            model = name,
            contract = contract,
            config = config,
            options = options,
            cache = Cache(folder, bundled, config.origin, spaceNote),
            device = device,
            platform = platform,
            now = now,
            maxMemoryMb = checkLimit("maxMemoryMb", maxMemoryMb),
            maxP95Ms = checkLimit("maxP95Ms", maxP95Ms),
        )
        return Model(context)
    }

    /** The ways to open a bridge. Neither uses the network. */
    public companion object {
        /**
         * Opens the bridge of an Android app. The cache is `shrinkship` in [Context.getNoBackupFilesDir], which is
         * private to the app, is left out of backups, and is not cleared when storage runs low. For a model that
         * must work before the first unlock, pass [Context.createDeviceProtectedStorageContext].
         *
         * @param context gives the assets and the folders; only its application context is kept
         * @param options what all the models share
         * @param config the path within the assets of what `shrinkship device-config` wrote
         * @throws InputException if there is no such asset
         * @throws FormatException if it is not a device config
         */
        @JvmStatic
        @JvmOverloads
        public fun open(
            context: Context,
            options: BridgeOptions = BridgeOptions(),
            config: String = "device.json",
        ): Bridge {
            val app = context.applicationContext // an Activity must not be kept
            val hasTelemetryProvider = disableTelemetryProvider(app)
            return Bridge(
                readConfig("$config in the app's assets") { app.assets.open(config) },
                cacheOf(context),
                options,
                { readDeviceFacts(app).copy(hasTelemetryProvider = hasTelemetryProvider) },
                platform = platformOf(context),
            )
        }

        /**
         * Opens a bridge with no Context, for tests and for a desktop JVM. The profile is then what `/proc` and the
         * system properties say, under [BridgeOptions.profile].
         *
         * @param config the file that `shrinkship device-config` wrote
         * @param cacheDir where models are kept. Whoever can write to it can choose the model, so keep it private.
         * @param options what all the models share
         * @throws InputException if [config] cannot be read
         * @throws FormatException if it is not a device config
         */
        @JvmStatic
        @JvmOverloads
        public fun open(config: File, cacheDir: File, options: BridgeOptions = BridgeOptions()): Bridge =
            Bridge(
                readConfig(config.path) { config.inputStream() },
                cacheDir.absoluteFile,
                options,
                { readProcessFacts() },
            )
    }
}

internal fun readConfig(name: String, open: () -> InputStream): DeviceConfig {
    val data = try {
        open().use { it.readBytes() }
    } catch (error: IOException) {
        throw InputException("cannot read the device config $name: ${error.message}", error)
    }
    // Windows PowerShell's `>` writes UTF-16, whose mark starts with a byte that UTF-8 never has.
    val charset = if (data.firstOrNull()?.toInt() in -2..-1) Charsets.UTF_16 else Charsets.UTF_8
    val text = String(data, charset).removePrefix("\uFEFF")
    return Json.decode(text.toByteArray(), "the device config $name") { DeviceConfig(it) }
}
