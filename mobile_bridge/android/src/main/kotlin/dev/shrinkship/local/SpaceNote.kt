package dev.shrinkship.local

import dev.shrinkship.makeFolder
import dev.shrinkship.orNull
import dev.shrinkship.writeFile
import java.io.File

/**
 * The embedding space of the app's templates, kept outside the cache, which may be cleared while they stay.
 * It is in memory and in [file]. A space that is given by the app overrides the stored one.
 */
internal class SpaceNote(private val file: File?, given: String?) {
    private var isStored = false

    @Volatile
    var space: String? = given ?: stored()
        private set

    @Synchronized
    fun set(space: String) {
        if (space == this.space && isStored) return
        this.space = space
        orNull { // the cache has it too
            if (file != null && stored() != space) {
                file.parentFile?.let(::makeFolder)
                writeFile(file, space.byteInputStream())
            }
            isStored = true
        }
    }

    private fun stored(): String? = orNull { file?.readText() }?.ifEmpty { null }
}
