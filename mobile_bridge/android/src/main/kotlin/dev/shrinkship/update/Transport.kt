package dev.shrinkship.update

import dev.shrinkship.NetworkException
import dev.shrinkship.protocol.CHUNK
import dev.shrinkship.protocol.DAY_S
import java.io.ByteArrayOutputStream
import java.net.CookieHandler
import java.net.HttpURLConnection
import java.net.URI
import java.net.URISyntaxException
import java.net.URL

internal const val FILE_REDIRECTS = 3
private val SUCCESSES = setOf(200, 204, 206)
private val REDIRECTS = setOf(301, 302, 303, 307, 308)
private val ADDRESS = Regex(
    """^(https?://)(?:[^/]*@)?([A-Za-z0-9_.:\[\]-]{1,260})(?=/|$)(?:([A-Za-z0-9_./~-]{0,100}?)/v1/)?""",
    RegexOption.IGNORE_CASE,
)
private val LOOPBACK =
    Regex("localhost|\\[::1\\]|127([.](25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])){3}", RegexOption.IGNORE_CASE)

/**
 * HTTP for a device. Every reply has a maximum length, and every wait a deadline.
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

    /** The bytes of the bodies of all replies so far, as they travelled. */
    var received = 0L
        private set

    /** Whether the last POST failed, so that this update should send no more. */
    var postFailed = false
        private set

    fun get(url: String, maxBytes: Long, redirects: Int = 0): ByteArray =
        request(url, mapOf("Accept-Encoding" to "gzip"), redirects = redirects) { call ->
            ByteArrayOutputStream().also { body ->
                call.read(maxBytes) { chunk, count -> body.write(chunk, 0, count) }
            }
        }.toByteArray()

    /** Until [onSending] is called, the server has had none of the [body]. */
    fun post(url: String, body: ByteArray, onSending: () -> Unit = {}) {
        postFailed = true
        request(url, mapOf("Content-Type" to "application/json"), body, onSending) { call ->
            call.read(CHUNK.toLong()) { _, _ -> }
        }
        postFailed = false
    }

    /**
     * Asks for a file of [size] bytes from [start] on. A server may ignore that, so [write] gets each chunk's
     * place.
     */
    fun getFrom(url: String, start: Long, size: Long, write: (at: Long, chunk: ByteArray, count: Int) -> Unit): Unit =
        request(url, rangeFrom(start), redirects = FILE_REDIRECTS) { call ->
            var at = if (call.status == 206) start else 0
            call.read(size - at) { chunk, count ->
                write(at, chunk, count)
                at += count
            }
            // Without a stated length, a connection that was cut looks like a reply that is complete.
            if (at < size && !call.statesLength) throw NetworkException("the reply ended early")
        }

    private fun rangeFrom(start: Long) = if (start > 0) mapOf("Range" to "bytes=$start-") else emptyMap()

    private fun <T> request(
        url: String,
        headers: Map<String, String>,
        body: ByteArray? = null,
        onSending: () -> Unit = {},
        redirects: Int = 0,
        handle: (HttpCall) -> T,
    ): T {
        val connection = try {
            openWithoutCookies(checked(url)).apply { configure(headers) }
        } catch (error: Exception) {
            throw connectionFailed(error)
        }
        val call = HttpCall(connection, timeoutS, stopIfCancelled)
        try {
            call.send(body, onSending)
            if (call.status in SUCCESSES) return handle(call)
            val location = connection.getHeaderField("Location")?.takeIf { call.status in REDIRECTS }
            if (redirects == 0 || location == null) {
                val moved = location?.let { serverAt(url, it) }?.let { ", and has moved to $it" }.orEmpty()
                val message = "${connection.url.host} answered with HTTP status ${call.status}$moved"
                throw NetworkException(message, call.status, retryAfterS(connection))
            }
            val next = resolved(url, location) ?: throw NetworkException("a redirect leads to no valid URL")
            return request(next, headers, body, onSending, redirects - 1, handle)
        } finally {
            received += call.received
            call.close()
        }
    }

    private fun HttpURLConnection.configure(headers: Map<String, String>) {
        connectTimeout = (minOf(timeoutS, DAY_S) * 1000).toInt().coerceAtLeast(1) // 0 would be for ever
        readTimeout = 2 * connectTimeout // only ends the thread of a step that has missed its own deadline
        instanceFollowRedirects = false // each hop has to pass the rule on plain HTTP
        useCaches = false // the app may have installed a response cache, which would hold each patch again
        // Android's own User-Agent names the phone and its build. Its own gzip would void a file's byte ranges.
        val usual = mapOf("User-Agent" to "shrinkship", "Accept" to "*/*", "Accept-Encoding" to "identity")
        for ((name, value) in usual + headers) setRequestProperty(name, value)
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

/** The server that a redirect names. Any other part of the location could hold a secret, or the profile. */
private fun serverAt(url: String, location: String): String? {
    val address = resolved(url, location.substringBefore('?').substringBefore('#'))?.let(ADDRESS::find) ?: return null
    return address.groupValues.drop(1).joinToString("")
}

/** [reference] as an absolute URL, or null if either is not valid. */
internal fun resolved(base: String, reference: String): String? = try {
    URI(base).resolve(URI(reference)).toString()
} catch (_: URISyntaxException) {
    null
}

/** Whether asking for something else, or sending reports, is of no use now. */
internal val NetworkException.endsUpdate: Boolean get() = status == null || retryAfterS > 0
