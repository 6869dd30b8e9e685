package dev.shrinkship

import dev.shrinkship.local.Platform
import dev.shrinkship.local.readProcessFacts
import dev.shrinkship.protocol.DAY_S
import dev.shrinkship.rules.State
import org.json.JSONArray
import org.junit.jupiter.api.AfterEach
import java.io.File
import java.util.concurrent.atomic.AtomicInteger
import java.util.zip.ZipEntry
import java.util.zip.ZipFile
import java.util.zip.ZipOutputStream
import kotlin.math.abs
import kotlin.test.assertEquals
import kotlin.test.assertTrue

internal val X = Tensor.of(FloatArray(64) { (it / 63.0).toFloat() }, 1, 64)
internal val PHONE = ProfileOverrides(chip = "sm8550", ramMb = 4096, os = "android-14", speed = 10)
private val models = AtomicInteger()

internal fun JSONArray.items(): List<Any> = List(length(), ::get)

internal fun spec(name: String, width: Int, metric: Double = 0.96, vararg more: Pair<String, Any>) =
    mapOf("name" to name, "width" to width, "metric" to metric) + more

/** A release that is read out of an archive, as an APK's assets are. */
internal fun packed(apk: File): BundledRelease {
    val zip = ZipFile(apk)
    return BundledRelease(zip.entries().asSequence().map { it.name }.toSet()) { zip.getInputStream(zip.getEntry(it)) }
}

/** An app with a model of its own on the real server, a proxy in between, and a clock that a test can move. */
internal abstract class AppTest {
    val name = "model-${models.incrementAndGet()}"
    val proxy = Proxy(TestServer.url)
    val folder = TestServer.folder.resolve(name)
    val config = folder.resolve("device.json")
    val cache = folder.resolve("cache/$name")
    var now = System.currentTimeMillis() / 1000.0
    private val opened = ArrayList<Model>()

    @AfterEach
    fun closeAll() {
        opened.forEach(Model::close)
        proxy.close()
    }

    /** A method of `Publisher` in publisher.py. */
    fun python(method: String, vararg options: Pair<String, Any?>): Any =
        TestServer.call(mapOf("model" to name, "url" to proxy.url, "do" to method, "options" to options.toMap()))

    /** Publishes the next release to every device, and returns where its first variant would be cached. */
    fun ship(
        vararg specs: Map<String, Any>,
        wrong: String? = null,
        minRelease: Int = 0,
        percent: Double = 100.0,
    ): File {
        val options =
            arrayOf("specs" to specs.toList(), "wrong" to wrong, "min_release" to minRelease, "percent" to percent)
        return cache.resolve("files/${python("ship", *options)}")
    }

    /** For Java, which has no default arguments. */
    fun shipUsual() = ship()

    fun rollBack() = python("ask", "call" to "rollback")

    fun bundle(release: Int) = File(python("make_bundle", "release" to release) as String)

    fun apk(release: Int): File = folder.resolve("app-$release.apk").also { apk ->
        ZipOutputStream(apk.outputStream()).use { zip ->
            for (file in bundle(release).children()) {
                zip.apply { putNextEntry(ZipEntry(file.name)) }.write(file.readBytes())
            }
        }
    }

    fun bridge(
        options: BridgeOptions = BridgeOptions(profile = PHONE),
        cacheDir: File = cache.parentFile,
        clock: () -> Double = { now },
        platform: Platform = Platform(spaceNote = { folder.resolve("space-of-${it.parentFile.name}") }),
    ) = Bridge(readConfig("device.json", config::inputStream), cacheDir, options, ::readProcessFacts, clock, platform)

    fun open(bundled: BundledRelease? = null, options: BridgeOptions = BridgeOptions(profile = PHONE)): Model =
        bridge(options).model(name, bundled).also(opened::add)

    /** A model that has been updated and reloaded. */
    fun installed(): Model = open().apply { update().also { assertTrue(reload(), "$it") } }

    fun state(): State = checkNotNull(readJson(cache.resolve("state.json"), ::State))

    fun trials() = proxy.reports("trial").map {
        "${it["variant"]} ${it["release"]} ${it["verdict"]}${if (it.getBoolean("repeat")) " again" else ""}"
    }

    fun nextDay(days: Int = 1) {
        now += days * DAY_S
    }

    fun outputOf(release: Number, variant: String = "small") =
        python("python_output", "release" to release, "variant" to variant) as JSONArray

    fun assertOutput(expected: JSONArray, model: Model) {
        val got = model.run(X).single()
        assertEquals(listOf(1, expected.length()), got.shape)
        for (index in 0 until got.size) assertTrue(abs(got[index] - expected.getDouble(index)) < 1e-3, "value $index")
    }

    /** The model says that it is this release, and gives what Python's runtime gives for that file. */
    fun assertRuns(release: Long, model: Model, variant: String = "small") {
        assertEquals(release to variant, model.release to model.variant, model.reason)
        assertOutput(outputOf(release, variant), model)
    }

    fun assertStatus(status: UpdateStatus, result: UpdateResult) =
        result.also { assertEquals(status, it.status, "$it") }

    fun assertTidy(cache: File = this.cache) {
        assertEquals(emptyList(), cache.resolve("files").children().filterNot { it.hasHash(it.name) })
        assertEquals(emptyList(), cache.resolve("partial").children())
    }
}
