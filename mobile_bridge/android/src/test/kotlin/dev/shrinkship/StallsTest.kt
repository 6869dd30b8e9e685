package dev.shrinkship

import dev.shrinkship.protocol.MB
import dev.shrinkship.update.Hooks
import dev.shrinkship.update.Transport
import org.junit.jupiter.api.DynamicTest.dynamicTest
import org.junit.jupiter.api.TestFactory
import java.io.IOException
import java.net.InetAddress
import java.net.ProxySelector
import java.net.ServerSocket
import java.net.SocketAddress
import java.net.URI
import java.util.concurrent.CountDownLatch
import java.util.concurrent.atomic.AtomicBoolean
import kotlin.concurrent.thread
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertFailsWith
import kotlin.test.assertFalse
import kotlin.test.assertTrue

private const val OK = "HTTP/1.1 200 OK\r\n"
private const val CHUNKED = OK + "Transfer-Encoding: chunked\r\n\r\n"
private const val GZIP =
    OK + "Content-Encoding: gzip\r\n\r\n\u001f\u008b\u0008\u0000\u0000\u0000\u0000\u0000\u0000\u0003"

/** Servers that never finish, so a wait with no limit would hang its test. */
internal class StallsTest {
    /** What a server starts with, and what it then repeats. */
    private val drips = mapOf(
        "status line" to ("HTTP/1.1 200 " to "."),
        "header" to (OK + "X-Wait: " to "."),
        "100 Continue" to ("" to "HTTP/1.1 100 Continue\r\n\r\n"),
        "chunk size" to (CHUNKED + "1;" to "x"),
        "trailers" to (CHUNKED + "0\r\nX-Wait: " to "."),
        "body" to (OK + "\r\n" to "."),
        "body after a fast start" to (OK + "\r\n" + ".".repeat(99_500) to "."),
        "empty gzip" to (GZIP to "\u0000\u0000\u0000\u00ff\u00ff"),
        "TLS handshake" to ("\u0016\u0003\u0003\u0040\u0000" to "\u0000"),
    )

    private fun listener() = ServerSocket(0, 1, InetAddress.getByName("127.0.0.1"))

    private fun dripping(kind: String, ask: (url: String, hasBegun: () -> Boolean) -> Unit) = listener().use { server ->
        val (start, drop) = drips.getValue(kind).toList().map { it.toByteArray(Charsets.ISO_8859_1) }
        val hasBegun = AtomicBoolean()
        thread(isDaemon = true) {
            orNull {
                server.accept().use { socket ->
                    socket.getInputStream().read()
                    socket.getOutputStream().write(start)
                    while (!server.isClosed) {
                        socket.getOutputStream().write(drop)
                        Thread.sleep(10)
                        hasBegun.set(true)
                    }
                }
            }
        }
        ask("${if ("TLS" in kind) "https" else "http"}://127.0.0.1:${server.localPort}/", hasBegun::get)
    }

    private fun cancelledWhen(url: String, cancel: () -> Boolean) =
        Transport(url, false, 3600.0, Hooks(null, null) { cancel() }::stopIfCancelled)

    @TestFactory
    fun `a reply that drips is dropped, and can be cancelled`() = drips.keys.map { kind ->
        dynamicTest(kind) {
            dripping(kind) { url, _ ->
                val error = assertFailsWith<NetworkException> { Transport(url, false, 0.3).get(url, 100_000) }
                assertContains(error.message!!, Regex("in time|a second|timed out"))
            }
            dripping(kind) { url, hasBegun ->
                assertFailsWith<DeferredException> { cancelledWhen(url, hasBegun).get(url, 100_000) }
            }
        }
    }

    @Test
    fun `an interrupt cancels too, and stays set`() = dripping("header") { url, hasBegun ->
        val transport = Transport(url, false, 3600.0) { if (hasBegun()) Thread.currentThread().interrupt() }
        assertFailsWith<DeferredException> { transport.get(url, 10) }
        assertTrue(Thread.interrupted())
    }

    @Test
    fun `a POST that the server never reads ends`(): Unit = listener().use { server ->
        val url = "http://127.0.0.1:${server.localPort}/"
        val body = ByteArray(32 * MB)
        var polls = 0
        assertFailsWith<NetworkException> { Transport(url, false, 0.3).post(url, body) }
        assertFailsWith<DeferredException> { cancelledWhen(url) { ++polls > 4 }.post(url, body) }
    }

    /** Choosing a proxy is part of connecting, as name resolution is, and a test can make it block. */
    @Test
    fun `a connection that is never made ends, with nothing sent`(): Unit = listener().use { server ->
        val url = "http://127.0.0.1:${server.localPort}/"
        val over = CountDownLatch(1)
        val usual = ProxySelector.getDefault()
        ProxySelector.setDefault(
            object : ProxySelector() {
                override fun select(uri: URI) = listOf(java.net.Proxy.NO_PROXY).also { over.await() }

                override fun connectFailed(uri: URI, address: SocketAddress, error: IOException) = Unit
            },
        )
        var sent = false
        var polls = 0
        try {
            assertFailsWith<NetworkException> { Transport(url, false, 0.05).post(url, ByteArray(1)) { sent = true } }
            assertFailsWith<DeferredException> {
                cancelledWhen(url) { ++polls > 2 }.post(url, ByteArray(1)) { sent = true }
            }
        } finally {
            ProxySelector.setDefault(usual)
            over.countDown()
        }
        assertFalse(sent)
    }
}
