package dev.shrinkship

import dev.shrinkship.rules.Journal
import org.json.JSONArray
import org.json.JSONObject
import java.util.concurrent.FutureTask
import java.util.concurrent.TimeUnit
import java.util.concurrent.atomic.AtomicBoolean
import java.util.concurrent.atomic.AtomicInteger
import kotlin.concurrent.thread
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertFalse
import kotlin.test.assertTrue

internal fun waitUntil(what: String, condition: () -> Boolean) {
    val started = System.nanoTime()
    while (!condition()) {
        check(millisecondsSince(started) < 120_000) { "still waiting until $what" }
        Thread.sleep(2)
    }
}

internal class RunningTest : AppTest() {
    private val journal = cache.resolve("reports.json")

    @Test
    fun `two threads run while a third updates and reloads`() {
        ship()
        val model = installed()
        val outputs = mutableSetOf(model.run(X))
        val stop = AtomicBoolean()
        val calls = AtomicInteger()
        val runners = List(2) {
            FutureTask {
                buildSet {
                    while (!stop.get()) {
                        assertTrue(model.isReady)
                        add(model.run(X))
                        calls.incrementAndGet()
                    }
                }
            }.also { thread(block = it::run) }
        }
        try {
            repeat(12) { round ->
                val before = calls.get()
                waitUntil("the threads have run") { calls.get() > before + 10 || runners.any { it.isDone } }
                if (round == 5) ship().also { model.update() }
                assertTrue(model.reload())
            }
        } finally {
            stop.set(true)
        }
        outputs += model.run(X)
        assertEquals(2, outputs.size)
        assertEquals(outputs, runners.flatMap { it.get(1, TimeUnit.MINUTES) }.toSet())
    }

    @Test
    fun `a closed model says so until it is reloaded`() {
        ship()
        val model = installed().apply { close(); close() }
        for (call in listOf({ model.run(X) }, { model.update() }, { model.contract })) {
            assertContains(assertFailsWith<NotReadyException> { call() }.message!!, "it was closed")
        }
        assertTrue(model.reload())
        assertRuns(1, model)
    }

    @Test
    fun `a day of use by twenty devices shows up in the client's latency table`() {
        ship()
        config.writeText(config.readText().replace(proxy.url, TestServer.url)) // which keeps connections alive
        val models = List(20) { bridge(cacheDir = folder.resolve("phone-$it")).model(name) }
        for (model in models) model.apply { update(); repeat(3) { run(X) }; update() }
        nextDay()
        for (model in models) model.use { it.update() }
        val row = (python("table", "view" to "latency") as JSONArray).items().single() as JSONObject
        assertEquals(listOf("entry", "small", 20), listOf("tier", "variant", "reports").map(row::get))
        assertTrue(row.getDouble("p50_ms") > 0)
    }

    @Test
    fun `a day of use through several models is one report, sent once even if no reply comes`() {
        ship()
        val model = installed()
        open().use { other -> repeat(3000) { other.run(X) } }
        model.recordOutcome("accepted", false)
        model.update()
        assertEquals(0, proxy.reports("usage").size)
        nextDay()
        proxy.spoil = { it.drop = it.isReport }
        repeat(2) { assertStatus(UpdateStatus.CURRENT, model.update()) }
        val report = proxy.reports("usage").single()
        assertEquals(16, report.getJSONArray("samples").length())
        assertEquals(0, report.getJSONObject("outcomes")["accepted"])
    }

    @Test
    fun `samples reach the disk though the app never closes the model`() {
        ship()
        installed().run(X)
        waitUntil("the timer has saved the call") {
            readJson(journal, ::Journal)?.usage?.singleOrNull()?.timesMs?.count == 1L
        }
    }

    @Test
    fun `with reporting off nothing is kept or sent, and slow calls are still counted`() {
        ship()
        installed().use { it.run(X) }
        assertTrue(journal.exists())
        ship()
        proxy.exchanges.clear()
        bridge(BridgeOptions(reporting = false, profile = PHONE)).model(name, maxP95Ms = 1000.0).use { model ->
            model.apply { update(); reload(); run(X); recordOutcome("accepted"); update() }
            assertEquals(2L to 1L, model.release to state().active?.calls)
            nextDay()
            model.update()
        }
        assertFalse(journal.exists())
        assertTrue(proxy.exchanges.none { it.isReport })
    }

    @Test
    fun `mistakes name their cause`() {
        ship()
        val model = installed()
        val mistakes = mapOf<String, () -> Any>(
            "has shape [64]; the model takes float32[1, 64]" to { model.run(Tensor.of(FloatArray(64), 64)) },
            "takes 1 input(s) (x), and got 2" to { model.run(X, X) },
            "no outcome 'liked'; it has accepted" to { model.recordOutcome("liked") },
            "no contract for the model 'other'" to { bridge().model("other") },
            "maxP95Ms must be above zero" to { bridge().model(name, maxP95Ms = Double.NaN) },
            "timeoutS must be above zero" to { BridgeOptions(timeoutS = 0.0) },
            "is not a folder" to { BundledRelease.inFolder(config) },
            "cannot read the device config" to { Bridge.open(folder.resolve("absent.json"), cache) },
        )
        for ((cause, mistake) in mistakes) {
            assertContains(assertFailsWith<InputException> { mistake() }.message!!, cause)
        }
        config.writeText(
            "\uFEFF" + config.readText().replace("\\n", "\\r\\n").replace(proxy.url, proxy.url + "/") + "\r\n",
        )
        bridge(cacheDir = folder.resolve("other")).model(name).use { assertStatus(UpdateStatus.ACTIVATED, it.update()) }
        val saved = readConfig("it", config::inputStream)
        config.writeText(config.readText().replace(proxy.url, " ${proxy.url}"), Charsets.UTF_16LE)
        assertEquals(saved, readConfig("it", config::inputStream))
        config.writeText("{}")
        assertContains(assertFailsWith<FormatException> { bridge() }.message!!, "server")
    }
}
