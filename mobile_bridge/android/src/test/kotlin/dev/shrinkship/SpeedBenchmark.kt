package dev.shrinkship

import org.junit.jupiter.api.io.TempDir
import java.io.File
import kotlin.test.Test

/** Runs only when named: `mvn test -Dtest=SpeedBenchmark`. Each figure is the median of five fresh processes. */
class SpeedBenchmark {
    private fun medians(run: () -> String): List<Double> {
        val rows = List(5) { run().trim().split(" ").map(String::toDouble) }
        return rows[0].indices.map { column -> rows.map { it[column] }.sorted()[2] }
    }

    @Test
    fun patches(@TempDir folder: File) {
        for (kind in listOf("int8", "float32")) {
            Outside.python("patch_files.py", folder, kind, 100)
            val megabytes = folder.resolve("new").length() / 1e6
            val (clock, cpu) = medians { Outside.app("patch", folder) }.map { megabytes / it }
            println("$kind update to %.0f MB: %.0f MB/s by the clock, %.0f by CPU time".format(megabytes, clock, cpu))
        }
    }

    @Test
    fun probe() {
        val script = "from shrinkship_bridge.runtimes.speed import measure_speed; print(measure_speed())"
        val python = medians { Outside.run(listOf(Outside.repository.resolve(".venv/bin/python"), "-c", script)) }
        println("speed: %.2f in Kotlin, %.2f in Python".format(medians { Outside.app("speed") }[0], python[0]))
    }
}
