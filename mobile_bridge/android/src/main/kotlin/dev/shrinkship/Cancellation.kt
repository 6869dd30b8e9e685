package dev.shrinkship

// Lets the app cancel an update during a wait for a lock or a trial, without passing its callback through each layer.

private val current = ThreadLocal<(() -> Unit)?>()

/** Runs [action], during which [stopIfCancelled] on this thread calls [check], which throws to cancel. */
internal fun <T> cancellable(check: () -> Unit, action: () -> T): T {
    val outer = current.get()
    current.set(check)
    try {
        return action()
    } finally {
        current.set(outer)
    }
}

internal fun stopIfCancelled() {
    current.get()?.invoke()
}
