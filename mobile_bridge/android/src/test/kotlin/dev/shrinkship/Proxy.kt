package dev.shrinkship

import org.json.JSONObject
import java.io.Closeable
import java.io.InputStream
import java.net.InetAddress
import java.net.Socket
import java.net.URI
import java.net.http.HttpClient
import java.net.http.HttpRequest
import java.net.http.HttpResponse
import java.util.concurrent.CopyOnWriteArrayList
import javax.net.ServerSocketFactory
import javax.net.ssl.SSLContext
import kotlin.concurrent.thread

/** One request and its reply. Header names are in lower case, and a null header is left out. */
internal class Exchange(val path: String, val asked: Map<String, String>, val sent: ByteArray) {
    var status = 200
    var body = ByteArray(0)
    val headers = HashMap<String, String?>()

    /** Ends the body early. With [stall], the connection then stays open and silent. */
    var cutAt: Int? = null
    var stall = false

    /** Sends the body one byte at a time, this far apart. */
    var pauseMs = 0L

    /** Closes the connection with no reply at all. */
    var drop = false

    val isOffer get() = "/offers/" in path
    val isReport get() = sent.isNotEmpty()
    val isPacked get() = "/packed/" in path
    val isManifest get() = isPacked || "/files/" in path && "\"payloadType\"" in String(body)
    val isPatch get() = "/files/" in path && !isManifest

    fun replace(status: Int, body: ByteArray, vararg headers: Pair<String, String>) {
        this.status = status
        this.body = body
        this.headers.clear()
        this.headers += headers
    }
}

/** A loopback proxy between a device and the real server, which records requests and can spoil replies. */
internal class Proxy(private val upstream: String? = null, tls: SSLContext? = null) : Closeable {
    private val sockets = tls?.serverSocketFactory ?: ServerSocketFactory.getDefault()
    private val listener = sockets.createServerSocket(0, 50, InetAddress.getByName("127.0.0.1"))
    val url = "${if (tls == null) "http" else "https"}://127.0.0.1:${listener.localPort}"
    val exchanges = CopyOnWriteArrayList<Exchange>()

    @Volatile
    var spoil: (Exchange) -> Unit = {}

    init {
        thread(isDaemon = true) {
            while (true) {
                val socket = orNull { listener.accept() } ?: break
                thread(isDaemon = true) { orNull { socket.use(::serve) } }
            }
        }
    }

    fun reports(kind: String): List<JSONObject> = exchanges.filter { it.isReport }.flatMap { exchange ->
        check(exchange.status == 204) { String(exchange.body) }
        JSONObject(String(exchange.sent)).getJSONArray("reports").items().map { it as JSONObject }
    }.filter { it.getString("kind") == kind }

    override fun close() = listener.close()

    private fun serve(socket: Socket) {
        val input = socket.getInputStream().buffered()
        val lines = generateSequence { input.line().ifEmpty { null } }.toList().ifEmpty { return }
        val asked = lines.drop(1).associate { it.substringBefore(':').lowercase() to it.substringAfter(':').trim() }
        val exchange = Exchange(lines[0].split(" ")[1], asked, input.readNBytes(asked["content-length"]?.toInt() ?: 0))
        if (upstream != null) forward(exchange)
        spoil(exchange)
        exchanges += exchange
        if (exchange.drop) return
        val headers = mapOf("connection" to "close", "content-length" to "${exchange.body.size}") + exchange.headers
        val head = headers.filterValues { it != null }.entries.joinToString("") { "${it.key}: ${it.value}\r\n" }
        socket.getOutputStream().apply {
            write("HTTP/1.1 ${exchange.status} Reply\r\n$head\r\n".toByteArray())
            val body = exchange.body.copyOf(minOf(exchange.cutAt ?: Int.MAX_VALUE, exchange.body.size))
            if (exchange.pauseMs == 0L) {
                write(body)
            } else {
                for (byte in body) write(byte.toInt()).also { Thread.sleep(exchange.pauseMs) }
            }
        }
        if (exchange.stall) input.read()
    }

    private fun forward(exchange: Exchange) {
        val request = HttpRequest.newBuilder(URI(upstream + exchange.path))
        for (name in listOf("range", "content-type", "accept-encoding")) {
            exchange.asked[name]?.let { request.header(name, it) }
        }
        if (exchange.isReport) request.POST(HttpRequest.BodyPublishers.ofByteArray(exchange.sent))
        val reply = client.send(request.build(), HttpResponse.BodyHandlers.ofByteArray())
        exchange.replace(reply.statusCode(), reply.body())
        exchange.headers["content-encoding"] = reply.headers().firstValue("content-encoding").orElse(null)
    }

    private fun InputStream.line() =
        generateSequence { read().takeIf { it >= 0 && it != '\n'.code }?.toChar() }.joinToString("").trim()

    private companion object {
        val client: HttpClient = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build()
    }
}
