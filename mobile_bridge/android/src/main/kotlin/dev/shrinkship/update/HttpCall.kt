package dev.shrinkship.update

import dev.shrinkship.DeferredException
import dev.shrinkship.NetworkException
import dev.shrinkship.millisecondsSince
import dev.shrinkship.protocol.CHUNK
import dev.shrinkship.stopIfCancelled
import java.io.FilterInputStream
import java.io.IOException
import java.io.InputStream
import java.net.HttpURLConnection
import java.util.concurrent.Callable
import java.util.concurrent.ExecutionException
import java.util.concurrent.Executors
import java.util.concurrent.Future
import java.util.concurrent.TimeUnit
import java.util.concurrent.TimeoutException
import java.util.zip.GZIPInputStream

private const val POLL_MS = 50L
private const val SLOWEST_BYTES_PER_S = 1000

/** Enough for a host whose first two addresses never answer. */
private const val TIMEOUTS_TO_CONNECT = 3

private val workers = Executors.newCachedThreadPool { Thread(it, "shrinkship-network").apply { isDaemon = true } }

/**
 * One request and its reply, in steps that each have a deadline and can be cancelled.
 *
 * A socket's timeout starts again with each byte, and does not cover name resolution. So each step blocks another
 * thread, and the caller waits for that.
 */
internal class HttpCall(
    private val connection: HttpURLConnection,
    private val timeoutS: Double,
    private val stopIfCancelled: () -> Unit,
) {
    private var lastStep: Future<*>? = null
    private var isRead = false
    var status = 0
        private set

    /** The bytes of the reply's body so far, as they travelled. */
    @Volatile
    var received = 0L
        private set

    val statesLength get() = connection.contentLengthLong >= 0

    /** Until [onSending] is called, the server has had none of the [body]. */
    fun send(body: ByteArray?, onSending: () -> Unit) {
        if (body != null) {
            connection.doOutput = true
            // A buffered body is silently sent again if the connection breaks before the reply. A streamed one is not.
            connection.setFixedLengthStreamingMode(body.size)
        }
        step(TIMEOUTS_TO_CONNECT * timeoutS, "no connection was made in time") { connection.connect() }
        status = step(timeoutS, "the server did not answer in time", onSending) {
            if (body != null) connection.outputStream.use { it.write(body) }
            connection.responseCode.also { if (it < 0) throw IOException("the reply is not HTTP") }
        }
    }

    /** Time that the app spends in [take] does not count towards the deadline. */
    fun read(maxBytes: Long, take: (chunk: ByteArray, count: Int) -> Unit) {
        val gzipped = "gzip".equals(connection.contentEncoding, ignoreCase = true)
        val body by lazy { Counted(connection.inputStream, maxBytes).let { if (gzipped) GZIPInputStream(it) else it } }
        val chunk = ByteArray(CHUNK)
        var length = 0L
        var leftS = timeoutS
        while (true) {
            val started = System.nanoTime()
            val count = step(leftS, "the reply came at under $SLOWEST_BYTES_PER_S bytes a second") {
                body.read(chunk).also { if (it < 0) body.close() }
            }
            if (count < 0) break
            leftS += count.toDouble() / SLOWEST_BYTES_PER_S - millisecondsSince(started) / 1000
            leftS = minOf(leftS, timeoutS) // or a fast start would allow hours of a very slow reply
            length += count
            if (length > maxBytes) throw tooLong(maxBytes)
            take(chunk, count)
        }
        if (!gzipped && length < connection.contentLengthLong) throw NetworkException("the reply ended early")
        isRead = true
    }

    /** A connection whose reply was read serves the next request too. */
    fun close() {
        if (isRead) return
        // Disconnecting may wait for a blocked read, and does nothing to a connection that is still being made.
        workers.execute {
            while (true) {
                val isOver = lastStep?.isDone != false
                runCatching { connection.disconnect() }
                if (isOver) break
                Thread.sleep(POLL_MS)
            }
        }
    }

    private fun <T> step(limitS: Double, whenLate: String, onStart: () -> Unit = {}, action: () -> T): T {
        stopIfCancelled()
        if (limitS <= 0) throw NetworkException(whenLate)
        onStart()
        val started = System.nanoTime()
        val result = workers.submit(Callable(action)).also { lastStep = it }
        while (true) {
            try {
                return result.get(POLL_MS, TimeUnit.MILLISECONDS)
            } catch (_: TimeoutException) {
                stopIfCancelled()
                if (millisecondsSince(started) > limitS * 1000) throw NetworkException(whenLate)
            } catch (_: InterruptedException) {
                Thread.currentThread().interrupt()
                throw DeferredException(CANCELLED)
            } catch (error: ExecutionException) {
                throw connectionFailed(error.cause ?: error)
            }
        }
    }

    private fun tooLong(maxBytes: Long) =
        NetworkException("the reply is longer than the $maxBytes bytes allowed", status)

    /** Limits the bytes before gzip decodes them, since an endless run of empty blocks gives no output to limit. */
    private inner class Counted(stream: InputStream, private val maxBytes: Long) : FilterInputStream(stream) {
        override fun read(): Int = ByteArray(1).let { if (read(it, 0, 1) < 0) -1 else it[0].toInt() and 0xFF }

        override fun read(into: ByteArray, offset: Int, length: Int): Int {
            if (received > maxBytes + CHUNK) throw tooLong(maxBytes)
            return super.read(into, offset, length).also { received += maxOf(it, 0) }
        }
    }
}

/** Besides [IOException], a bad port or a missing INTERNET permission comes as an unchecked exception. */
internal fun connectionFailed(error: Throwable): NetworkException =
    error as? NetworkException ?: NetworkException("the connection failed: $error", cause = error)
