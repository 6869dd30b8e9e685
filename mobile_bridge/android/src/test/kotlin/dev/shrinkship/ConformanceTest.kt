package dev.shrinkship

import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.Choice
import dev.shrinkship.protocol.Json
import dev.shrinkship.protocol.Manifest
import dev.shrinkship.protocol.Offer
import dev.shrinkship.protocol.Patch
import dev.shrinkship.protocol.Probe
import dev.shrinkship.protocol.Profile
import dev.shrinkship.protocol.RUNTIMES
import dev.shrinkship.protocol.RuntimeInfo
import dev.shrinkship.protocol.Sample
import dev.shrinkship.protocol.SignedVariant
import dev.shrinkship.protocol.Verdict
import dev.shrinkship.protocol.bucketOf
import dev.shrinkship.protocol.rangeOf
import dev.shrinkship.protocol.verify
import dev.shrinkship.rules.Journal
import dev.shrinkship.rules.ModelSet
import dev.shrinkship.rules.OnTrial
import dev.shrinkship.rules.State
import dev.shrinkship.rules.Usage
import dev.shrinkship.rules.afterActivation
import dev.shrinkship.rules.afterCheckIn
import dev.shrinkship.rules.afterConsent
import dev.shrinkship.rules.afterDay
import dev.shrinkship.rules.afterDownload
import dev.shrinkship.rules.afterExit
import dev.shrinkship.rules.afterFailure
import dev.shrinkship.rules.afterKeyRemoval
import dev.shrinkship.rules.afterManifest
import dev.shrinkship.rules.afterOffer
import dev.shrinkship.rules.afterOpen
import dev.shrinkship.rules.afterRanking
import dev.shrinkship.rules.afterUse
import dev.shrinkship.rules.beforeTrial
import dev.shrinkship.rules.cheapestChain
import dev.shrinkship.rules.checkManifest
import dev.shrinkship.rules.cohort
import dev.shrinkship.rules.conditions
import dev.shrinkship.rules.judgeTrial
import dev.shrinkship.rules.nextCheckS
import dev.shrinkship.rules.shortlist
import dev.shrinkship.rules.shouldReport
import dev.shrinkship.rules.usageReport
import dev.shrinkship.rules.wantedReleases
import dev.shrinkship.rules.withRunning
import dev.shrinkship.rules.withoutPrevious
import dev.shrinkship.runtimes.matches
import dev.shrinkship.runtimes.probeInputs
import dev.shrinkship.runtimes.sampleInputs
import org.json.JSONArray
import org.json.JSONObject
import org.junit.jupiter.api.DynamicTest
import org.junit.jupiter.api.TestFactory
import kotlin.test.Test
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith

/** The cases in mobile_bridge/conformance, which every bridge must pass. Its README explains them. */
internal class ConformanceTest {
    private val files =
        Outside.repository.resolve("mobile_bridge/conformance").children().filter { it.extension == "json" }.sorted()

