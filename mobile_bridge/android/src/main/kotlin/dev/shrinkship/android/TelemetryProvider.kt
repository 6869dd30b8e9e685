package dev.shrinkship.android

import android.content.ComponentName
import android.content.Context
import android.content.pm.PackageManager
import android.system.Os
import android.util.Log

private const val SWITCH = "ORT_DISABLE_TELEMETRY"
internal const val TELEMETRY_PROVIDER = "ai.onnxruntime.TelemetryInitializer"
internal const val REMOVE_PROVIDER =
    "onnxruntime is refused while its telemetry starts with the app: in the manifest's <application>, add " +
        "<provider android:name=\"$TELEMETRY_PROVIDER\" tools:node=\"remove\" " +
        "android:authorities=\"\${applicationId}.onnxruntime_telemetry_initializer\" />"

/**
 * ONNX Runtime reports to its maker by default, and reads this variable when it first starts. Its `setTelemetry`
 * alone comes too late for the first event. A value that the app has set stands.
 */
internal fun silenceOnnxRuntime() {
    if (!System.getenv(SWITCH).isNullOrEmpty()) return
    check(isAndroid) { "it would send telemetry, and a JVM cannot change its own environment: set $SWITCH=1" }
    Os.setenv(SWITCH, "1", true)
}

/**
 * Whether the app declares the provider that starts that telemetry before any of the app's code, and has not asked
 * for telemetry. It is turned off for later launches. Only the manifest can spare a phone the first one, so the bridge
 * refuses the runtime meanwhile: the app's developer then finds out before any user does.
 */
internal fun disableTelemetryProvider(context: Context): Boolean {
    if (System.getenv(SWITCH) == "0") return false
    val packages = context.packageManager
    val provider = ComponentName(context.packageName, TELEMETRY_PROVIDER)
    // Before the first unlock, Android would otherwise leave out a provider that cannot run yet.
    val beforeUnlock = PackageManager.MATCH_DIRECT_BOOT_AWARE or PackageManager.MATCH_DIRECT_BOOT_UNAWARE
    try {
        packages.getProviderInfo(provider, PackageManager.MATCH_DISABLED_COMPONENTS or beforeUnlock)
    } catch (_: PackageManager.NameNotFoundException) {
        return false
    }
    val disabled = PackageManager.COMPONENT_ENABLED_STATE_DISABLED
    packages.setComponentEnabledSetting(provider, disabled, PackageManager.DONT_KILL_APP)
    Log.e("shrinkship", REMOVE_PROVIDER)
    return true
}
