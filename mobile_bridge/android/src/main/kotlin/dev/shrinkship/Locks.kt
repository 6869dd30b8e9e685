package dev.shrinkship

import dev.shrinkship.protocol.spelled
import java.io.File
import java.io.IOException
import java.io.RandomAccessFile
import java.util.concurrent.ConcurrentHashMap
import java.util.concurrent.TimeUnit
import java.util.concurrent.locks.ReentrantLock

// The system may freeze a process that holds a lock, for any length of time.
private const val EDIT_WAIT_S = 4.0
private const val POLL_MS = 20L
private val threadLocks = ConcurrentHashMap<String, ReentrantLock>()

/** Another thread or process has held a lock for too long. */
internal class BusyException(override val message: String) : IOException(message)

/**
 * Runs [action] while no other thread or process holds [file]. The system frees the lock of a process that dies.
 * After [waitS] it throws [BusyException].
 *
 * A file lock belongs to the whole process, which loses it on closing any descriptor of the file. So threads first
 * settle among themselves which of them may open it.
 */
internal fun <T> locked(file: File, waitS: Double = EDIT_WAIT_S, action: () -> T): T {
    val started = System.nanoTime()
    val whileWaiting = {
        stopIfCancelled()
        if (millisecondsSince(started) > 1000 * waitS) {
            throw BusyException("another thread or process has held ${file.name} for over ${waitS.spelled()} s")
        }
    }
    val threads = threadLocks.getOrPut(file.canonicalPath) { ReentrantLock(true) }
    if (threads.isHeldByCurrentThread) return action()
    poll(whileWaiting) { threads.tryLock(POLL_MS, TimeUnit.MILLISECONDS) }
    try {
        return RandomAccessFile(file, "rw").use { opened ->
            // Not lock(): the kernel takes two processes whose different threads wait on each other for a deadlock.
            poll(whileWaiting) { (opened.channel.tryLock() != null).also { if (!it) Thread.sleep(POLL_MS) } }
            action()
        }
    } finally {
        threads.unlock()
    }
}

/** An interrupt is kept for [whileWaiting] and the caller, and does not end the wait: the state must still be saved. */
private fun poll(whileWaiting: () -> Unit, attempt: () -> Boolean) {
    while (true) {
        var interrupted = Thread.interrupted()
        try {
            if (attempt()) return
        } catch (_: InterruptedException) {
            interrupted = true
        } finally {
            if (interrupted) Thread.currentThread().interrupt()
        }
        whileWaiting()
    }
}