    private val answers = mapOf<String, Case.() -> Any?>(
        "buckets" to { bucketOf(number("ms")) },
        "choices" to {
            val held = given.nullable("held")?.let(::ModelSet)
            val listed = shortlist(
                given["choices"].list(item = ::Choice),
                Manifest(given["manifest"]),
                state,
                profile,
                held,
                number("now"),
            )
            mapOf(
                "tries" to listed.tries.map { it.second.name },
                "rejected" to listed.rejected.keys.sorted(),
                "consent" to listed.awaitingConsent.firstOrNull()?.second?.space,
            )
        },
        "cohorts" to { cohort(text("secret"), text("model"), long("release")) },
        "conditions" to { conditions(state, SignedVariant(given["variant"]), profile) },
        "documents" to { Json.decode(text("text").toByteArray(), "the offer", ::Offer).checkAfterS },
        "journals" to {
            val journal = Journal(given["journal"])
            val (after, closed) = when (event) {
                "usage" -> journal.withUsage(Usage(given["usage"]), long("today")) to emptyList()
                "close" -> journal.closeDays(long("today"))
                else -> error("no such event: $event")
            }
            val waiting = after.usage.map { listOf(it.subject.variant, it.day, it.timesMs.count) }
            mapOf(
                "waiting" to waiting,
                "reported_day" to after.reportedDay,
                "sent" to closed.map { it.subject.variant },
            )
        },
        "keeps" to { state.setsToKeep().map { it.release } },
        "crash_retries" to { state.crashRetries(text("contract"), number("now")).map { it.release } },
        "run_orders" to {
            state.runOrder(text("contract"), given["bundled"].list(item = ::ModelSet)).map { it.release }
        },
        "manifests" to {
            val manifest = verify(bytes("envelope"), given["trusted_keys"].list(item = Json::text))
            checkManifest(manifest, text("model"), text("contract"), long("release"), long("min_release"))
            mapOf("variants" to manifest.variants.map { it.name })
        },
        "reported_trials" to { shouldReport(state, ModelSet(given["held"]), given["verdict"].oneOf(Verdict.entries)) },
        "offers" to {
            val offer = Json.decode(bytes("offer"), "the offer", ::Offer)
            wantedReleases(
                offer,
                state,
                text("model"),
                profile,
                given.nullable("best")?.let(::ModelSet),
            ).map { it.release }
        },
        "profiles" to { profile.toSegment() },
        "repeats" to { state.hadVerdict(long("release"), given["verdict"].oneOf(Verdict.entries)) },
        "routes" to {
            val held = given["held"].list(item = Json::text).toSet()
            cheapestChain(
                given["patches"].list(item = ::Patch),
                held,
                Blob(given["target"]),
            )?.map { it.file.sha256 }
        },
        "runtimes" to { RUNTIMES.mapValues { it.value.abis } },
        "sample_inputs" to { sampleInputs(Contract(given["contract"]), long("seed")).map { List(it.size, it::get) } },
        "sample_outputs" to {
            fun tensors(call: Any?) = (call as JSONArray).items()
                .map { (it as JSONArray).items().map { value -> "$value".toFloat() } }
                .map { Tensor.of(it.toFloatArray(), it.size) }
            val probed = fields.optJSONArray("probed")?.items().orEmpty()
            Sample(given["sample"]).matches(tensors(fields["outputs"]), probed.asSequence().map(::tensors))
        },
        "probe_inputs" to {
            probeInputs(Contract(given["contract"]), Probe(given["probe"]), given["ranges"].list(item = ::rangeOf))
                .map { List(it.size, it::get) }
        },
        "segments" to { Profile.fromSegment(text("segment")) },
        "states" to { afterEvent() },
        "unfinished" to { state.unfinishedVerdict(Blob(given["file"]))?.toString() },
        "usage_reports" to {
            usageReport(Usage(given["usage"]), text("model"), text("profile"), given.nullable("max_p95_ms")?.number())
        },
        "verdicts" to {
            val held = ModelSet(given["held"])
            judgeTrial(
                held,
                state,
                profile,
                given["right_output"].flag(),
                long("peak_memory_bytes"),
                number("p95_ms"),
                given["just_slow"].flag(),
            ).first.toString()
        },
        "waits" to { nextCheckS(number("asked_s"), long("failed_updates"), number("chance")) },
    )

    @Test
    fun `every file has its runner`() = assertEquals(answers.keys, files.map { it.nameWithoutExtension }.toSet())

    @TestFactory
    fun cases(): List<DynamicTest> = files.flatMap { file ->
        val content = JSONObject(file.readText())
        content.getJSONArray("cases").items().map { it as JSONObject }.map { case ->
            val fields = merged(content.optJSONObject("common"), case.getJSONObject("given"))
            val name = "${file.nameWithoutExtension}: ${case["name"]}"
            DynamicTest.dynamicTest(name) {
                check(name, file.nameWithoutExtension, Case(fields, case.optString("event")), case["expect"])
            }
        }
    }

