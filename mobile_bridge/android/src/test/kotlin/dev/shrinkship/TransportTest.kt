package dev.shrinkship

import dev.shrinkship.protocol.DAY_S
import dev.shrinkship.update.FILE_REDIRECTS
import dev.shrinkship.update.Transport
import org.junit.jupiter.api.AfterEach
import org.junit.jupiter.api.io.TempDir
import java.io.ByteArrayOutputStream
import java.io.File
import java.net.CookieHandler
import java.net.CookieManager
import java.net.URL
import java.security.KeyStore
import java.util.zip.GZIPOutputStream
import javax.net.ssl.HttpsURLConnection
import javax.net.ssl.KeyManagerFactory
import javax.net.ssl.SSLContext
import javax.net.ssl.SSLHandshakeException
import javax.net.ssl.TrustManagerFactory
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertIs

/** Every URL here is that of the test's own server. */
internal class TransportTest {
    private val server = Proxy()
    private val transport = Transport(server.url, allowHttp = false, timeoutS = 20.0)

    @AfterEach
    fun stop() = server.close()

    private fun refusal(reply: (Exchange) -> Unit): NetworkException {
        server.spoil = reply
        return assertFailsWith<NetworkException> { transport.get("${server.url}/file", 10_000, FILE_REDIRECTS) }
    }

    private fun gzip(data: ByteArray) =
        ByteArrayOutputStream().also { GZIPOutputStream(it).apply { write(data) }.close() }.toByteArray()

    @Test
    fun `a remote server cannot point the device at plain HTTP, unless the app allows it`() {
        val remote = server.url.replace("http:", "https:")
        val error = assertFailsWith<NetworkException> { Transport(remote, false, 20.0).get(server.url, 10) }
        assertContains(error.message!!, "is refused")
        assertEquals(0, server.exchanges.size)
        Transport(remote, true, 20.0).get(server.url, 10)
        assertEquals(1, server.exchanges.size)
    }

    @Test
    fun `HTTPS needs a trusted certificate, and may not redirect to plain HTTP`(@TempDir folder: File) {
        val tls = selfSigned(folder.resolve("keys.p12"))
        val usual = HttpsURLConnection.getDefaultSSLSocketFactory()
        Proxy(tls = tls).use { secure ->
            fun get() = Transport(secure.url, false, 20.0).get(secure.url, 10, FILE_REDIRECTS)
            secure.spoil = { it.body = "offer".toByteArray() }
            assertIs<SSLHandshakeException>(assertFailsWith<NetworkException> { get() }.cause)
            HttpsURLConnection.setDefaultSSLSocketFactory(tls.socketFactory)
            try {
                assertEquals("offer", String(get()))
                secure.spoil = { it.replace(307, ByteArray(0), "location" to server.url) }
                assertContains(assertFailsWith<NetworkException> { get() }.message!!, "is refused")
                assertEquals(0, server.exchanges.size)
            } finally {
                HttpsURLConnection.setDefaultSSLSocketFactory(usual)
            }
        }
    }

    private fun selfSigned(store: File): SSLContext {
        val options = "-genkeypair -keyalg EC -dname CN=test -ext san=ip:127.0.0.1 -storepass testing -keystore"
        Outside.run(listOf(File(System.getProperty("java.home"), "bin/keytool")) + options.split(" ") + listOf(store))
        val password = "testing".toCharArray()
        val keys = KeyStore.getInstance(store, password)
        val own = KeyManagerFactory.getInstance("PKIX").apply { init(keys, password) }
        val trusted = TrustManagerFactory.getInstance("PKIX").apply { init(keys) }
        return SSLContext.getInstance("TLS").apply { init(own.keyManagers, trusted.trustManagers, null) }
    }

    @Test
    fun `the app's cookies are neither sent nor changed, and still go with its own requests`() {
        fun ownRequest() = URL(server.url).readBytes()
        CookieHandler.setDefault(CookieManager())
        try {
            server.spoil = { it.headers["set-cookie"] = "user=${server.exchanges.size}; Path=/" }
            ownRequest()
            transport.get(server.url, 10)
            transport.post(server.url, ByteArray(1))
            ownRequest()
        } finally {
            CookieHandler.setDefault(null)
        }
        assertEquals(listOf(null, null, null, "user=0"), server.exchanges.map { it.asked["cookie"] })
    }

    @Test
    fun `a reply that trickles is dropped`() {
        server.spoil = { it.apply { body = ByteArray(10_000) }.pauseMs = 20 }
        val error = assertFailsWith<NetworkException> { Transport(server.url, false, 2.0).get(server.url, 10_000) }
        assertContains(error.message!!, "under 1000 bytes a second")
    }

    @Test
    fun `a redirect that leads nowhere fails`() {
        assertEquals(307, refusal { it.replace(307, ByteArray(0), "location" to "/file") }.status)
        assertEquals(4, server.exchanges.size)
        assertEquals(307, refusal { it.replace(307, ByteArray(0)) }.status)
        val locations = mapOf("http://[" to "no valid URL", server.url.replace("http:", "ftp:") to "is refused")
        for ((location, reason) in locations) {
            assertContains(refusal { it.replace(302, ByteArray(0), "location" to location) }.message!!, reason)
        }
    }

    @Test
    fun `a moved server is named, with no secret`() {
        val named = mapOf(
            "https://new.example:8443/models/v1/offers/m/c/chip=x?token=secret" to "https://new.example:8443/models",
            "https://user:secret@new.example/login/secret#secret" to "https://new.example",
            "https://new.example?to=/v1/secret" to "https://new.example",
            "/moved/v1/reports" to "${server.url}/moved",
            "http://[" to "307",
        )
        val url = "${server.url}/file"
        for ((location, name) in named) {
            server.spoil = { it.replace(307, ByteArray(0), "location" to location) }
            for (ask in listOf({ transport.get(url, 10) }, { transport.post(url, ByteArray(1)) })) {
                assertEquals(name, assertFailsWith<NetworkException> { ask() }.message!!.substringAfterLast(' '))
            }
        }
    }

    @Test
    fun `gzip is limited by what it grows to, and may not be cut or broken`() {
        val bodies = mapOf(
            gzip(ByteArray(5_000_000)) to "longer than",
            gzip(ByteArray(99)).copyOf(12) to "failed",
            ByteArray(9) to "failed",
        )
        for ((body, reason) in bodies) {
            assertContains(refusal { it.replace(200, body, "content-encoding" to "gzip") }.message!!, reason)
        }
    }

    @Test
    fun `Retry-After may be a date, and is at most a day`() {
        val waits = mapOf("Fri, 01 Jan 2021 00:02:00 GMT" to 120.0, "999999999" to DAY_S, "-5" to 0.0, "soon" to 0.0)
        for ((header, seconds) in waits) {
            val error = refusal {
                it.replace(429, ByteArray(0), "retry-after" to header, "date" to "Fri, 01 Jan 2021 00:00:00 GMT")
            }
            assertEquals(seconds, error.retryAfterS, header)
        }
    }

    @Test
    fun `a server that ignores the range starts the file again`() {
        server.spoil = { it.body = ByteArray(10) }
        val places = ArrayList<Long>()
        transport.getFrom(server.url, 4, 10) { at, _, _ -> places += at }
        assertEquals(0, places.first())
    }
}
