package dev.shrinkship

import dev.shrinkship.UpdateStatus.CURRENT
import dev.shrinkship.UpdateStatus.DEFERRED
import dev.shrinkship.UpdateStatus.NEEDS_CONSENT
import dev.shrinkship.UpdateStatus.PENDING
import kotlin.test.Test
import kotlin.test.assertEquals
import kotlin.test.assertIs
import kotlin.test.assertTrue

/** What a device must leave, whatever is in the way, and what must never leave it with nothing. */
internal class WithdrawalTest : AppTest() {
    private fun face(space: String) = spec("small", 32, 0.96, "space" to space, "threshold" to 0.5)

    @Test
    fun `the min_release of a candidate that was declined or failed binds nothing`() {
        ship()
        val model = open()
        ship(spec("small", 32), wrong = "small", minRelease = 2, percent = 99.999)
        assertStatus(DEFERRED, model.update(allow = { false }))
        model.update()
        rollBack()
        assertStatus(CURRENT, model.update())
        assertRuns(1, model)
    }

    @Test
    fun `a withdrawal holds where the state cannot be written, and outlasts the process`() {
        ship()
        installed()
        ship()
        val model = installed()
        rollBack()
        cache.resolve("state.tmp/in the way").mkdirs()
        assertIs<StorageException>(assertStatus(PENDING, model.update()).error)
        assertRuns(1, model)
        assertRuns(1, open())
    }

    @Test
    fun `a withdrawn face model stops without consent, and the app is told`() {
        ship(face("old"))
        ship(face("new"))
        val model = installed()
        rollBack()
        assertEquals("new", assertStatus(PENDING, model.update()).staleSpace)
        assertRuns(1, model)
        assertEquals("new" to null, open().run { staleSpace to threshold })
        model.acceptSpace(assertStatus(NEEDS_CONSENT, model.update()).space!!)
        assertEquals(null to 0.5, model.staleSpace to model.threshold)
        assertStatus(CURRENT, model.update())
    }

    @Test
    fun `a cleared cache lets no other space in, and takes no loaded model away`() {
        ship(face("old"))
        val model = installed()
        ship(face("new"))
        for (opened in listOf({ model }, { open() })) {
            cache.parentFile.deleteRecursively()
            assertStatus(NEEDS_CONSENT, opened().update())
        }
        assertTrue(model.reload())
        assertRuns(1, model)
    }

    @Test
    fun `a device that moves to another server leaves what it got from the first`() {
        ship()
        ship(minRelease = 2, percent = 99.999)
        installed().close()
        rollBack()
        config.writeText(config.readText().replace(proxy.url, TestServer.url))
        val model = open()
        assertRuns(2, model)
        assertStatus(PENDING, model.update())
        model.reload()
        assertRuns(1, model)
        assertStatus(CURRENT, model.update())
    }

    @Test
    fun `a server under a new address confirms what the device holds`() {
        ship()
        installed().close()
        config.writeText(config.readText().replace(proxy.url, TestServer.url))
        assertStatus(CURRENT, open().update())
    }
}
