package dev.shrinkship.patch

import dev.shrinkship.PatchException
import dev.shrinkship.atomicWrite
import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.hexDigits
import java.io.Closeable
import java.io.DataInputStream
import java.io.EOFException
import java.io.File
import java.io.FileNotFoundException
import java.io.RandomAccessFile

internal const val PATCH_FORMAT = 1
private const val MAX_LANES = 32

/**
 * Writes the patch's target to [out], which appears whole and verified or not at all.
 * `docs/reference/patches.md` has the format.
 *
 * A null [base] is the empty file. A bad patch or base is a [PatchException]. A failure to write is an `IOException`,
 * since another patch would not cure it.
 */
internal fun applyPatch(base: File?, patch: File, out: File, sha256: String? = null, size: Long? = null) {
    val opened = ArrayList<Closeable>()
    try {
        val source = base?.let(::openToRead)?.also(opened::add)
        val stream = openToRead(patch).also(opened::add)
        val header = readHeader(stream)
        if ((sha256 ?: header.sha256) != header.sha256 || (size ?: header.size) != header.size) {
            throw PatchException("the patch makes another file than the expected one")
        }
        if (!(base?.let(Blob::of) ?: Blob.EMPTY).sha256.startsWith(header.baseHash)) {
            throw PatchException(
                "the patch was made for another base file, whose SHA-256 starts with ${header.baseHash}",
            )
        }
        val lanes = header.edges.zipWithNext { start, end ->
            DataInputStream(PatchLane(stream, start, end).buffered()).also(opened::add)
        }
        atomicWrite(out) { output, draft ->
            if (header.size > draft.usableSpace) {
                throw PatchException("the patch makes a file of ${header.size} bytes, more than the disk has free")
            }
            val made = PatchDecoder(lanes, source, output, header.size).run() ?: Blob.of(draft).sha256
            if (made != header.sha256) damaged("the result has the wrong hash")
        }
    } catch (_: EOFException) {
        damaged("it ends early")
    } finally {
        opened.forEach(Closeable::close)
    }
}

/** The lanes lie between the [edges], which are places in the patch file. */
private class PatchHeader(val baseHash: String, val sha256: String, val size: Long, val edges: List<Long>)

private fun readHeader(patch: RandomAccessFile): PatchHeader {
    if ("SSP".any { patch.read() != it.code }) throw PatchException("the file is not a Shrinkship patch")
    val version = patch.readUnsignedByte()
    if (version != PATCH_FORMAT) {
        throw PatchException("the patch has format $version, and this Shrinkship reads format $PATCH_FORMAT")
    }
    val baseHash = ByteArray(8).also(patch::readFully).hexDigits()
    val sha256 = ByteArray(32).also(patch::readFully).hexDigits()
    val size = patch.readNumber()
    val count = patch.readNumber()
    if (count !in 1..MAX_LANES) damaged("it has $count lanes")
    val edges = List(count.toInt()) { patch.readNumber() }.runningFold(patch.filePointer, Long::plus)
    if (edges.last() != patch.length()) damaged("its length is not the one in its header")
    return PatchHeader(baseHash, sha256, size, edges)
}

private fun openToRead(file: File): RandomAccessFile =
    try {
        RandomAccessFile(file, "r")
    } catch (error: FileNotFoundException) {
        throw PatchException("cannot read ${error.message}", error)
    }
