package dev.shrinkship.android

import android.app.ActivityManager
import android.content.Context
import android.content.pm.PackageManager
import android.os.Build
import android.os.Process
import dev.shrinkship.AboveApi24
import dev.shrinkship.local.DeviceFacts
import dev.shrinkship.readProcFile
import dev.shrinkship.runtimes.EXECUTORCH_VERSION_KEY

internal fun readDeviceFacts(context: Context): DeviceFacts {
    val memory = ActivityManager.MemoryInfo()
    context.getSystemService(ActivityManager::class.java).getMemoryInfo(memory)
    val metaData = context.packageManager.getApplicationInfo(context.packageName, PackageManager.GET_META_DATA).metaData
    val abis = if (Process.is64Bit()) Build.SUPPORTED_64_BIT_ABIS else Build.SUPPORTED_32_BIT_ABIS
    val cpuInfo = { readProcFile("/proc/cpuinfo") }
    return DeviceFacts(
        chip = chipOf(if (Build.VERSION.SDK_INT >= 31) socModel() else null, cpuInfo, Build.HARDWARE),
        ramMb = (memory.totalMem shr 20).toInt(),
        os = osOf(Build.VERSION.SDK_INT),
        abi = abiOf(System.getProperty("os.arch"), abis.asList()),
        execuTorchVersion = metaData?.getString(EXECUTORCH_VERSION_KEY),
    )
}

@AboveApi24
private fun socModel(): String = Build.SOC_MODEL

/** The chip's model without its maker, as in Play's device catalogue. Before Android 12 only the kernel names it. */
internal fun chipOf(socModel: String?, cpuInfo: () -> String, hardware: String): String {
    if (!socModel.isNullOrBlank() && socModel != "unknown") return socModel
    // Such as "Qualcomm Technologies, Inc SDM660" or "MT6765V/CB". Build.HARDWARE is just "qcom" on the first.
    val named = cpuInfo().lineSequence().find { it.startsWith("Hardware") }.orEmpty()
    val text = "$named $hardware".lowercase()
    val model = Regex("\\b(msm|apq|sdm|sda|sm|qm|mt|sc|rk|kirin)[0-9]{3,4}([a-z]{1,2}\\b(?!/))?").find(text)
    val exynos = Regex("(?:exynos|universal) ?([0-9]{3,4})").find(text)
    return model?.value ?: exynos?.let { "exynos ${it.groupValues[1]}" } ?: hardware
}

/** From the SDK level, which is all that Play's catalogue has, and which a preview or a vendor cannot respell. */
internal fun osOf(sdkLevel: Int): String {
    val firstLevels = listOf(24, 26, 28, 29, 30, 31, 33) // of Android 7 to 13; each later version has one level
    return "android-${6 + firstLevels.count { it <= sdkLevel } + maxOf(sdkLevel - 33, 0)}"
}

/**
 * The process's ABI, given the device's [abis] of the process's width. Where an x86 device translates ARM code, it
 * lists both families, and [architecture] tells which this process runs.
 */
internal fun abiOf(architecture: String?, abis: List<String>): String {
    val arm = architecture.orEmpty().let { it.startsWith("arm") || it.startsWith("aarch") }
    return abis.find { it.startsWith("arm") == arm } ?: abis.firstOrNull() ?: "unknown"
}
