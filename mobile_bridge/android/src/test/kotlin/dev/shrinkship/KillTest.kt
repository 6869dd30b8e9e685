package dev.shrinkship

import java.io.File
import java.util.concurrent.TimeUnit
import kotlin.concurrent.thread
import kotlin.random.Random
import kotlin.system.exitProcess
import kotlin.test.Test
import kotlin.test.assertEquals
import kotlin.test.assertTrue

private val STARTS = listOf("downloaded", "bundled", "empty")
private val KILLS = Integer.getInteger("kills", 12)

internal class KillTest : AppTest() {
    /** Each JVM updates three kinds of cache over and over. Only an update that began and did not end is a victim. */
    @Test
    fun `a JVM killed in the middle of an update leaves a whole model, and the next update succeeds`() {
        ship(spec("small", 1024))
        val apk = apk(1)
        bridge(cacheDir = folder.resolve("downloaded")).model(name).use { it.update() }
        ship(spec("small", 1024))
        val outputs = (1L..2L).associateWith(::outputOf)
        val random = Random(Integer.getInteger("seed", 1))
        val found = ArrayList<String>()
        repeat(KILLS) { kill ->
            val work = folder.resolve("kill-$kill")
            val child = start(work, "loop")
            try {
                // The first round is mostly the loading of classes, in which a kill would prove little.
                waitUntil("each kind has had a round") {
                    !child.isAlive || STARTS.all { work.resolve("$it-0/ended").exists() }
                }
                Thread.sleep(random.nextLong(400))
                assertTrue(child.isAlive, work.resolve("log").readText())
            } finally {
                child.destroyForcibly().waitFor()
            }
            for (victim in work.children().filter { it.resolve("began").exists() && !it.resolve("ended").exists() }) {
                val start = victim.name.substringBefore('-')
                bridge(cacheDir = victim).model(name, packed(apk).takeIf { start == "bundled" }).use { model ->
                    found += "$start: ${model.release ?: "none"}"
                    if (model.isReady || start != "empty") assertOutput(outputs.getValue(model.release ?: 1), model)
                    assertEquals(null, model.update().error)
                    assertTrue(model.reload())
                    assertOutput(outputs.getValue(2), model)
                    assertTidy(victim.resolve(name))
                }
            }
            work.deleteRecursively()
        }
        println(
            "The release after a kill, by what the cache began with: ${found.sorted().groupingBy { it }.eachCount()}",
        )
        assertTrue(found.size >= KILLS, "too few kills landed in an update: $found")
        assertTrue(
            found.any { it.endsWith("2") } && found.any { !it.endsWith("2") },
            "all kills landed on one side: $found",
        )
    }

    @Test
    fun `processes that share a cache download once, and a lock dies with its process`() {
        ship()
        val holder = start(folder.resolve("holder"), "hang")
        try {
            assertEquals(
                "downloading",
                holder.inputStream.bufferedReader().readLine(),
                folder.resolve("holder/log").readText(),
            )
            var waits = 0
            assertStatus(UpdateStatus.DEFERRED, open().update(cancel = { ++waits > 3 }))
            assertEquals(1, proxy.exchanges.count { it.isOffer })
        } finally {
            holder.destroyForcibly().waitFor()
        }
        val other = start(folder.resolve("other"), "once")
        waitUntil("the other process checks in") { !other.isAlive || proxy.exchanges.count { it.isOffer } == 2 }
        val model = open()
        assertEquals(0, model.update().downloadedBytes)
        assertRuns(1, model)
        assertTrue(other.waitFor(2, TimeUnit.MINUTES) && other.exitValue() == 0, folder.resolve("other/log").readText())
    }

    private fun start(work: File, mode: String): Process {
        work.mkdirs()
        val java = File(System.getProperty("java.home"), "bin/java").path
        // ONNX Runtime unpacks its library to the temporary folder, and a killed JVM leaves it there.
        val options =
            listOf("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Djava.io.tmpdir=$work")
        val main =
            listOf("-cp", System.getProperty("java.class.path"), UpdatingApp::class.java.name, mode, "$folder", "$work")
        return ProcessBuilder(listOf(java) + options + main).redirectError(work.resolve("log")).start()
    }
}

/** The process that [KillTest] starts. It ends with its input, so it does not outlive the test. */
internal object UpdatingApp {
    @JvmStatic
    fun main(arguments: Array<String>) {
        val (folder, work) = arguments.drop(1).map(::File)
        fun open(cache: File, bundled: BundledRelease? = null) =
            Bridge.open(
                folder.resolve("device.json"),
                cache,
                BridgeOptions(profile = PHONE),
            ).model(folder.name, bundled)
        Thread.setDefaultUncaughtExceptionHandler { _, error -> error.printStackTrace(); exitProcess(1) }
        thread(isDaemon = true) { System.`in`.read(); exitProcess(1) }
        when (arguments[0]) {
            "once" -> check(open(folder.resolve("cache")).update().status == UpdateStatus.ACTIVATED)
            "hang" -> open(folder.resolve("cache")).update(
                allow = { println("downloading"); Thread.sleep(Long.MAX_VALUE); true },
            )
            else -> for (start in STARTS) thread {
                val bundled = packed(folder.resolve("app-1.apk")).takeIf { start == "bundled" }
                for (round in 0..Int.MAX_VALUE) {
                    val cache = work.resolve("$start-$round").apply { mkdirs() }
                    if (start == "downloaded") folder.resolve(start).copyRecursively(cache)
                    open(cache, bundled).use { model ->
                        cache.resolve("began").createNewFile()
                        if (model.update().status == UpdateStatus.PENDING) model.reload()
                        check(model.release == 2L) { model.reason }
                        cache.resolve("ended").createNewFile()
                    }
                }
            }
        }
    }
}
