package dev.shrinkship

import dev.shrinkship.UpdateStatus.ACTIVATED
import dev.shrinkship.UpdateStatus.CURRENT
import dev.shrinkship.UpdateStatus.NEEDS_CONSENT
import dev.shrinkship.UpdateStatus.PENDING
import dev.shrinkship.UpdateStatus.UNAVAILABLE
import org.json.JSONObject
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertFalse
import kotlin.test.assertIs
import kotlin.test.assertNull
import kotlin.test.assertTrue

internal class ActivationTest : AppTest() {
    @Test
    fun `a wrong output falls down the list and is reported`() {
        ship(wrong = "small")
        val model = open()
        assertContains(assertStatus(ACTIVATED, model.update()).rejected.getValue("small"), "another output")
        assertRuns(1, model, "large")
        assertEquals(listOf("small 1 wrong_output", "large 1 passed"), trials())
    }

    @Test
    fun `after two trials that never end the previous model is back, and the block expires`() {
        ship()
        installed().apply { ship(spec("small", 32), wrong = "small") }.apply { update() }.close()
        // A failed trial reads the clock before it is recorded. This clock ends the opening there, as a crash would.
        for (attempt in 1L..2L) {
            val dying = bridge(clock = { if (attempt in state().attempts.values) throw InternalError() else now })
            assertFailsWith<InternalError> { dying.model(name) }
        }
        val model = open()
        assertRuns(1, model)
        assertContains(model.reason, "process died")
        assertStatus(UNAVAILABLE, model.update())
        assertEquals("small 2 crashed", trials().last())
        nextDay(2)
        assertStatus(PENDING, model.update())
    }

    @Test
    fun `a slow trial is tried again without a download, and its report says that it is a repeat`() {
        ship(spec("small", 1024, 0.96, "p95_ms" to 0.0001))
        bridge().model(name, maxP95Ms = 0.001).use { model ->
            assertContains(assertStatus(UNAVAILABLE, model.update()).reason, "the budget is 0.001 ms")
            assertEquals(0, assertStatus(UNAVAILABLE, model.update()).downloadedBytes)
        }
        assertEquals(listOf("small 1 slow", "small 1 slow again"), trials())
        assertRuns(1, installed())
    }

    @Test
    fun `a withdrawal goes back with no download, and leaves no update available`() {
        ship()
        installed()
        ship()
        val model = installed()
        rollBack()
        proxy.exchanges.clear()
        assertEquals(1, assertStatus(PENDING, model.update()).release)
        model.reload()
        assertRuns(1, model)
        assertStatus(CURRENT, model.update())
        assertTrue(proxy.exchanges.none { "/files/" in it.path })
    }

    @Test
    fun `with nothing to go back to, a withdrawn release runs until the stable one arrives`() {
        repeat(2) { ship() }
        val model = installed()
        rollBack()
        assertStatus(UpdateStatus.DEFERRED, model.update(allow = { false }))
        model.reload()
        assertRuns(2, model)
        assertRuns(1, installed())
    }

    @Test
    fun `a denied variant gives way to the next choice`() {
        ship()
        assertRuns(1, installed())
        python("ask", "call" to "deny", "arguments" to listOf("small"), "chip" to "sm8550")
        assertRuns(1, installed(), "large")
    }

    @Test
    fun `a release packed in the app works offline, is a base for patches, and is back after a withdrawal`() {
        ship()
        val model = open(packed(apk(1)))
        assertRuns(1, model)
        assertEquals(10, model.assets.getValue("labels.txt").readLines().size)
        assertEquals(0, proxy.exchanges.size)
        ship()
        assertTrue(assertStatus(PENDING, model.update()).isPatched)
        model.reload()
        assertRuns(2, model)
        rollBack()
        cache.resolve("bundled").children().forEach { it.writeText("rotted") }
        assertEquals(0, assertStatus(PENDING, model.update()).downloadedBytes)
        model.reload()
        assertRuns(1, model)
    }

    @Test
    fun `a newer bundle wins, and what the old one unpacked is deleted`() {
        val old = ship()
        open(packed(apk(1))).close()
        assertTrue(cache.resolve("bundled/${old.name}").exists())
        ship()
        assertRuns(2, open(packed(apk(2))))
        assertFalse(cache.resolve("bundled/${old.name}").exists())
    }

    @Test
    fun `a cache that cannot be written runs a bundled folder, and says why it cannot run a packed one`() {
        ship()
        cache.parentFile.writeText("a file in the folder's place")
        val model = open(BundledRelease.inFolder(bundle(1)))
        assertRuns(1, model)
        assertIs<StorageException>(model.update().error)
        assertFailsWith<StorageException> { model.acceptSpace("any") }
        assertContains(open(packed(apk(1))).reason, "cannot be unpacked")
    }

    @Test
    fun `a damaged file falls back to the previous release, and an update repairs it`() {
        ship()
        installed()
        val file = ship()
        installed().close()
        file.appendText("!")
        val model = open()
        assertRuns(1, model)
        assertContains(model.reason, "small of release 2 has a damaged or missing file")
        assertRuns(2, installed())
        cache.resolve("state.json").writeText("{\"secret\":")
        assertEquals(0, assertStatus(ACTIVATED, open().update()).downloadedBytes)
    }

    @Test
    fun `a new embedding space waits for consent, also after the cache is cleared`() {
        ship(spec("small", 32, 0.96, "space" to "old", "threshold" to 0.5))
        val model = installed()
        assertEquals("old" to 0.5, model.space to model.threshold)
        ship(spec("small", 32, 0.96, "space" to "new", "threshold" to 0.7))
        assertEquals("new", assertStatus(NEEDS_CONSENT, model.update()).space)
        bridge(cacheDir = folder.resolve("cleared")).model(name, enrolledSpace = "old").use {
            assertStatus(NEEDS_CONSENT, it.update())
        }
        model.acceptSpace("new")
        assertStatus(PENDING, model.update())
        model.reload()
        assertEquals("new" to 0.7, model.space to model.threshold)
        assertNull(model.thresholdFor("old"))
    }

    @Test
    fun `a cache that Python wrote opens here, with its waiting samples`() {
        ship(wrong = "small")
        val theirs = python("python_device", "update" to true) as JSONObject
        val before = state()
        proxy.exchanges.clear()
        val model = open()
        assertOutput(theirs.getJSONArray("output"), model)
        assertEquals(before.secret to before.blocks, state().secret to state().blocks)
        nextDay()
        model.update()
        // Python's ONNX Runtime is another version, so the file had a new trial here.
        assertEquals("large 1 passed again", trials().first())
        assertEquals(4, proxy.reports("usage").single().getJSONObject("outcomes")["accepted"])
    }

    @Test
    fun `a cache that was written here opens in Python`() {
        ship()
        installed().apply { ship(spec("small", 32), wrong = "small") }.use {
            it.update()
            it.reload()
            it.run(X)
        }
        val read = python("python_files") as JSONObject
        assertEquals(listOf(1, 1, 1), listOf("blocks", "trials", "usage").map(read::getInt))
        assertEquals(1, (python("python_device", "update" to false) as JSONObject)["release"])
    }
}
