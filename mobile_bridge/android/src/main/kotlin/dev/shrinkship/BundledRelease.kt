package dev.shrinkship

import android.content.Context
import java.io.File
import java.io.InputStream

internal const val BUNDLE_MANIFEST = "manifest.json"

/**
 * A release that ships inside the app, as `shrinkship bundle` writes it. It works with no network, is a base for
 * patches, and is what a withdrawal goes back to.
 */
public class BundledRelease internal constructor(
    internal val names: Set<String>,
    /** Where its files lie, unless they are packed. */
    private val folder: File? = null,
    private val open: (String) -> InputStream,
) {
    internal fun signedManifest(): ByteArray = open(BUNDLE_MANIFEST).use { it.readBytes() }

    /** The file with this hash, if it is whole. The runtimes load only files, so a packed one goes to [unpacked]. */
    internal fun find(sha256: String, unpacked: File): File? {
        if (sha256 !in names) return null
        val file = File(folder ?: unpacked, sha256)
        if (file.hasHash(sha256)) return file
        if (folder != null) return null
        makeFolder(unpacked)
        return locked(lockOf(unpacked)) {
            if (!file.hasHash(sha256)) writeFile(file, open(sha256))
            file.takeIf { it.hasHash(sha256) }
        }
    }

    /** Deletes what an earlier version of the app unpacked, or a process that died. */
    internal fun dropStale(unpacked: File) {
        val stale = unpacked.children().filter { it.name !in names }
        if (stale.isNotEmpty()) locked(lockOf(unpacked)) { stale.forEach(File::delete) }
    }

    private fun lockOf(unpacked: File) = File("$unpacked.lock")

    /** The places where an app can ship a release. Pass the result to [Bridge.model]. */
    public companion object {
        /**
         * A release in the app's assets. The variant that runs is copied to the cache once.
         *
         * @param context any context of the app; it is not kept
         * @param folder the path within the assets, such as `"models/digits"`
         * @throws InputException if the assets have no such folder
         */
        @JvmStatic
        public fun inAssets(context: Context, folder: String): BundledRelease {
            val assets = context.applicationContext.assets
            val path = folder.trim('/')
            val names = orNull { assets.list(path) }.orEmpty().toSet()
            if (names.isEmpty()) throw InputException("the bundled release $path is not a folder of the app's assets")
            return BundledRelease(names) { assets.open("$path/$it") }
        }

        /**
         * A release on disk, such as in an asset pack. Its files are used in place.
         *
         * @param folder what `shrinkship bundle` wrote
         * @throws InputException if it is not a folder that can be read
         */
        @JvmStatic
        public fun inFolder(folder: File): BundledRelease {
            val names = folder.list() ?: throw InputException("the bundled release $folder is not a folder")
            return BundledRelease(names.toSet(), folder.absoluteFile) { File(folder, it).inputStream() }
        }
    }
}
