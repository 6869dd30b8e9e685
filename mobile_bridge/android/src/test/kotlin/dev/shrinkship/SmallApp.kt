package dev.shrinkship

import dev.shrinkship.patch.applyPatch
import dev.shrinkship.runtimes.AppManifest
import dev.shrinkship.runtimes.ENGINES
import dev.shrinkship.runtimes.Engines
import dev.shrinkship.runtimes.measureSpeed
import java.io.File

/** What tests run where they choose the heap, the class path or the environment. */
internal object SmallApp {
    @JvmStatic
    fun main(arguments: Array<String>) {
        when (arguments[0]) {
            "patch" -> patch(File(arguments[1]))
            "speed" -> println(measureSpeed())
            // Twice, since a class that once failed to start fails in another way after that.
            "start" -> repeat(2) { ENGINES.keys.forEach { report { Engines.start(it, AppManifest("1.6.0")).version } } }
            "run" -> ENGINES.keys.forEach { runtime -> report { run(runtime, File(arguments[1])) } }
        }
    }

    private fun run(runtime: String, model: File) = Engines.load(runtime, model).use { engine ->
        report { engine.run(listOf(Tensor.of(longArrayOf(9), 1))) }
        engine.run(listOf(Tensor.of(longArrayOf(8, 0, 3), 3)))
    }

    private fun report(action: () -> Any) = println(try { action() } catch (error: EngineException) { error.message })

    /** Prints the seconds that it took: by the clock, and of CPU on all threads, the compiler's too. */
    private fun patch(folder: File) {
        fun cpu() = ProcessHandle.current().info().totalCpuDuration().get().toNanos()
        val cpuBefore = cpu()
        val started = System.nanoTime()
        applyPatch(folder.resolve("old"), folder.resolve("patch"), folder.resolve("out"))
        println("${(System.nanoTime() - started) / 1e9} ${(cpu() - cpuBefore) / 1e9}")
    }
}
