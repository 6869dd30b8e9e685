package dev.shrinkship.android

import android.content.ComponentName
import android.content.Context
import android.content.pm.PackageManager
import android.util.Log
import dev.shrinkship.runtimes.REMOVE_PROVIDER
import dev.shrinkship.runtimes.TELEMETRY_PROVIDER
import dev.shrinkship.runtimes.TELEMETRY_VARIABLE

/**
 * Disables the content provider that starts ONNX Runtime's telemetry before any of the app's code, unless the app has
 * asked for telemetry. Returns whether it found one to disable.
 *
 * That helps only from the next launch. Only removing the provider from the manifest covers the first launch too, so
 * the bridge refuses the runtime while it is declared: the app's developer then finds out before any user does.
 */
internal fun disableTelemetryProvider(context: Context): Boolean {
    if (System.getenv(TELEMETRY_VARIABLE) == "0") return false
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
