package dev.shrinkship

import dev.shrinkship.UpdateStatus.ACTIVATED
import dev.shrinkship.UpdateStatus.CURRENT
import dev.shrinkship.UpdateStatus.DEFERRED
import dev.shrinkship.UpdateStatus.FAILED
import dev.shrinkship.UpdateStatus.PENDING
import java.util.concurrent.CountDownLatch
import java.util.concurrent.FutureTask
import kotlin.concurrent.thread
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertFalse
import kotlin.test.assertIs
import kotlin.test.assertTrue

internal class DeliveryTest : AppTest() {
    private val wide = spec("small", 1024)

    @Test
    fun `the first update activates the tier's variant, which gives Python's output`() {
        ship()
        val model = open()
        assertContains(assertFailsWith<NotReadyException> { model.run(X) }.message!!, "call update()")
        val result = assertStatus(ACTIVATED, model.update())
        assertEquals("entry", result.tier)
        assertFalse(result.isPatched)
        assertRuns(1, model)
        assertEquals("digit 0", model.assets.getValue("labels.txt").readLines().first())
        assertEquals(0, assertStatus(CURRENT, model.update()).downloadedBytes)
        assertEquals(setOf("shrinkship"), proxy.exchanges.map { it.asked["user-agent"] }.toSet())
        assertEquals("gzip", proxy.exchanges.first().headers["content-encoding"])
        assertEquals(
            setOf("identity"),
            proxy.exchanges.filter { it.isPatch }.map { it.asked["accept-encoding"] }.toSet(),
        )
        assertTidy()
    }

    @Test
    fun `a device describes itself well enough to be served, and keeps its best speed`() {
        ship()
        Bridge.open(config, cache.parentFile).model(name).use { assertStatus(ACTIVATED, it.update()) }
        val probe = cache.resolveSibling("_speed.json")
        fun checkInAfter(speed: Int): String {
            probe.writeText(probe.readText().replace(Regex("\"speed\":-?[0-9]+"), "\"speed\":$speed"))
            Bridge.open(config, cache.parentFile).model(name).use { it.update() }
            return proxy.exchanges.last { it.isOffer }.path
        }
        assertContains(checkInAfter(31), Regex("run=onnxruntime-1[.][0-9]+,speed=31$"))
        checkInAfter(-99)
        assertTrue("-99" !in probe.readText())
    }

    @Test
    fun `the next release comes as a patch and waits for a reload, and older ones leave the disk`() {
        val first = ship(wide)
        val model = open()
        val full = model.update().downloadedBytes
        ship(wide)
        val result = assertStatus(PENDING, model.update())
        assertTrue(result.isPatched && result.downloadedBytes < full / 20, "${result.downloadedBytes} of $full bytes")
        assertRuns(1, model)
        assertTrue(model.reload())
        assertRuns(2, model)
        ship(wide)
        model.apply { update(); reload(); update() }
        assertRuns(3, model)
        assertFalse(first.exists())
    }

    @Test
    fun `an offline start asks for nothing, and an offline update takes nothing away`() {
        ship()
        installed().close()
        proxy.exchanges.clear()
        val model = open()
        assertRuns(1, model)
        assertEquals(0, proxy.exchanges.size)
        proxy.spoil = { it.drop = true }
        val results = List(3) { assertStatus(FAILED, model.update()) }
        assertIs<NetworkException>(results[0].error)
        assertTrue(results[0].checkAfterS in 60.0..90.0 && results[2].checkAfterS in 240.0..360.0)
        assertRuns(1, model)
    }

    @Test
    fun `a cut download resumes at once, with or without a stated length`() {
        ship(wide)
        proxy.spoil = {
            if (it.isPatch && it.body.size > 100_000) it.cutAt = 100_000
            if (it.isPatch && "range" in it.asked) it.headers["content-length"] = null
        }
        val model = open()
        assertStatus(ACTIVATED, model.update())
        assertEquals(listOf("bytes=100000-", "bytes=200000-"), proxy.exchanges.mapNotNull { it.asked["range"] })
        assertRuns(1, model)
    }

    @Test
    fun `a stalled download times out, and the next update resumes it`() {
        ship(wide)
        proxy.spoil = { if (it.isPatch) it.apply { cutAt = if ("range" in asked) 0 else 5000 }.stall = true }
        val impatient = BridgeOptions(timeoutS = 1.0, profile = PHONE)
        assertIs<NetworkException>(open(options = impatient).update().error)
        proxy.spoil = {}
        proxy.exchanges.clear()
        assertRuns(1, installed())
        assertEquals(listOf("bytes=5000-"), proxy.exchanges.mapNotNull { it.asked["range"] })
    }

    @Test
    fun `the app can decline, watch and cancel a download, and a part that rotted is started again`() {
        ship(wide)
        val model = open()
        var size = 0L
        assertStatus(DEFERRED, model.update(allow = { size = it; false }))
        assertTrue(proxy.exchanges.none { it.isPatch })
        var done = 0L
        assertStatus(DEFERRED, model.update(progress = { bytes, _ -> done = bytes }, cancel = { done > 0 }))
        val part = cache.resolve("partial").children().single()
        assertTrue(done in 1 until size && part.length() == done)
        part.writeBytes(ByteArray(done.toInt()))
        val seen = ArrayList<Pair<Long, Long>>()
        assertStatus(ACTIVATED, model.update({ it == size - done }, { bytes, total -> seen += bytes to total }))
        assertEquals(size to size, seen.last())
        assertTidy()
    }

