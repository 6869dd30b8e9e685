package dev.shrinkship

import dev.shrinkship.android.abiOf
import dev.shrinkship.android.chipOf
import dev.shrinkship.android.osOf
import dev.shrinkship.runtimes.MemoryMeter
import dev.shrinkship.runtimes.measureSpeed
import dev.shrinkship.runtimes.speedOf
import dev.shrinkship.runtimes.speedProbe
import java.nio.ByteBuffer
import kotlin.test.Test
import kotlin.test.assertContentEquals
import kotlin.test.assertEquals
import kotlin.test.assertTrue
import kotlin.test.fail

class AndroidDeviceTest {
    @Test
    fun `a system is named as in a Play export`() {
        assertEquals(Outside.engineFiles.resolve("systems").readText().split(" "), (24..39).map(::osOf))
    }

    @Test
    fun `from Android 12 the chip is the one that the system names`() {
        assertEquals("SM8550", chipOf("SM8550", { fail("it is not needed") }, "qcom"))
    }

    @Test
    fun `an older phone's chip comes from its kernel or its board`() {
        val phones = listOf(
            Triple("Qualcomm Technologies, Inc SDM660", "qcom", "sdm660"),
            Triple("Qualcomm Technologies, Inc MSM8996pro", "qcom", "msm8996"),
            Triple("MT6765V/CB", "mt6765", "mt6765"),
            Triple("MT6739WA", "mt6739", "mt6739wa"),
            Triple("Spreadtrum SC9863a", "s9863a1h10", "sc9863a"),
            Triple("Hisilicon Kirin970", "kirin970", "kirin970"),
            Triple("", "samsungexynos7870", "exynos 7870"),
            Triple("", "mt6762", "mt6762"),
            Triple("Qualcomm Technologies, Inc TRINKET", "qcom", "qcom"),
        )
        for ((line, hardware, chip) in phones) {
            for (socModel in listOf(null, "unknown")) {
                assertEquals(chip, chipOf(socModel, { "processor\t: 0\nHardware\t: $line\n" }, hardware))
            }
        }
    }

    @Test
    fun `the ABI is the process's`() {
        assertEquals("arm64-v8a", abiOf("aarch64", listOf("arm64-v8a")))
        assertEquals("armeabi-v7a", abiOf("armv8l", listOf("armeabi-v7a", "armeabi")))
        assertEquals("x86_64", abiOf("x86_64", listOf("x86_64", "arm64-v8a")))
        assertEquals("arm64-v8a", abiOf("aarch64", listOf("x86_64", "arm64-v8a")))
        assertEquals("x86", abiOf("i686", listOf("x86", "armeabi-v7a")))
    }

    @Test
    fun `a peak counts only if it rose during the trial`() {
        fun added(vararg readings: String) = MemoryMeter(readings.iterator()::next).addedBytes() / 1024
        fun status(peak: Int, now: Int) = "Name:\tapp\nVmHWM:\t  $peak kB\nVmRSS:\t  $now kB\n"
        assertEquals(70, added(status(120, 100), status(170, 130)))
        assertEquals(30, added(status(900, 100), status(900, 130)))
        assertEquals(0, added(status(900, 100), status(900, 80)))
        assertEquals(0, added("", ""))
    }

    @Test
    fun `native memory is seen where the system shows it`() {
        val meter = MemoryMeter()
        val held = ByteBuffer.allocateDirect(200_000_000)
        assertEquals(System.getProperty("os.name") == "Linux", meter.addedBytes() > held.capacity() / 2)
    }

    @Test
    fun `the speed probe is Python's, and a faster zlib does not make a faster phone`() {
        assertContentEquals(Outside.engineFiles.resolve("probe").readBytes(), speedProbe())
        assertEquals(12.0, speedOf(64.0, deflatedBytes = 37_825), 1e-9)
        assertTrue(speedOf(64.0, deflatedBytes = 35_449) < 11)
        assertTrue(measureSpeed().isFinite())
    }
}
