package dev.shrinkship

import java.io.File
import java.util.concurrent.TimeUnit
import kotlin.test.assertEquals
import kotlin.test.assertTrue

/** Runs Python's side of a test, or [SmallApp] in a JVM of its own. */
internal object Outside {
    val repository = File(System.getProperty("shrinkship.repository"))
    val classPath = System.getProperty("java.class.path").split(File.pathSeparator)
    val output: File = File(classPath.first { it.endsWith("test-classes") }).parentFile
    val withoutRuntimes = classPath.filter { "onnxruntime" !in File(it).name }

    /** The folder that `engine_files.py` has filled. */
    val engineFiles: File by lazy { output.resolve("engine-files").also { python("engine_files.py", it) } }

    fun python(script: String, folder: File, vararg arguments: Any) {
        folder.mkdirs()
        val path = repository.resolve("mobile_bridge/android/src/test/python/$script")
        run(listOf(repository.resolve(".venv/bin/python"), path, folder, *arguments))
    }

    fun app(vararg arguments: Any, classes: List<String> = classPath, unset: String = ""): String {
        val java = File(System.getProperty("java.home"), "bin/java")
        val options = listOf("-Xmx16m", "-XX:+UseSerialGC", "-cp", classes.joinToString(File.pathSeparator))
        return run(listOf(java) + options + SmallApp::class.java.name + arguments, unset)
    }

    fun run(command: List<Any>, unset: String = ""): String {
        val log = File.createTempFile("outside", ".log")
        val builder = ProcessBuilder(command.map { it.toString() }).redirectErrorStream(true).redirectOutput(log)
        val process = builder.apply { environment().remove(unset) }.start()
        try {
            assertTrue(process.waitFor(5, TimeUnit.MINUTES), "${command.first()} hangs")
            return log.readText().also { assertEquals(0, process.exitValue(), it) }
        } finally {
            process.destroyForcibly()
            log.delete()
        }
    }
}
