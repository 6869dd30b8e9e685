package dev.shrinkship

import dev.shrinkship.protocol.Json
import dev.shrinkship.protocol.unpack
import dev.shrinkship.rules.Fetched
import dev.shrinkship.rules.Journal
import dev.shrinkship.update.maySendAgain
import org.json.JSONArray
import org.json.JSONObject
import org.junit.jupiter.api.DynamicTest.dynamicTest
import org.junit.jupiter.api.TestFactory
import java.util.Base64
import kotlin.test.assertEquals

/** The cases in mobile_bridge/conformance/network, which every bridge must pass. */
internal class NetworkConformanceTest {
    private val answers = mapOf<String, (Json) -> Any?>(
        "resends" to { maySendAgain(it["sent"].flag(), it.nullable("status")?.long()?.toInt()) },
        "unsent" to { given ->
            val after = Journal(given["journal"]).withUnsent(Journal(given["unsent"]))
            mapOf(
                "trials" to after.trials.map { it.subject.release },
                "usage" to after.usage.map { listOf(it.subject.variant, it.day, it.timesMs.count) },
                "reported_day" to after.reportedDay,
            )
        },
        "fetched" to { given ->
            given["downloads"].list { it }
                .fold(Fetched()) { sum, each -> sum.after(each["received"].long(), each["completed"].long()) }.reported
        },
        "packed" to {
            val packed = Base64.getDecoder().decode(it["packed"].text())
            try {
                String(unpack(packed, it["held"].text().toByteArray(), it["size"].long().toInt()))
            } catch (_: FormatException) {
                mapOf("error" to "format")
            }
        },
    )

    @TestFactory
    fun cases() = Outside.repository.resolve("mobile_bridge/conformance/network").children().flatMap { file ->
        JSONObject(file.readText()).getJSONArray("cases").items().map { it as JSONObject }.map { case ->
            dynamicTest("${file.name}: ${case["name"]}") {
                val given = Json.decode("${case["given"]}".toByteArray(), "the case") { it }
                val got = Json.encode(mapOf("value" to answers.getValue(file.nameWithoutExtension)(given)))
                assertEquals(comparable(case["expect"]), comparable(JSONObject(String(got))["value"]))
            }
        }
    }

    private fun comparable(value: Any): Any = when (value) {
        is JSONObject -> value.keys().asSequence().filterNot(value::isNull).associateWith { comparable(value[it]) }
        is JSONArray -> value.items().map(::comparable)
        else -> value.toString()
    }
}
