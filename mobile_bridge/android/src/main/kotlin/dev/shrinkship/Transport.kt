package dev.shrinkship

import java.io.ByteArrayOutputStream
import java.io.FilterInputStream
import java.io.IOException
import java.io.InputStream
import java.net.CookieHandler
import java.net.HttpURLConnection
import java.net.URI
import java.net.URISyntaxException
import java.net.URL
import java.util.zip.GZIPInputStream

internal const val FILE_REDIRECTS = 3
private const val SLOWEST_BYTES_PER_S = 1000
private val SUCCESSES = setOf(200, 204, 206)
private val REDIRECTS = setOf(301, 302, 303, 307, 308)
private val LOOPBACK =
    Regex("localhost|\\[::1\\]|127([.](25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])){3}", RegexOption.IGNORE_CASE)

/**
 * HTTP for a device. Every reply has a maximum length and a deadline.
 *
 * The network fails with [NetworkException], never with [IOException]: to a caller, that one means the disk.
 */
internal class Transport(
    server: String,
    private val allowHttp: Boolean,
    private val timeoutS: Double,
    private val stopIfCancelled: () -> Unit = {},
) {
    private val serverIsPlain = server.startsWith("http:", ignoreCase = true)

    fun get(url: String, maxBytes: Long, redirects: Int = 0): ByteArray =
        request(url, mapOf("Accept-Encoding" to "gzip"), redirects = redirects) { reply ->
            ByteArrayOutputStream().also { body ->
                reply.read(maxBytes) { chunk, count -> body.write(chunk, 0, count) }
            }
        }.toByteArray()

    fun post(url: String, body: ByteArray): Unit =
        request(url, mapOf("Content-Type" to "application/json"), body) { it.read(CHUNK.toLong()) { _, _ -> } }

    /**
     * Asks for a file of [size] bytes from [start] on. A server may ignore that, so [write] gets each chunk's
     * place.
     */
    fun getFrom(url: String, start: Long, size: Long, write: (at: Long, chunk: ByteArray, count: Int) -> Unit): Unit =
        request(url, rangeFrom(start), redirects = FILE_REDIRECTS) { reply ->
            var at = if (reply.status == 206) start else 0
            reply.read(size - at) { chunk, count ->
                write(at, chunk, count)
                at += count
            }
            // Without a stated length, a connection that was cut looks like a reply that is complete.
            if (at < size && reply.length < 0) throw NetworkException("the reply ended early")
        }

    private fun rangeFrom(start: Long) = if (start > 0) mapOf("Range" to "bytes=$start-") else emptyMap()

    private fun <T> request(
        url: String,
        headers: Map<String, String>,
        body: ByteArray? = null,
        redirects: Int = 0,
        handle: (Reply) -> T,
    ): T {
        stopIfCancelled()
        val connection = network { openWithoutCookies(checked(url)) }
        var reply: Reply? = null
        try {
            reply = network { send(connection, headers, body) }
            if (reply.status in SUCCESSES) return handle(reply)
            val location = connection.getHeaderField("Location")
            if (redirects == 0 || reply.status !in REDIRECTS || location == null) {
                val message = "${connection.url.host} answered with HTTP status ${reply.status}"
                throw NetworkException(message, reply.status, retryAfterS(connection))
            }
            val next = resolved(url, location) ?: throw NetworkException("a redirect leads to no valid URL")
            return request(next, headers, body, redirects - 1, handle)
        } finally {
            if (reply?.isRead != true) connection.disconnect() // otherwise it serves the next request too
        }
    }

    private fun send(
        connection: HttpURLConnection,
        headers: Map<String, String>,
        body: ByteArray?,
    ): Reply = with(connection) {
        connectTimeout = (minOf(timeoutS, DAY_S) * 1000).toInt().coerceAtLeast(1) // 0 would be for ever
        readTimeout = connectTimeout
        instanceFollowRedirects = false // each hop has to pass the rule on plain HTTP
        useCaches = false // the app may have installed a response cache, which would hold each patch again
        // Android's own User-Agent names the phone and its build. Its own gzip would void a file's byte ranges.
        val usual = mapOf("User-Agent" to "shrinkship", "Accept" to "*/*", "Accept-Encoding" to "identity")
        for ((name, value) in usual + headers) setRequestProperty(name, value)
        if (body != null) {
            doOutput = true
            // A buffered body is silently sent again if the connection breaks before the reply. A streamed one is not.
            setFixedLengthStreamingMode(body.size)
            outputStream.use { it.write(body) }
        }
        Reply(connection, timeoutS)
    }

    private fun checked(url: String): URL {
        val parsed = URI(url).toURL()
        // A remote server may not point the device at its own ports.
        val local = serverIsPlain && LOOPBACK.matches(parsed.host)
        if (parsed.protocol != "https" && !(parsed.protocol == "http" && (local || allowHttp))) {
            throw NetworkException("${parsed.protocol}://${parsed.host} is refused: use HTTPS, or set allowHttp")
        }
        return parsed
    }

    private fun retryAfterS(connection: HttpURLConnection): Double {
        val seconds = connection.getHeaderField("Retry-After")?.trim()?.toLongOrNull() ?: run {
            val now = connection.getHeaderFieldDate("Date", System.currentTimeMillis())
            (connection.getHeaderFieldDate("Retry-After", now) - now) / 1000
        }
        return seconds.toDouble().coerceIn(0.0, DAY_S)
    }
}

