package dev.shrinkship

import org.json.JSONArray
import org.json.JSONObject
import org.junit.jupiter.api.io.TempDir
import java.io.File
import java.util.concurrent.TimeUnit
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertTrue

/** Runs on the shrunk classes, where internal names are gone. So it shares no code with the tests that use them. */
class ShippedJarIT {
    private val input = Tensor.of(FloatArray(64) { (it / 63.0).toFloat() }, 1, 64)

    @Test
    fun `every public class is there, and the internal ones are renamed`() {
        val declaration = Regex("^public [a-z ]*(?:class|interface|object) (\\w+)", RegexOption.MULTILINE)
        val sources = Outside.repository.resolve("mobile_bridge/android/src/main/kotlin").walk().filter { it.isFile }
        val names = sources.flatMap { declaration.findAll(it.readText()) }.map { it.groupValues[1] }.toList()
        assertContains(names, "Bridge")
        for (name in names) {
            assertTrue(Class.forName("dev.shrinkship.$name").isAnnotationPresent(Metadata::class.java), name)
        }
        assertFailsWith<ClassNotFoundException> { Class.forName("dev.shrinkship.patch.PatchDecoder") }
    }

    @Test
    fun `an app downloads, patches, goes back, refuses bad releases, and starts offline`(@TempDir folder: File) {
        val options = BridgeOptions(profile = ProfileOverrides(chip = "sm8550", ramMb = 4096, os = "android-14"))
        fun open() = Bridge.open(folder.resolve("digits/device.json"), folder.resolve("cache"), options).model("digits")

        publishing(folder) { publisher ->
            fun assertRuns(model: Model, release: Long) {
                assertEquals(release, model.release, model.reason)
                val which = mapOf("release" to release, "variant" to model.variant)
                val expected = publisher("python_output", which) as JSONArray
                val (got) = model.run(input)
                repeat(expected.length()) { assertEquals(expected.getDouble(it), got[it], 1e-4) }
            }
            publisher("ship", emptyMap())
            open().use { model ->
                assertEquals(UpdateStatus.ACTIVATED, model.update().status, model.reason)
                assertRuns(model, 1)
                assertFailsWith<InputException> { model.run(Tensor.of(FloatArray(3), 3)) }

                publisher("ship", emptyMap())
                assertTrue(model.update().isPatched)
                model.reload()
                assertRuns(model, 2)

                publisher("ask", mapOf("call" to "rollback"))
                assertEquals(0, model.update().downloadedBytes)
                model.reload()
                assertRuns(model, 1)

                publisher("ship", mapOf("wrong" to "small"))
                assertEquals(UpdateStatus.DEFERRED, model.update(allow = { false }).status)
                assertEquals(UpdateStatus.DEFERRED, model.update(cancel = { true }).status)
                model.update()
                model.reload()
                assertContains(model.reason, "another output")
                assertEquals("large", model.update().variant)
                model.reload()
                assertRuns(model, 3)
                model.recordOutcome("accepted")

                publisher("ship", emptyMap())
                publisher("trust_another_key", emptyMap())
            }
            open().use { assertTrue(it.update().error is TrustException) }
        }
        open().use { model ->
            assertTrue(model.update().error is NetworkException)
            assertEquals(listOf(1, 10), model.run(input)[0].shape)
        }
    }

    private fun publishing(folder: File, test: ((String, Map<String, Any?>) -> Any) -> Unit) {
        val command = listOf(".venv/bin/python", "mobile_bridge/android/src/test/python/publisher.py")
        val builder = ProcessBuilder(command.map { Outside.repository.resolve(it).path } + folder.path)
        builder.environment()["PYTHONPATH"] = Outside.repository.path
        val process = builder.redirectError(folder.resolve("publisher.log")).start()
        try {
            val replies = process.inputReader()
            val url = checkNotNull(replies.readLine()) { folder.resolve("publisher.log").readText() }
            test { method, options ->
                val line = JSONObject(mapOf("model" to "digits", "url" to url, "do" to method, "options" to options))
                process.outputWriter().apply { appendLine("$line") }.flush()
                JSONObject(replies.readLine()).let { it.opt("value") ?: error(it) }
            }
        } finally {
            process.outputStream.close() // which stops the server
            process.waitFor(20, TimeUnit.SECONDS)
        }
    }
}
