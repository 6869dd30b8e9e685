package dev.shrinkship

import dev.shrinkship.protocol.RUNTIMES
import dev.shrinkship.runtimes.ENGINES
import dev.shrinkship.runtimes.Engines
import dev.shrinkship.runtimes.ExecuTorchLoader
import org.junit.jupiter.api.io.TempDir
import proguard.Configuration
import proguard.ConfigurationParser
import proguard.ProGuard
import java.io.File
import java.nio.ByteBuffer
import java.util.concurrent.CountDownLatch
import java.util.concurrent.Executors
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith

class EnginesTest {
    private fun file(name: String) = Outside.engineFiles.resolve(name)

    private fun load(name: String) = Engines.load("onnxruntime", file("$name.onnx"))

    private fun floats(vararg values: Float) = Tensor.of(values, values.size)

    private fun refusal(action: () -> Unit) = assertFailsWith<EngineException>(block = action).message!!

    @Test
    fun `ONNX Runtime gives what it gives in Python`() {
        val expected = Tensor.of(DType.FLOAT32, ByteBuffer.wrap(file("lookup").readBytes()), 3, 5)
        val (got) = load("lookup").use { it.run(listOf(Tensor.of(longArrayOf(8, 0, 3), 3))) }
        assertEquals(expected.shape, got.shape)
        repeat(15) { assertEquals(expected[it], got[it], 1e-6) }
    }

    @Test
    fun `every type passes through, in shapes that grow, shrink and are empty`() {
        for (dtype in DType.entries) {
            load("$dtype").use { engine ->
                for (shape in listOf(listOf(2, 3), listOf(), listOf(40, 7), listOf(0, 3), listOf(5))) {
                    val input = listOf(Tensor.generate(dtype, shape) { it - 2.0 })
                    assertEquals(input, engine.run(input))
                }
            }
        }
    }

    @Test
    fun `inputs and outputs keep the model's order, and outlive later calls and the engine`() {
        val first = load("two").use { engine ->
            engine.run(listOf(floats(5f), floats(2f))).also { engine.run(listOf(floats(0f), floats(0f))) }
        }
        assertEquals(listOf(floats(3f), floats(7f)), first)
    }

    @Test
    fun `threads get their own results until another closes the engine`() {
        val engine = load("float32")
        val busy = CountDownLatch(4)
        val pool = Executors.newFixedThreadPool(4)
        val endings = List(4) { thread ->
            pool.submit<String> {
                val input = listOf(Tensor.of(FloatArray(1000) { thread.toFloat() }, 1000))
                try {
                    repeat(200) { assertEquals(input, engine.run(input)) }
                } finally {
                    busy.countDown()
                }
                refusal { while (true) assertEquals(input, engine.run(input)) }
            }
        }
        busy.await()
        repeat(2) { engine.close() }
        pool.shutdown()
        endings.forEach { assertContains(it.get(), "closed") }
    }

    @Test
    fun `what the runtime refuses is a typed error, and the engine goes on`() {
        assertContains(refusal { Engines.load("onnxruntime", file("probe")) }, "onnxruntime could not load")
        load("widen").use { assertContains(refusal { it.run(listOf(floats(1f))) }, "DOUBLE") }
        load("lookup").use { engine ->
            assertContains(refusal { engine.run(listOf(Tensor.of(longArrayOf(9), 1))) }, "could not run")
            assertContains(refusal { engine.run(emptyList()) }, "takes 1 input")
            assertEquals(listOf(1, 5), engine.run(listOf(Tensor.of(longArrayOf(1), 1)))[0].shape)
        }
    }

    @Test
    fun `each runtime has an engine, and another name is refused`() {
        assertEquals(RUNTIMES.keys, ENGINES.keys)
        val expected = "there is no runtime 'abacus'; this bridge has ${RUNTIMES.keys.joinToString()}"
        assertEquals(expected, refusal { Engines.start("abacus") })
        assertEquals(expected, refusal { Engines.load("abacus", File("model")) })
    }

    @Test
    fun `a runtime gives its true version`() {
        val jar = File(Outside.classPath.single { "onnxruntime" in File(it).name })
        assertEquals("onnxruntime-${Engines.start("onnxruntime").version}.jar", jar.name)
    }

    @Test
    fun `the version of ExecuTorch is never guessed`() {
        assertEquals("1.10.0", ExecuTorchLoader.declaredVersion(" 1.10.0 "))
        for (declared in listOf(null, "", "1.1", "latest")) {
            val error = assertFailsWith<IllegalStateException> { ExecuTorchLoader.declaredVersion(declared) }
            assertContains(error.message!!, "meta-data")
        }
    }

    @Test
    fun `an app without the runtimes gets a reason for each, and no crash`() {
        for (command in listOf("start", "run")) {
            val lines = Outside.app(command, file("lookup.onnx"), classes = Outside.withoutRuntimes).trim().lines()
            assertEquals(ENGINES.keys.toList(), lines.map { it.substringBefore(" ") }.distinct())
            lines.forEach { assertContains(it, "the app lacks its library") }
        }
    }

    @Test
    fun `where telemetry cannot be turned off, ONNX Runtime is not even looked for`() {
        val said = Outside.app("start", classes = Outside.withoutRuntimes, unset = "ORT_DISABLE_TELEMETRY")
        assertContains(said.lines()[1], "set ORT_DISABLE_TELEMETRY=1")
    }

    @Test
    fun `an app shrunk by the keep rules, with one runtime, still runs a model`(@TempDir folder: File) {
        val system = if ("Mac" in System.getProperty("os.name")) "osx" else "linux"
        fun jar(name: String) = Outside.classPath.first { File(it).name.startsWith(name) }
        val android = "android/app/*,android/content/**,android/os/*,android/system/*,android/util/*,org/json/*"
        val rules = """
            -injars '${Outside.output}/classes'(**.class)
            -injars '${Outside.output}/test-classes'(**/SmallApp*.class)
            -injars '${jar("onnxruntime")}'(ai/**.class,ai/onnxruntime/native/$system-*/*)
            -libraryjars '${jar("kotlin-stdlib-2")}'(!META-INF/**)
            -libraryjars '${jar("android-all")}'($android)
            -libraryjars '<java.home>/jmods/java.base.jmod'(java/**,javax/**)
            -outjars '$folder'
            -include '${Outside.output}/classes/META-INF/proguard/shrinkship.pro'
            -keep class dev.shrinkship.SmallApp { public static void main(java.lang.String[]); }
            -dontwarn org.jetbrains.annotations.**
            -dontnote
        """
        val configuration = Configuration()
        ConfigurationParser(rules, "rules", folder, System.getProperties()).use { it.parse(configuration) }
        ProGuard(configuration).execute()

        val classes = listOf(folder.path, "$folder/*", jar("kotlin-stdlib-2"))
        val (missing, refused, output) = Outside.app("run", file("lookup.onnx"), classes = classes).lines()
        assertContains(missing, "executorch could not load the model: the app lacks its library")
        assertContains(refused, "out of data bounds")
        assertEquals("[float32[3, 5]]", output)
    }
}
