package dev.shrinkship

import org.json.JSONObject
import org.junit.jupiter.api.io.TempDir
import java.io.File
import java.net.InetAddress
import java.net.ServerSocket
import java.security.MessageDigest
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertIs
import kotlin.test.assertTrue

private const val NEWER = "has format 2, and this Shrinkship reads"

/** What released versions wrote, from `tests/formats`, opened with the shrunk classes. */
class ReleasedFormatsIT {
    @TempDir
    lateinit var scratch: File

    /** A copy of one version's files. */
    private class Old(val folder: File) {
        val config = folder.resolve("device.json")
        val state = folder.resolve("cache/digits/state.json")
        val bundle = BundledRelease.inFolder(folder.resolve("bundle"))

        fun open(bundled: BundledRelease? = null) =
            Bridge.open(config, folder.resolve("cache"), BridgeOptions(timeoutS = 1.0)).model("digits", bundled)

        fun assertRuns(release: Long, model: Model) {
            assertEquals(release to "small", model.release to model.variant, model.reason)
            val expected = read(folder.resolve("expected.json")).getJSONObject("outputs").getJSONArray("$release")
            val (got) = model.run(Tensor.of(FloatArray(64) { (it / 63.0).toFloat() }, 1, 64))
            repeat(10) { assertEquals(expected.getDouble(it), got[it], 1e-4) }
        }

        fun read(file: File) = JSONObject(file.readText())

        fun rewrite(file: File, name: String, value: Any) = file.writeText(read(file).put(name, value).toString())

        /** Each file's hash. Empty files are locks. */
        fun contents() = folder.walk().filter { it.isFile && it.length() > 0 }
            .associateWith { MessageDigest.getInstance("SHA-256").digest(it.readBytes()).toList() }
    }

    private fun eachVersion(test: Old.() -> Unit) {
        val versions = Outside.repository.resolve("tests/formats")
            .listFiles { it -> File(it, "expected.json").exists() }
        assertTrue(versions!!.isNotEmpty())
        for (version in versions) Old(scratch.resolve(version.name).also { version.copyRecursively(it) }).test()
    }

    @Test
    fun `a cache runs and remembers, whatever fields a later version has added`() = eachVersion {
        val before = read(state)
        for (file in listOf(config, state)) rewrite(file, "later", JSONObject("{\"a\": [1]}"))
        open().use { model ->
            assertRuns(2, model)
            assertEquals("first" to 0.5, model.space to model.threshold)
            model.acceptSpace("second")
        }
        for (kept in listOf("secret", "min_releases", "keys")) assertEquals("${before[kept]}", "${read(state)[kept]}")
        assertEquals("wrong_output", read(state).getJSONArray("blocks").getJSONObject(0)["verdict"])
        val journal = read(state.resolveSibling("reports.json"))
        assertEquals(3, journal.getJSONArray("trials").getJSONObject(0)["release"])
        val manifest = before.getJSONObject("active").getJSONObject("manifest")["sha256"]
        assertTrue(state.resolveSibling("files/$manifest").delete())
        open().use { assertRuns(1, it) }
    }

    @Test
    fun `a bundle runs`() = eachVersion {
        folder.resolve("cache").deleteRecursively()
        open(bundle).use { model ->
            assertRuns(1, model)
            assertEquals("digit 9", model.assets.getValue("labels.txt").readLines().last())
        }
    }

    @Test
    fun `a newer cache is left as it is and the bundle runs, and a newer config is refused`() = eachVersion {
        ServerSocket(0, 1, InetAddress.getByName("127.0.0.1")).use { silent ->
            rewrite(config, "server", "http://127.0.0.1:${silent.localPort}")
            state.writeText("""{"format": 2, "sets": []}""")
            state.resolveSibling("bundled").apply { mkdir() }.resolve("theirs").writeText("unpacked")
            val before = contents()
            open(bundle).use { model ->
                assertRuns(1, model)
                assertContains(model.reason, "state.json $NEWER")
                assertContains(assertIs<StorageException>(model.update().error).message!!, NEWER)
                assertFailsWith<StorageException> { model.acceptSpace("second") }
            }
            assertEquals(before, contents())
        }
        rewrite(config, "format", 2)
        assertContains(assertFailsWith<FormatException> { open() }.message!!, NEWER)
    }
}
