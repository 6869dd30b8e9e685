package dev.shrinkship

import dev.shrinkship.update.Hooks

// The app's `cancel`, for the waits that lie far below an update: those for a lock or a trial.

private val current = ThreadLocal<Hooks?>()

internal fun <T> cancellable(hooks: Hooks, action: () -> T): T {
    val outer = current.get()
    current.set(hooks)
    try {
        return action()
    } finally {
        current.set(outer)
    }
}

internal fun stopIfCancelled() {
    current.get()?.stopIfCancelled()
}