    private fun check(name: String, kind: String, case: Case, expect: Any) {
        val answer = answers.getValue(kind)
        if (expect is JSONObject && expect.has("error")) {
            val refusal = mapOf(
                "trust" to TrustException::class,
                "format" to FormatException::class,
            ).getValue(expect.getString("error"))
            assertFailsWith(refusal, name) { case.answer() }
            return
        }
        val expected = when (kind) {
            "segments" -> profileOf(jsonOf(expect))
            "states" -> State(jsonOf(merged(case.fields.getJSONObject("state"), expect as JSONObject)))
            else -> expect
        }
        assertEquals(plain(expected), plain(case.answer()), name)
    }

    private fun Case.afterEvent(): State = when (event) {
        "offer" -> state.afterOffer(Offer(given["offer"]), number("now"))
        "manifest" -> state.afterManifest(Manifest(given["manifest"]))
        "key_removal" -> state.afterKeyRemoval(given["still_signed"].byText { Manifest(it) })
        "trial" -> state.beforeTrial(OnTrial(given["trial"]))
        "exit" -> state.afterExit(given["orderly"].flag())
        "open" -> state.afterOpen(text("origin"), given.nullable("bundle")?.sha256())
        "running" -> state.withRunning(ModelSet(given["running"]))
        "ranking" -> state.afterRanking(Offer(given["offer"]), profile)
        "download" -> state.afterDownload(ModelSet(given["new"]), profile, number("now"))
        "consent" -> state.afterConsent(text("space"), text("running_space"))
        "failure" -> {
            val verdict = given["verdict"].oneOf(Verdict.entries)
            state.afterFailure(
                ModelSet(given["held"]),
                Blob(given["file"]),
                text("conditions"),
                verdict,
                text("reason"),
                number("now"),
            )
        }
        "activation" -> state.afterActivation(ModelSet(given["held"]), SignedVariant(given["variant"]))
        "use" -> state.afterUse(long("release"), text("variant"), long("day"), long("calls"), number("slow_calls"))
        "day" -> state.afterDay(long("today"))
        "check_in" -> state.afterCheckIn(given["failed"].flag(), number("pause_s"), number("now"))
        "no_room" -> state.withoutPrevious()
        else -> error("no such event: $event")
    }
}

private class Case(val fields: JSONObject, val event: String) {
    val given = jsonOf(fields)
    val state get() = State(given["state"])
    val profile get() = profileOf(given["profile"])

    fun text(name: String) = given[name].text()
    fun long(name: String) = given[name].long()
    fun number(name: String) = given[name].number()
    fun bytes(name: String) = fields[name].toString().toByteArray()
}

private fun jsonOf(fields: Any): Json = Json.decode(fields.toString().toByteArray(), "the case") { it }

private fun merged(vararg layers: JSONObject?) =
    JSONObject().apply { for (layer in layers.filterNotNull()) layer.keys().forEach { put(it, layer[it]) } }

private fun profileOf(json: Json) = Profile(
    chip = json["chip"].text(),
    ramMb = json["ram_mb"].long().toInt(),
    os = json["os"].text(),
    abi = json["abi"].text(),
    runtimes = json["runtimes"].list {
        RuntimeInfo(it["name"].text(), it["version"].text(), it.optional("backends")?.list(item = Json::text).orEmpty())
    },
    speed = json["speed"].long().toInt(),
    maxMemoryMb = json.nullable("max_memory_mb")?.number(),
    maxP95Ms = json.nullable("max_p95_ms")?.number(),
)

/** JSON's values and Kotlin's in one form, so that they compare. */
private fun plain(value: Any?): Any? = when (value) {
    is JSONObject -> value.keys().asSequence().associateWith { plain(value[it]) }
    is Map<*, *> -> value.mapValues { plain(it.value) }
    is JSONArray -> plain(value.items())
    is List<*> -> value.map(::plain)
    is Number -> value.toDouble()
    else -> value.takeIf { it !== JSONObject.NULL }
}
