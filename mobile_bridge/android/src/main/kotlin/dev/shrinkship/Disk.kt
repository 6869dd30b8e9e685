package dev.shrinkship

import android.system.ErrnoException
import android.system.Os
import android.system.OsConstants
import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.CHUNK
import dev.shrinkship.protocol.Json
import java.io.File
import java.io.IOException
import java.io.InputStream
import java.io.RandomAccessFile
import java.nio.channels.AsynchronousFileChannel
import java.util.UUID

/**
 * Makes [file] whole or not at all, even when the power goes. [write] fills the empty [draft], which then takes the
 * file's place, unless it throws.
 */
internal fun atomicWrite(
    file: File,
    draft: File = file.resolveSibling(".${UUID.randomUUID()}.part"),
    write: (output: RandomAccessFile, draft: File) -> Unit,
) {
    try {
        RandomAccessFile(draft, "rw").use { output ->
            output.setLength(0)
            write(output, draft)
            output.fd.sync()
        }
        if (!draft.renameTo(file)) throw IOException("cannot replace $file")
    } finally {
        draft.delete()
    }
    file.absoluteFile.parent?.let { if (isAndroid) syncFolder(it) else syncFolderOnJvm(it) }
}

/** Writes a file atomically. The caller holds its lock, so the draft has one name and kills leave no pile of them. */
internal fun writeFile(file: File, content: InputStream) = content.use { source ->
    atomicWrite(file, file.resolveSibling("${file.nameWithoutExtension}.tmp")) { output, _ ->
        val chunk = ByteArray(CHUNK)
        while (true) {
            val count = source.read(chunk)
            if (count < 0) break
            output.write(chunk, 0, count)
        }
    }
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

/** Why the file must be left alone, if a newer Shrinkship wrote it. */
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

/** Null if [action] throws an [IOException]. For I/O that the caller can do without. */
internal inline fun <T> orNull(action: () -> T): T? = try {
    action()
} catch (_: IOException) {
    null
}

internal fun unwritable(error: IOException) = StorageException("the cache cannot be written: ${error.message}", error)
