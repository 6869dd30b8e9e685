package dev.shrinkship

import org.json.JSONObject
import kotlin.test.Test
import kotlin.test.assertEquals

/** What is sent again, and the bytes that a report counts. */
internal class ReportingTest : AppTest() {
    private fun kindsSent() = proxy.exchanges.filter { it.isReport }
        .flatMap { JSONObject(String(it.sent)).getJSONArray("reports").items() }
        .map { (it as JSONObject)["kind"] }

    private fun travelled(which: (Exchange) -> Boolean = { true }) =
        proxy.exchanges.filter { it.status == 200 && which(it) }.sumOf { it.body.size.toLong() }

    private fun reported() = proxy.reports("trial").map { it.getLong("downloaded_bytes") }

    @Test
    fun `reports that the server did not take are sent again, and no others`() {
        ship()
        proxy.spoil = { if (it.isReport) it.status = 503 }
        val model = installed()
        model.run(X)
        proxy.spoil = { if (it.isReport) it.drop = true }
        model.update()
        assertEquals(listOf("trial", "trial"), kindsSent())
        nextDay()
        proxy.spoil = { if (it.isReport) it.status = 429 }
        model.update()
        proxy.spoil = {}
        repeat(2) { model.apply { run(X) }.update() }
        assertEquals(listOf("trial", "trial", "usage", "usage"), kindsSent())
    }

    @Test
    fun `two trials count all that was fetched, and share no byte`() {
        ship(spec("small", 32), spec("large", 64), wrong = "small")
        assertEquals(open().update().downloadedBytes, travelled())
        assertEquals(2 to travelled(), reported().size to reported().sum())
    }

    @Test
    fun `a manifest is fetched once however often the app declines, and is counted later`() {
        ship()
        val declined = List(2) { open().update(allow = { false }).downloadedBytes }
        val manifest = travelled { it.isManifest }
        assertEquals(listOf(proxy.exchanges[0].body.size + manifest, 0), declined)
        proxy.exchanges.clear()
        assertEquals(open().update().downloadedBytes, travelled())
        assertEquals(listOf(travelled() + manifest), reported())
    }
}
