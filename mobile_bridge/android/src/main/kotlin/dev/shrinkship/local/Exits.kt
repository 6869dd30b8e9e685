package dev.shrinkship.local

import dev.shrinkship.orNull
import java.io.File

// Tells an app that was closed during a trial from one that died in it. Android has its own record: see Platform.

internal fun wasOrderly(note: File): Boolean = note.length() > 0

/** Empties [note], and writes to it if [action] ends by an exception or the JVM shuts down, as it does on SIGTERM. */
internal fun <T> notingExit(note: File, action: () -> T): T {
    fun unlessShuttingDown(change: Runtime.() -> Unit) = try {
        Runtime.getRuntime().change()
    } catch (_: IllegalStateException) {
    }
    val write = Thread { orNull { note.writeText("exit\n") } }
    note.writeText("")
    unlessShuttingDown { addShutdownHook(write) }
    try {
        return action()
    } catch (error: Exception) { // an Error, such as the lack of memory, may be the model's
        write.run()
        throw error
    } finally {
        unlessShuttingDown { removeShutdownHook(write) }
    }
}
