package dev.shrinkship

import android.system.ErrnoException
import android.system.Os
import android.system.OsConstants
import dev.shrinkship.android.AboveApi24
import dev.shrinkship.android.isAndroid
import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.CHUNK
import dev.shrinkship.protocol.Json
import java.io.File
import java.io.FileOutputStream
import java.io.IOException
import java.io.InputStream
import java.nio.channels.AsynchronousFileChannel

/** Replaces a file whole or not at all, even when the power goes. The caller holds its lock. */
internal fun writeFile(file: File, content: InputStream) {
    val temporary = file.resolveSibling("${file.nameWithoutExtension}.tmp")
    try {
        content.use { source ->
            FileOutputStream(temporary).use {
                source.copyTo(it, CHUNK)
                it.fd.sync()
            }
        }
        if (!temporary.renameTo(file)) throw IOException("cannot replace $file")
    } finally {
        temporary.delete()
    }
    file.parent?.let { if (isAndroid) syncFolder(it) else syncFolderOnJvm(it) }
}

/** Until its folder is synced, a power cut can undo a rename. java.io cannot open a folder. */
private fun syncFolder(path: String) {
    try {
        val descriptor = Os.open(path, OsConstants.O_RDONLY, 0)
        try {
            Os.fsync(descriptor)
        } finally {
            Os.close(descriptor)
        }
    } catch (error: ErrnoException) {
        throw IOException("cannot sync $path: ${error.message}", error)
    }
}

/** This kind of channel is the one that an interrupt does not close. */
@AboveApi24
private fun syncFolderOnJvm(path: String) = AsynchronousFileChannel.open(File(path).toPath()).use { it.force(true) }

/** Null if the file is missing or damaged, and the device then starts afresh; or if it has a [newerFormat]. */
internal fun <T> readJson(file: File, read: (Json) -> T): T? = try {
    orNull { Json.decode(file.readBytes(), file.name, read) }
} catch (_: FormatException) {
    null
}

/** The refusal, if a newer Shrinkship wrote the file. */
internal fun newerFormat(file: File): String? = try {
    orNull { Json.decode(file.readBytes(), file.name) { null } }
} catch (error: FormatException) {
    (error as? NewerFormatException)?.message
}

internal fun writeJson(file: File, fields: Map<String, Any?>) = writeFile(file, Json.encode(fields).inputStream())

internal fun makeFolder(folder: File) {
    if (!folder.mkdirs() && !folder.isDirectory) throw IOException("cannot make the folder $folder")
}

internal fun File.hasHash(sha256: String): Boolean = orNull { Blob.of(this).sha256 } == sha256

internal fun File.children(): List<File> = listFiles()?.asList().orEmpty()

/** For I/O whose failure is no worse than its absence. */
internal inline fun <T> orNull(action: () -> T): T? = try {
    action()
} catch (_: IOException) {
    null
}

internal fun unwritable(error: IOException) = StorageException("the cache cannot be written: ${error.message}", error)
