package dev.shrinkship.android

import android.app.ActivityManager
import android.app.ActivityManager.RunningAppProcessInfo
import android.app.ApplicationExitInfo
import android.content.Context
import android.os.Build
import android.os.PowerManager
import android.os.Process
import dev.shrinkship.AboveApi24
import dev.shrinkship.local.Platform
import dev.shrinkship.locked
import dev.shrinkship.orNull
import dev.shrinkship.rules.OnTrial
import java.io.File

private const val SIGKILL = 9
private const val SIGTERM = 15

/** Folders are those of [context], which for Direct Boot is not the application's. It is not kept. */
internal fun platformOf(context: Context): Platform {
    val app = context.applicationContext
    // A backup may take the app's templates to a new phone, so their space is noted where it is backed up too.
    val spaces = File(context.filesDir, "shrinkship-spaces")
    return Platform(
        pid = Process.myPid().toLong(),
        slowedBy = { slowedBy(app) },
        endedInOrder = { Build.VERSION.SDK_INT >= 30 && endedInOrder(app, it) },
        spaceNote = { File(spaces, it.name) },
    )
}

/** A cache in device-protected storage starts as a copy of the app's other one, if there is one. */
internal fun cacheOf(context: Context): File {
    val cache = File(context.noBackupFilesDir, "shrinkship")
    if (!context.isDeviceProtectedStorage || cache.exists()) return cache
    val other = File(context.applicationContext.noBackupFilesDir, cache.name)
    val draft = File("$cache.tmp")
    if (other.isDirectory) orNull {
        locked(File("$cache.lock")) {
            try {
                if (!cache.exists() && other.copyRecursively(draft, overwrite = true)) draft.renameTo(cache)
            } finally {
                draft.deleteRecursively()
            }
        }
    }
    return cache
}

/** Why timings are now worse than usual, if they are. The background includes a process that may be frozen. */
private fun slowedBy(app: Context): String? {
    val process = RunningAppProcessInfo().also(ActivityManager::getMyMemoryState)
    val power = app.getSystemService(PowerManager::class.java)
    return when {
        isBackground(process.importance) -> "in the background"
        power.isPowerSaveMode -> "in battery saver"
        Build.VERSION.SDK_INT >= 29 && isThrottled(power) -> "while the phone was hot"
        else -> null
    }
}

/** Whether nothing of a process is on the screen or in a foreground service, as during a scheduled job. */
private fun isBackground(importance: Int) = importance > RunningAppProcessInfo.IMPORTANCE_VISIBLE

@AboveApi24
private fun isThrottled(power: PowerManager) = power.currentThermalStatus >= PowerManager.THERMAL_STATUS_MODERATE

@AboveApi24
private fun endedInOrder(app: Context, trial: OnTrial): Boolean {
    val manager = app.getSystemService(ActivityManager::class.java)
    // The latest comes first, and processes before and after the trial's may have had the same number.
    val exits = manager.getHistoricalProcessExitReasons(null, trial.pid.toInt(), 0)
    val exit = exits.lastOrNull { it.timestamp / 1000.0 >= trial.at } ?: return false
    return isOrderly(exit.reason, exit.status, exit.importance)
}

/** Android routinely ends background processes for memory. On the screen, the model may be the cause. */
internal fun isOrderly(reason: Int, signal: Int, importance: Int): Boolean = when (reason) {
    ApplicationExitInfo.REASON_UNKNOWN,
    ApplicationExitInfo.REASON_CRASH,
    ApplicationExitInfo.REASON_CRASH_NATIVE,
    ApplicationExitInfo.REASON_ANR,
    -> false
    ApplicationExitInfo.REASON_LOW_MEMORY -> isBackground(importance)
    ApplicationExitInfo.REASON_SIGNALED -> signal == SIGTERM || (signal == SIGKILL && isBackground(importance))
    else -> true
}
