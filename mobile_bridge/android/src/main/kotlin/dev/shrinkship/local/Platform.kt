package dev.shrinkship.local

import dev.shrinkship.isAndroid
import dev.shrinkship.protocol.Blob
import dev.shrinkship.rules.OnTrial
import java.io.File

/**
 * What the system knows about the app's process. The defaults are those of a JVM with no Context.
 *
 * [slowedBy] says why timings are now worse than the device can do, if they are. [endedInOrder] says whether the
 * process that began a trial is known to have been closed. [spaceNote] places a model's [SpaceNote], by its cache.
 */
internal class Platform(
    val pid: Long = 0,
    val slowedBy: () -> String? = { null },
    val endedInOrder: (OnTrial) -> Boolean = { false },
    val spaceNote: (File) -> File? = ::inStateFolder,
)

/** The Python bridge's place: the user's state folder, which cleaners leave alone. */
private fun inStateFolder(cache: File): File? {
    if (isAndroid) return null
    val root = System.getenv("XDG_STATE_HOME").orEmpty().ifEmpty { "${System.getProperty("user.home")}/.local/state" }
    return File(root, "shrinkship/spaces/${Blob.of(cache.path.toByteArray()).sha256}")
}
