package dev.shrinkship

import java.io.File
import java.io.IOException

// What any code may ask about the system that it runs on, be that Android or a desktop JVM.

/** False on a desktop JVM, where Android's native calls are missing. */
internal val isAndroid: Boolean = System.getProperty("java.vm.name") == "Dalvik"

/** Exempts a function from the build's API check. Its callers make sure that what it uses is there. */
@Retention(AnnotationRetention.BINARY)
internal annotation class AboveApi24

/** Empty where the system does not let an app read it. */
internal fun readProcFile(path: String): String =
    try {
        File(path).reader().use { it.readText() }
    } catch (_: IOException) {
        ""
    }

internal fun millisecondsSince(nanoTime: Long): Double = (System.nanoTime() - nanoTime) / 1e6
