package dev.shrinkship

import dev.shrinkship.UpdateStatus.CURRENT
import dev.shrinkship.UpdateStatus.PENDING
import dev.shrinkship.local.Platform
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals

private const val IMPOSSIBLE_MS = 0.001
private val FLAGSHIP = BridgeOptions(profile = ProfileOverrides("sm8550", 8192, "android-14", speed = 10))
private val IN_BATTERY_SAVER = Platform(slowedBy = { "in battery saver" })

/** A device moves between a release's variants as its timings, tier and budgets change. */
internal class BudgetTest : AppTest() {
    @Test
    fun `a missed budget is confirmed by a second trial, and the file is kept`() {
        ship(spec("small", 1024, 0.96, "p95_ms" to 0.0001))
        var asked = 0
        bridge(platform = Platform(slowedBy = { null.also { asked++ } })).model(name, maxP95Ms = IMPOSSIBLE_MS).update()
        assertEquals(2 * 2 to listOf("small 1 slow"), asked to trials()) // before and after each trial
        assertEquals(0, open().update().downloadedBytes)
    }

    @Test
    fun `a slowed trial waits three times for a fair one, and no timing of it is reported`() {
        ship()
        installed().use { ship(spec("small", 1024)); it.update() }
        repeat(3) {
            bridge(platform = IN_BATTERY_SAVER).model(name, maxP95Ms = IMPOSSIBLE_MS).use { model ->
                assertRuns(1, model)
                assertContains(model.reason, "in battery saver")
            }
        }
        assertEquals(2L to emptyList(), state().pending?.release to state().blocks)
        bridge(platform = IN_BATTERY_SAVER).model(name, maxP95Ms = IMPOSSIBLE_MS).use { assertRuns(2, it) }
        assertStatus(CURRENT, open().update())
        assertEquals(listOf("small 1 passed", "small 2 passed"), trials())
        assertEquals(listOf(true, false), proxy.reports("trial").map { it.has("p95") })
    }

    @Test
    fun `a slowed device with no model takes one, and only its other calls count as slow`() {
        ship(spec("small", 1024, 0.96, "p95_ms" to 0.0001))
        val slowCalls = listOf(IN_BATTERY_SAVER, Platform()).map { platform ->
            bridge(platform = platform).model(name, maxP95Ms = IMPOSSIBLE_MS).use {
                it.update()
                it.run(X)
            }
            state().active?.slowCalls
        }
        assertEquals(listOf(0.0, 1.0), slowCalls)
    }

    @Test
    fun `a device follows a changed tier there and back`() {
        ship()
        val model = open(options = FLAGSHIP).apply { update() }
        for ((ramMb, variant) in listOf(12_000 to "small", 6000 to "large")) {
            python("ask", "call" to "edit_tier", "arguments" to listOf("flagship"), "min_ram_mb" to ramMb)
            assertStatus(PENDING, model.update())
            model.reload()
            assertRuns(1, model, variant)
            assertStatus(CURRENT, model.update())
        }
    }
}
