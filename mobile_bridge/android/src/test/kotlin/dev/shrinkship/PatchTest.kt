package dev.shrinkship

import dev.shrinkship.patch.applyPatch
import dev.shrinkship.patch.readNumber
import org.json.JSONObject
import org.junit.jupiter.api.DynamicTest.dynamicTest
import org.junit.jupiter.api.TestFactory
import org.junit.jupiter.api.io.TempDir
import java.io.ByteArrayOutputStream
import java.io.DataInputStream
import java.io.File
import java.io.IOException
import java.nio.file.Files
import java.security.MessageDigest
import java.util.HexFormat
import java.util.zip.Deflater
import java.util.zip.DeflaterOutputStream
import java.util.zip.Inflater
import java.util.zip.InflaterInputStream
import kotlin.random.Random
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertTrue

class PatchTest {
    @TempDir
    lateinit var folder: File
    private val out get() = folder.resolve("out")
    private val vectors = Outside.repository.resolve("mobile_bridge/conformance/patches")

    private fun cases(kind: String): List<JSONObject> {
        val listed = JSONObject(vectors.resolve("vectors.json").readText()).getJSONArray(kind)
        return List(listed.length(), listed::getJSONObject).also { assertTrue(it.isNotEmpty()) }
    }

    private val JSONObject.patch get() = vectors.resolve(getString("patch"))
    private val JSONObject.base get() = if (isNull("base")) null else vectors.resolve(getString("base"))

    private fun assertMade(case: JSONObject) {
        val made = HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(out.readBytes()))
        assertEquals(case.getString("sha256") to case.getLong("size"), made to out.length())
    }

    @TestFactory
    fun `good vectors give their file`() = cases("good").map { case ->
        dynamicTest(case.patch.name) {
            applyPatch(case.base, case.patch, out)
            assertMade(case)
        }
    }

    @TestFactory
    fun `bad vectors are refused for Python's reason, and the old file stays`() = cases("bad").map { case ->
        dynamicTest(case.patch.name) {
            out.writeText("before")
            val error = assertFailsWith<PatchException> { applyPatch(case.base, case.patch, out) }
            assertContains(error.message!!, case.getString("error"))
            assertEquals(listOf("before"), folder.listFiles()!!.map { it.readText() })
        }
    }

    @Test
    fun `a patch to another file than the offer named is refused`() {
        val case = cases("good").last()
        val sha256 = case.getString("sha256")
        assertFailsWith<PatchException> { applyPatch(case.base, case.patch, out, "0".repeat(64), case.getLong("size")) }
        assertFailsWith<PatchException> { applyPatch(case.base, case.patch, out, sha256, case.getLong("size") + 1) }
        applyPatch(case.base, case.patch, out, sha256, case.getLong("size"))
    }

    @Test
    fun `a lost base or patch is the patch's failure, and an unwritable folder is not`() {
        val case = cases("good").last()
        assertFailsWith<PatchException> { applyPatch(folder.resolve("lost"), case.patch, out) }
        assertFailsWith<PatchException> { applyPatch(case.base, folder.resolve("lost"), out) }
        assertFailsWith<IOException> { applyPatch(case.base, case.patch, folder.resolve("lost/out")) }
    }

    @Test
    fun `a target larger than the disk is refused before it is written`() {
        val case = cases("good").last()
        val patch = folder.resolve("patch").apply { writeBytes(repacked(case.patch, size = 1L shl 48) { it }) }
        assertContains(assertFailsWith<PatchException> { applyPatch(case.base, patch, out) }.message!!, "disk")
    }

    @Test
    fun `a mutated patch gives the exact target or a typed refusal, and leaves nothing behind`() {
        val random = Random(8)
        val patch = folder.resolve("patch")
        val reasons = HashSet<String>()
        for (case in cases("good")) {
            repeat(200) { round ->
                // Damage to the file seldom gets past DEFLATE, so most rounds damage what a lane holds.
                val bytes = when (round % 4) {
                    0 -> mutated(case.patch.readBytes(), random)
                    else -> repacked(case.patch) { if (random.nextInt(3) > 0) mutated(it, random) else it }
                }
                patch.writeBytes(bytes)
                try {
                    applyPatch(case.base, patch, out)
                    assertMade(case)
                    out.delete()
                } catch (error: PatchException) {
                    reasons += error.message!!.filter(Char::isLetter).take(40)
                }
                assertEquals(listOf("patch"), folder.list()!!.toList())
            }
        }
        assertTrue(reasons.size >= 18, "the mutations reach few of the checks: $reasons")
    }

    @Test
    fun `the real encoder's widths, alphabets and sparse planes apply`() {
        Outside.python("patch_files.py", folder, "mixed", 0)
        applyPatch(folder.resolve("old"), folder.resolve("patch"), out)
        assertEquals(-1, Files.mismatch(folder.resolve("new").toPath(), out.toPath()))
    }

    @TestFactory
    fun `an update to 100 MB applies in a 16 MB heap`() = listOf("int8", "float32").map { kind ->
        dynamicTest(kind) {
            Outside.python("patch_files.py", folder, kind, 100)
            Outside.app("patch", folder)
            assertTrue(out.length() >= 100_000_000)
            assertEquals(-1, Files.mismatch(folder.resolve("new").toPath(), out.toPath()))
        }
    }

    private fun mutated(bytes: ByteArray, random: Random): ByteArray {
        val list = bytes.toMutableList()
        val at = random.nextInt(list.size + 1)
        when (if (at == list.size) 0 else random.nextInt(5)) {
            0 -> list.add(at, random.nextInt().toByte())
            1 -> list.removeAt(at)
            2 -> list[at] = listOf(0, 1, 127, 128, 255).random(random).toByte()
            3 -> list[at] = (list[at].toInt() xor (1 shl random.nextInt(8))).toByte()
            4 -> list.addAll(at, List(random.nextInt(1, 8)) { (-1).toByte() })
        }
        return list.toByteArray()
    }

    private fun repacked(patch: File, size: Long? = null, change: (ByteArray) -> ByteArray): ByteArray {
        val old = DataInputStream(patch.readBytes().inputStream())
        val new = ByteArrayOutputStream().apply { write(old.readNBytes(44)) }
        val oldSize = old.readNumber()
        val lanes = List(old.readNumber().toInt()) { old.readNumber().toInt() }.map { length ->
            val plain = InflaterInputStream(old.readNBytes(length).inputStream(), Inflater(true)).readBytes()
            val lane = ByteArrayOutputStream()
            val deflater = Deflater(1, true)
            DeflaterOutputStream(lane, deflater).use { it.write(change(plain)) }
            deflater.end()
            lane.toByteArray()
        }
        for (number in listOf(size ?: oldSize, lanes.size.toLong()) + lanes.map { it.size.toLong() }) {
            var rest = number
            while (rest > 127) new.write(rest.toInt() or 128).also { rest = rest shr 7 }
            new.write(rest.toInt())
        }
        lanes.forEach(new::write)
        return new.toByteArray()
    }
}
