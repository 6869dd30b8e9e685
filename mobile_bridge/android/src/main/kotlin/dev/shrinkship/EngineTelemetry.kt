package dev.shrinkship

import android.system.Os

private const val SWITCH = "ORT_DISABLE_TELEMETRY"

/**
 * ONNX Runtime reports to its maker by default, and reads this variable when it first starts. Its `setTelemetry`
 * alone comes too late for the first event. A value that the app has set stands.
 */
internal fun silenceOnnxRuntime() {
    if (System.getenv(SWITCH) != null) return
    check(isAndroid) { "it would send telemetry, and a JVM cannot change its own environment: set $SWITCH=1" }
    Os.setenv(SWITCH, "1", false)
}
