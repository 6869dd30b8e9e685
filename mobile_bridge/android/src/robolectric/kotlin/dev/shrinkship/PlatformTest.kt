package dev.shrinkship

import android.app.ActivityManager
import android.app.ActivityManager.RunningAppProcessInfo
import android.app.ActivityManager.RunningAppProcessInfo.IMPORTANCE_CACHED
import android.app.ActivityManager.RunningAppProcessInfo.IMPORTANCE_FOREGROUND
import android.app.ApplicationExitInfo
import android.os.Build
import android.os.PowerManager
import android.os.Process
import dev.shrinkship.android.cacheOf
import dev.shrinkship.android.platformOf
import dev.shrinkship.rules.OnTrial
import org.junit.Test
import org.junit.runner.RunWith
import org.robolectric.RobolectricTestRunner
import org.robolectric.RuntimeEnvironment
import org.robolectric.Shadows.shadowOf
import org.robolectric.annotation.Config
import org.robolectric.shadows.ShadowActivityManager.ApplicationExitInfoBuilder
import java.io.File
import kotlin.test.assertEquals
import kotlin.test.assertFalse
import kotlin.test.assertNull
import kotlin.test.assertTrue

@RunWith(RobolectricTestRunner::class)
@Config(sdk = [24, 34], manifest = Config.NONE)
class PlatformTest {
    private val app get() = RuntimeEnvironment.getApplication()
    private val activities get() = shadowOf(app.getSystemService(ActivityManager::class.java))

    @Test
    fun `timings are distrusted in the background, in battery saver and on a hot phone`() {
        val process = RunningAppProcessInfo(app.packageName, Process.myPid(), arrayOf(app.packageName))
        val power = shadowOf(app.getSystemService(PowerManager::class.java))
        val slowedBy = platformOf(app).slowedBy
        activities.setProcesses(listOf(process))
        process.importance = IMPORTANCE_FOREGROUND
        assertNull(slowedBy())
        if (Build.VERSION.SDK_INT >= 29) {
            power.setCurrentThermalStatus(PowerManager.THERMAL_STATUS_MODERATE)
            assertEquals("while the phone was hot", slowedBy())
        }
        power.setIsPowerSaveMode(true)
        assertEquals("in battery saver", slowedBy())
        process.importance = RunningAppProcessInfo.IMPORTANCE_SERVICE
        assertEquals("in the background", slowedBy())
    }

    @Test
    fun `a process with no record did not end in order`() =
        assertFalse(platformOf(app).endedInOrder(OnTrial("", pid = 7, at = 0.0)))

    @Test
    @Config(sdk = [34])
    fun `the system's record tells a closed app from a crash`() {
        var pid = 100
        fun ended(
            reason: Int,
            signal: Int = 0,
            importance: Int = IMPORTANCE_FOREGROUND,
            trialAt: Double = 1.0,
        ): Boolean {
            val exit = ApplicationExitInfoBuilder.newBuilder().setPid(++pid).setTimestamp(2000)
            exit.setReason(reason).setStatus(signal).setImportance(importance)
            activities.addApplicationExitInfo(exit.build())
            return platformOf(app).endedInOrder(OnTrial("", pid.toLong(), trialAt))
        }
        assertTrue(ended(ApplicationExitInfo.REASON_USER_REQUESTED))
        assertTrue(ended(ApplicationExitInfo.REASON_PACKAGE_UPDATED))
        assertTrue(ended(ApplicationExitInfo.REASON_LOW_MEMORY, importance = IMPORTANCE_CACHED))
        assertTrue(ended(ApplicationExitInfo.REASON_SIGNALED, signal = 9, importance = IMPORTANCE_CACHED))
        assertFalse(ended(ApplicationExitInfo.REASON_USER_REQUESTED, trialAt = 3.0))
        assertFalse(ended(ApplicationExitInfo.REASON_CRASH_NATIVE, importance = IMPORTANCE_CACHED))
        assertFalse(ended(ApplicationExitInfo.REASON_LOW_MEMORY))
        assertFalse(ended(ApplicationExitInfo.REASON_SIGNALED, signal = 9))
    }

    @Test
    fun `a device-protected context has its own cache, which starts as a copy of the other`() {
        val protected = app.createDeviceProtectedStorageContext()
        cacheOf(app).resolve("digits/state.json").apply { parentFile?.mkdirs() }.writeText("held")
        assertEquals(File(protected.noBackupFilesDir, "shrinkship"), cacheOf(protected))
        assertTrue(cacheOf(app).deleteRecursively())
        assertEquals("held", cacheOf(protected).resolve("digits/state.json").readText())
        assertTrue(platformOf(protected).spaceNote(File("digits"))!!.startsWith(protected.filesDir))
    }
}
