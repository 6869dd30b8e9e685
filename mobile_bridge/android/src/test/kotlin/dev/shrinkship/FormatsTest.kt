package dev.shrinkship

import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.Denied
import dev.shrinkship.protocol.Json
import dev.shrinkship.protocol.MAX_NESTING
import dev.shrinkship.protocol.Profile
import dev.shrinkship.protocol.SAMPLES
import dev.shrinkship.protocol.Subject
import dev.shrinkship.protocol.Verdict
import dev.shrinkship.rules.Meter
import dev.shrinkship.rules.ModelSet
import dev.shrinkship.rules.State
import dev.shrinkship.rules.afterFailure
import dev.shrinkship.runtimes.checkInput
import dev.shrinkship.runtimes.quantile
import dev.shrinkship.runtimes.sampleTimes
import java.util.Locale
import kotlin.random.Random
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertTrue

internal class FormatsTest {
    private fun spec(fields: String) = Json.decode("""{"name": "x", $fields}""".toByteArray(), "the spec", ::TensorSpec)

    @Test
    fun `nesting is bounded, and brackets in text do not count`() {
        val text = "[\\\"".repeat(99)
        fun nested(depth: Int) =
            """{"a": "$text", "b": ${"[".repeat(depth - 1)}${"]".repeat(depth - 1)}}""".toByteArray()
        Json.decode(nested(MAX_NESTING), "it") {}
        assertContains(
            assertFailsWith<FormatException> { Json.decode(nested(MAX_NESTING + 1), "it") {} }.message!!,
            "nests deeper",
        )
    }

    @Test
    fun `a state file with any bytes changed is read or refused, and what is read can be written again`() {
        val held = ModelSet("c".repeat(64), 2, "small", Blob.EMPTY, "entry", passedOn = "é/\"\\\n", p95Ms = 1e-5)
        val denied = listOf(Denied("small", null))
        val state = State("0".repeat(64), active = held, denied = denied, withdrawn = listOf(1L shl 53))
            .afterFailure(held, Blob.EMPTY, "", Verdict.SLOW, "slow", 1.8e9)
        fun read(data: ByteArray) = Json.decode(data, "the state", ::State)
        assertEquals(state, read(Json.encode(state.toJson())))
        val random = Random(1)
        val survivors = List(20_000) {
            val data = Json.encode(state.toJson())
            repeat(random.nextInt(1, 3)) {
                data[random.nextInt(data.size)] = "{}[]\",:\\u09e-.'/#\u00ff".random(random).code.toByte()
            }
            unlessRefused { read(data) }?.also { assertEquals(it, read(Json.encode(it.toJson()))) }
        }
        assertTrue(survivors.any { it == null } && survivors.any { it != null })
    }

    @Test
    fun `a profile is spelled the same in any locale`() {
        val usual = Locale.getDefault()
        try {
            for (language in listOf("tr", "ar", "de")) {
                Locale.setDefault(Locale.forLanguageTag(language))
                val profile = Profile("KIRIN", 4000, "ANDROID-9", "x86", emptyList(), 3, maxP95Ms = 2.5)
                assertEquals("chip=kirin,ram=4096,os=android-9,abi=x86,run=,speed=3,ms=2.5", profile.toSegment())
            }
        } finally {
            Locale.setDefault(usual)
        }
    }

    @Test
    fun `an input is cast within its kind, and is held to its shape and range`() {
        val tokens = spec(""""dtype": "int32", "shape": [1, 4], "min_shape": [1, 1], "low": 0, "high": 7999""")
        assertEquals(Tensor.of(intArrayOf(0, 7999), 1, 2), checkInput(tokens, Tensor.of(longArrayOf(0, 7999), 1, 2)))
        val refused = mapOf(
            Tensor.of(intArrayOf(1, 8000), 1, 2) to "has the value 8000 at 1",
            Tensor.of(longArrayOf(1L shl 32), 1, 1) to "is int64",
            Tensor.of(floatArrayOf(1f), 1, 1) to "is float32",
            Tensor.of(IntArray(5), 1, 5) to "has shape [1, 5]",
            Tensor.of(IntArray(0), 1, 0) to "has shape [1, 0]",
        )
        for ((input, problem) in refused) {
            val message = assertFailsWith<InputException> { checkInput(tokens, input) }.message
            assertEquals("input 'x' $problem; the model takes int32[1, 1..4] with values from 0 to 7999", message)
        }
        val share = spec(""""dtype": "float32", "shape": [], "high": 1""")
        for (input in listOf(Tensor.of(floatArrayOf(Float.NaN)), Tensor.of(intArrayOf(1)))) {
            assertFailsWith<InputException> { checkInput(share, input) }
        }
    }

    @Test
    fun `a trial goes on only while it is close to its budget`() {
        assertEquals(400, sampleTimes(null) { 0.1 }.size)
        assertEquals(20, sampleTimes(100.0) { 20.0 }.size)
        assertEquals(20, sampleTimes(10.0) { 20.0 }.size)
        assertEquals(400, sampleTimes(21.0) { 20.0 }.size)
        assertEquals(19.0, quantile(List(21) { it.toDouble() }, 0.95), 1e-9)
    }

    @Test
    fun `a day's samples are drawn evenly from all of its calls`() {
        val slow = List(500) {
            val meter = Meter(Subject("c".repeat(64), 1, "small", false), 0)
            repeat(4000) { call -> meter.addCall(if (call < 1000) 9.0 else 1.0) }
            meter.usage().timesMs.above(5.0)
        }
        assertEquals(0.25, slow.average() / SAMPLES, 0.04) // eight standard deviations
    }
}
