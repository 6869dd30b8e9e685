package dev.shrinkship

import android.app.ActivityManager
import android.content.ComponentName
import android.content.pm.PackageManager
import android.content.pm.ProviderInfo
import android.os.Build
import android.os.Bundle
import dev.shrinkship.android.disableTelemetryProvider
import dev.shrinkship.android.readDeviceFacts
import dev.shrinkship.local.Device
import dev.shrinkship.local.DeviceFacts
import dev.shrinkship.protocol.ONNXRUNTIME
import dev.shrinkship.runtimes.EXECUTORCH_VERSION_KEY
import dev.shrinkship.runtimes.TELEMETRY_PROVIDER
import org.junit.Test
import org.junit.runner.RunWith
import org.robolectric.RobolectricTestRunner
import org.robolectric.RuntimeEnvironment
import org.robolectric.Shadows.shadowOf
import org.robolectric.annotation.Config
import org.robolectric.shadows.ShadowBuild
import org.robolectric.shadows.ShadowVMRuntime
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFalse
import kotlin.test.assertNull
import kotlin.test.assertTrue

@RunWith(RobolectricTestRunner::class)
@Config(sdk = [24, 34], manifest = Config.NONE)
class OnAndroidTest {
    private val app get() = RuntimeEnvironment.getApplication()

    @Test
    fun `a phone says what it is`() {
        val recent = Build.VERSION.SDK_INT == 34
        if (recent) ShadowBuild.setSystemOnChipModel("SM8550") else ShadowBuild.setHardware("mt6765")
        ShadowBuild.setSupported64BitAbis(arrayOf("arm64-v8a"))
        ShadowBuild.setSupported32BitAbis(arrayOf("armeabi-v7a", "armeabi"))
        ShadowVMRuntime.setIs64Bit(recent)
        val memory = ActivityManager.MemoryInfo().apply { totalMem = 5_600L shl 20 }
        shadowOf(app.getSystemService(ActivityManager::class.java)).setMemoryInfo(memory)

        val expected = when {
            recent -> DeviceFacts("SM8550", 5_600, "android-14", "arm64-v8a")
            else -> DeviceFacts("mt6765", 5_600, "android-7", "armeabi-v7a")
        }
        assertEquals(expected, readDeviceFacts(app))
    }

    @Test
    fun `a declared telemetry provider is turned off, and its runtime is refused with the line that removes it`() {
        assertFalse(disableTelemetryProvider(app))
        val provider = ProviderInfo().apply {
            packageName = app.packageName
            name = TELEMETRY_PROVIDER
            authority = "$packageName.onnxruntime_telemetry_initializer"
        }
        shadowOf(app.packageManager).addOrUpdateProvider(provider)
        repeat(2) { assertTrue(disableTelemetryProvider(app)) }
        val setting = app.packageManager.getComponentEnabledSetting(ComponentName(app, TELEMETRY_PROVIDER))
        assertEquals(PackageManager.COMPONENT_ENABLED_STATE_DISABLED, setting)

        val facts = readDeviceFacts(app).copy(hasTelemetryProvider = true)
        val device = Device(app.cacheDir.resolve("speed"), ProfileOverrides(), { facts })
        assertEquals(emptyList(), device.profileForLoading(ONNXRUNTIME).runtimes)
        assertContains(device.explain(mapOf("small" to "needs onnxruntime")), "tools:node=\"remove\"")
    }

    @Test
    fun `the manifest gives the version of ExecuTorch, unless Android has read it as a number`() {
        val installed = shadowOf(app.packageManager).getInternalMutablePackageInfo(app.packageName).applicationInfo!!
        installed.metaData = Bundle().apply { putString(EXECUTORCH_VERSION_KEY, "1.10.0") }
        assertEquals("1.10.0", readDeviceFacts(app).execuTorchVersion)
        installed.metaData = Bundle().apply { putFloat(EXECUTORCH_VERSION_KEY, 1.10f) }
        assertNull(readDeviceFacts(app).execuTorchVersion)
    }
}