/**
 * A connection takes the app's cookie handler when it is made, and has no setting against that. So there is none for
 * that moment. No other thread can tell: reading or setting the handler takes the lock that is held here.
 */
private fun openWithoutCookies(url: URL): HttpURLConnection = synchronized(CookieHandler::class.java) {
    val handler = CookieHandler.getDefault()
    CookieHandler.setDefault(null)
    try {
        url.openConnection() as HttpURLConnection
    } finally {
        CookieHandler.setDefault(handler)
    }
}

private class Reply(private val connection: HttpURLConnection, private val timeoutS: Double) {
    val status = connection.responseCode.also { if (it < 0) throw IOException("the reply is not HTTP") }
    val length = connection.contentLengthLong
    var isRead = false
        private set

    fun read(maxBytes: Long, take: (chunk: ByteArray, count: Int) -> Unit) {
        val raw = Paced(network { connection.inputStream }, timeoutS, maxBytes + CHUNK)
        val gzipped = "gzip".equals(connection.contentEncoding, ignoreCase = true)
        val body = if (gzipped) network { GZIPInputStream(raw) } else raw
        val chunk = ByteArray(CHUNK)
        var received = 0L
        while (true) {
            val count = network { body.read(chunk) }
            if (count < 0) break
            received += count
            if (received > maxBytes) {
                throw NetworkException("the reply is longer than the $maxBytes bytes allowed", status)
            }
            take(chunk, count)
        }
        if (!gzipped && received < length) throw NetworkException("the reply ended early")
        network { body.close() }
        isRead = true
    }
}

/** Sits under gzip, which could read empty blocks for ever. Time that the app spends in a callback is not counted. */
private class Paced(
    stream: InputStream,
    private val timeoutS: Double,
    private val maxBytes: Long,
) : FilterInputStream(stream) {
    private var waitedMs = 0.0
    private var received = 0L

    override fun read(): Int = ByteArray(1).let { if (read(it, 0, 1) < 0) -1 else it[0].toInt() and 0xFF }

    override fun read(into: ByteArray, offset: Int, length: Int): Int {
        if (waitedMs / 1000 > timeoutS + received.toDouble() / SLOWEST_BYTES_PER_S) {
            throw NetworkException("the reply came at under $SLOWEST_BYTES_PER_S bytes a second")
        }
        if (received > maxBytes) throw NetworkException("the reply is longer than its content needs")
        val started = System.nanoTime()
        val count = super.read(into, offset, length)
        waitedMs += millisecondsSince(started)
        received += maxOf(count, 0)
        return count
    }
}

/** [reference] as an absolute URL, or null if either is not valid. */
internal fun resolved(base: String, reference: String): String? = try {
    URI(base).resolve(URI(reference)).toString()
} catch (_: URISyntaxException) {
    null
}

/** Besides [IOException], a bad port or a missing INTERNET permission comes as an unchecked exception. */
private inline fun <T> network(action: () -> T): T = try {
    action()
} catch (error: Exception) {
    throw error as? NetworkException ?: NetworkException("the connection failed: $error", cause = error)
}

/** Whether asking for something else, or sending reports, is of no use now. */
internal val NetworkException.endsUpdate: Boolean get() = status == null || retryAfterS > 0
