package dev.shrinkship

import dev.shrinkship.UpdateStatus.ACTIVATED
import dev.shrinkship.UpdateStatus.CURRENT
import dev.shrinkship.UpdateStatus.DEFERRED
import dev.shrinkship.UpdateStatus.PENDING
import dev.shrinkship.local.Platform
import dev.shrinkship.local.readProcessFacts
import java.io.File
import java.util.concurrent.CountDownLatch
import kotlin.concurrent.thread
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertTrue

/** An app that is closed, killed or frozen. */
internal class ExitTest : AppTest() {
    private fun pendingRelease2() {
        ship(spec("small", 32))
        installed().apply { ship(spec("small", 32)) }.use { assertStatus(PENDING, it.update()) }
    }

    /** A trial asks the platform as it begins. An Error there leaves the cache as a kill would. */
    private fun dieInTrial(orderly: Boolean = false, bundled: BundledRelease? = null) {
        val dying = Platform(slowedBy = { throw InternalError() }, endedInOrder = { orderly })
        assertFailsWith<InternalError> { bridge(platform = dying).model(name, bundled).update() }
    }

    @Test
    fun `SIGTERM in a trial is no crash`() {
        pendingRelease2()
        repeat(2) {
            val java = File(System.getProperty("java.home"), "bin/java").path
            val main = listOf("-cp", System.getProperty("java.class.path"), AppInTrial::class.java.name, "$folder")
            val app = ProcessBuilder(listOf(java, "-XX:TieredStopAtLevel=1") + main).start()
            assertEquals("in a trial", app.inputStream.bufferedReader().readLine())
            app.toHandle().destroy()
            assertEquals(128 + 15, app.waitFor())
        }
        assertRuns(2, installed())
        assertEquals(listOf("small 1 passed", "small 2 passed"), trials())
    }

    @Test
    fun `an exit that the system calls orderly is no crash, until the eighth`() {
        pendingRelease2()
        repeat(8) { dieInTrial(orderly = true) }
        bridge(platform = Platform(endedInOrder = { true })).model(name).use {
            assertRuns(1, it)
            it.update()
        }
        assertEquals("small 2 slow", trials().last())
    }

    @Test
    fun `two unexplained deaths take away no only model, and report no crash`() {
        ship(spec("small", 32))
        val bundled = packed(apk(1))
        repeat(2) { dieInTrial(bundled = bundled) }
        val model = open(bundled)
        assertRuns(1, model)
        assertStatus(CURRENT, model.update())
        assertEquals(listOf("small 1 passed"), trials())
    }

    @Test
    fun `an only model that keeps crashing leaves the app time to report it`() {
        ship(spec("small", 32))
        repeat(3) { dieInTrial() }
        val model = open()
        assertContains(model.update().reason, "process died")
        assertEquals(listOf("small 1 crashed", "small 1 crashed again"), trials())
        now += 60
        assertTrue(model.reload())
    }

    @Test
    fun `a frozen holder of the locks stops neither the model nor a withdrawal`() {
        repeat(2) {
            ship()
            installed()
        }
        val model = open(options = BridgeOptions(timeoutS = 1.0, profile = PHONE))
        rollBack()
        val (held, done) = List(2) { CountDownLatch(1) }
        val holder = thread {
            locked(cache.resolve("update.lock")) {
                locked(cache.resolve("state.lock")) {
                    held.countDown()
                    done.await()
                }
            }
        }
        try {
            held.await()
            assertStatus(PENDING, model.update())
            assertRuns(1, model)
            assertContains(model.reason, "has held state.lock")
        } finally {
            done.countDown()
            holder.join()
        }
        assertRuns(1, installed())
        assertEquals(emptyList(), cache.children().filter { it.name.startsWith("recalled") })
    }

    @Test
    fun `cancel ends a trial`() {
        ship()
        var inTrial = false
        bridge(platform = Platform(slowedBy = { null.also { inTrial = true } })).model(name).use { model ->
            repeat(3) {
                inTrial = false
                assertStatus(DEFERRED, model.update(cancel = { inTrial }))
            }
            assertStatus(ACTIVATED, model.update())
        }
        assertEquals(listOf("small 1 passed"), trials())
    }
}

/** The process that [ExitTest] ends. It also ends with its input, so it does not outlive the test. */
internal object AppInTrial {
    @JvmStatic
    fun main(arguments: Array<String>) {
        val folder = File(arguments.single())
        val waiting = Platform(slowedBy = { println("in a trial").also { System.`in`.read() }.let { null } })
        val config = readConfig("device.json", folder.resolve("device.json")::inputStream)
        Bridge(config, folder.resolve("cache"), BridgeOptions(profile = PHONE), ::readProcessFacts, platform = waiting)
            .model(folder.name)
    }
}