    @Test
    fun `an interrupt cancels a download, and leaves the thread interrupted`() {
        ship(wide)
        val result = open().update(progress = { _, _ -> Thread.currentThread().interrupt() })
        assertTrue(Thread.interrupted())
        assertStatus(DEFERRED, result)
    }

    @Test
    fun `an update that waits for another can be cancelled, and one that waits on downloads nothing`() {
        ship(wide)
        val (first, second) = List(2) { open() }
        val downloading = CountDownLatch(1)
        val go = CountDownLatch(1)
        val task = FutureTask { first.update(progress = { _, _ -> downloading.countDown(); go.await() }) }
        thread(block = task::run)
        downloading.await()
        assertStatus(DEFERRED, second.update(cancel = { true }))
        assertEquals(0, assertStatus(ACTIVATED, second.update(cancel = { go.countDown(); false })).downloadedBytes)
        assertStatus(ACTIVATED, task.get())
    }

    @Test
    fun `a quota gives up the previous release only if that is enough`() {
        fun quota(mb: Double) = open(options = BridgeOptions(maxCacheMb = mb, profile = PHONE))
        val first = ship(wide)
        installed()
        ship(wide)
        installed()
        ship(wide)
        val cramped = quota(0.5)
        assertContains(assertIs<StorageException>(cramped.update().error).message!!, "quota is 0.5 MB")
        assertTrue(first.exists())
        assertRuns(2, cramped)
        assertStatus(PENDING, quota(0.7).update())
        assertFalse(first.exists())
    }

    @Test
    fun `Retry-After is respected unless the clock goes back`() {
        ship()
        val model = open()
        proxy.spoil = { it.replace(503, ByteArray(0), "retry-after" to "600") }
        assertTrue(assertStatus(FAILED, model.update()).checkAfterS >= 600)
        proxy.spoil = {}
        assertEquals(600.0, assertStatus(DEFERRED, model.update()).checkAfterS, 0.01)
        assertEquals(1, proxy.exchanges.size)
        now -= 1
        assertStatus(ACTIVATED, model.update())
    }

    @Test
    fun `a bad reply takes no model away`() {
        ship()
        val model = installed()
        val replies = mapOf<String, (Exchange) -> Unit>(
            "HTTP status 500" to { it.replace(500, ByteArray(0)) },
            "HTTP status 302" to { it.replace(302, ByteArray(0), "location" to it.path) },
            "not valid" to { it.replace(200, "<html>Sign in</html>".toByteArray()) },
            "nests deeper" to { it.replace(200, "[".repeat(1_000_000).toByteArray()) },
            "has format 2" to { it.replace(200, """{"format": 2}""".toByteArray()) },
            "longer than" to { it.replace(200, ByteArray(5_000_000)) },
        )
        for ((reason, spoil) in replies) {
            proxy.spoil = spoil
            assertContains(assertStatus(FAILED, model.update()).reason, reason)
        }
        assertTrue(model.reload())
        assertRuns(1, model)
    }

    @Test
    fun `a device updates through redirected files, which keep their range`() {
        ship(wide)
        proxy.spoil = {
            if ("/files/" in it.path && "?" !in it.path) {
                it.replace(307, ByteArray(0), "location" to "${it.path}?signed=1")
            }
            if (it.isPatch && it.status == 200) it.cutAt = 1000
        }
        assertRuns(1, installed())
        assertEquals(listOf(307, 206), proxy.exchanges.filter { it.asked["range"] == "bytes=1000-" }.map { it.status })
    }

    @Test
    fun `a byte flipped on the way never reaches run`() {
        ship()
        val model = open()
        for (kind in listOf(Exchange::isManifest, Exchange::isPatch)) {
            proxy.spoil = { if (kind(it)) it.body[it.body.size / 2]++ }
            assertIs<TrustException>(model.update().error)
            assertFalse(model.reload())
            assertTidy()
        }
    }

    @Test
    fun `a full download follows a patch that fails`() {
        ship(wide)
        val model = installed()
        ship(wide)
        proxy.spoil = { if (it.isPatch && it.body.size < 10_000) it.body += ByteArray(100_000) }
        assertFalse(assertStatus(PENDING, model.update()).isPatched)
        model.reload()
        assertRuns(2, model)
        assertTidy()
    }

    @Test
    fun `a replayed offer cannot take a device below min_release`() {
        val first = ship()
        installed()
        val old = proxy.exchanges.first()
        val second = ship(minRelease = 2)
        installed().close()
        assertTrue(first.exists())
        second.delete()
        proxy.spoil = { if (it.isOffer) it.apply { body = old.body }.headers += old.headers }
        val model = open()
        assertContains(assertIs<TrustException>(model.update().error).message!!, "min_release of 2")
        assertFalse(model.isReady)
    }

    @Test
    fun `once its key is dropped a release runs on, and nothing more of that key is taken`() {
        ship()
        installed().close()
        python("trust_another_key")
        val model = open()
        assertIs<TrustException>(model.update().error)
        assertTrue(state().active!!.distrusted && model.reload())
    }
}
