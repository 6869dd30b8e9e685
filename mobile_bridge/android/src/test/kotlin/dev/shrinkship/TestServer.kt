package dev.shrinkship

import dev.shrinkship.protocol.Json
import org.json.JSONObject
import java.io.File
import java.util.concurrent.TimeUnit
import kotlin.concurrent.thread

/** The real server behind `publisher.py`. It starts once, and each test has a model name of its own. */
internal object TestServer {
    val folder: File = Outside.output.resolve("server").apply { deleteRecursively(); mkdirs() }
    private val log = folder.resolve("publisher.log")
    private val process = ProcessBuilder(
        Outside.repository.resolve(".venv/bin/python").path,
        Outside.repository.resolve("mobile_bridge/android/src/test/python/publisher.py").path,
        folder.path,
    ).redirectError(log).apply { environment()["PYTHONPATH"] = Outside.repository.path }.start()
    private val commands = process.outputStream.bufferedWriter()
    private val replies = process.inputStream.bufferedReader()
    val url: String = nextLine()

    init {
        val stop = thread(start = false) {
            commands.close()
            process.waitFor(20, TimeUnit.SECONDS)
        }
        Runtime.getRuntime().addShutdownHook(stop)
    }

    @Synchronized
    fun call(command: Map<String, Any?>): Any {
        commands.apply { appendLine(String(Json.encode(command))) }.flush()
        val reply = JSONObject(nextLine())
        check(!reply.has("error")) { reply.getString("error") }
        return reply.get("value")
    }

    private fun nextLine() = checkNotNull(replies.readLine()) { log.readText() }
}
