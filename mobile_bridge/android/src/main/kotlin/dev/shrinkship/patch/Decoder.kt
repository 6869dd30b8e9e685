package dev.shrinkship.patch

import dev.shrinkship.PatchException
import dev.shrinkship.protocol.hexDigits
import java.io.DataInput
import java.io.DataInputStream
import java.io.RandomAccessFile
import java.security.MessageDigest

private const val MAX_BLOCK = 1 shl 18
private const val HEX_DIGEST = 64

// A block's first byte: its source, plus 4 times its width, plus STAMPED.
private const val ZEROS = 0
private const val BASE = 1
private const val SWAPPED = 3
private const val STAMPED = 64

internal fun damaged(reason: String): Nothing = throw PatchException("the patch is damaged: $reason")

internal fun DataInput.readNumber(): Long {
    var value = 0L
    for (index in 0 until 7) {
        val byte = readUnsignedByte()
        value = value or ((byte and 127).toLong() shl 7 * index)
        if (byte < 128) return value
    }
    damaged("a number is too long")
}

private fun DataInput.readSigned(): Long = readNumber().let { (it shr 1) xor -(it and 1) }

/** Writes a patch's blocks to [output], which has to be empty. A null [base] is the empty file. */
internal class PatchDecoder(
    private val lanes: List<DataInputStream>,
    private val base: RandomAccessFile?,
    private val output: RandomAccessFile,
    private val size: Long,
) {
    private val control = lanes[0]
    private val block = ByteArray(minOf(size, MAX_BLOCK.toLong()).toInt())
    private val planes = PatchPlanes(lanes, block.size)
    private val baseSize = base?.length() ?: 0
    private val digest = MessageDigest.getInstance("SHA-256")
    private val shifts = LongArray(2) // from a block to its source: in the base, in the output
    private val places = LongArray(2) // of a stamp: its first place, its later places
    private var written = 0L
    private var stamps = 0L

    /** Returns the output's SHA-256, or null if stamps went back and changed it, so that it has to be read again. */
    fun run(): String? {
        var blocksLeft = 64 + size / 8
        while (written < size) {
            if (blocksLeft-- == 0L) damaged("it has too many blocks")
            nextBlock()
        }
        if (lanes.any { it.read() >= 0 }) damaged("it goes on past its declared length")
        return if (stamps == 0L) digest.digest().hexDigits() else null
    }

    private fun nextBlock() {
        val flags = control.readUnsignedByte()
        val declared = control.readNumber()
        val width = flags % STAMPED / 4
        if (declared > size - written) damaged("it would write past its declared length")
        val validWidth = width and (width - 1) == 0 // of 0 to 15, that leaves 0, 1, 2, 4 and 8
        if (flags >= 2 * STAMPED || !validWidth || declared !in 1..MAX_BLOCK || declared % maxOf(width, 1) != 0L) {
            damaged("a block is not valid")
        }
        val length = declared.toInt()
        readSource(flags % 4, length)
        if (width > 0) planes.addTo(block, length, width)
        output.seek(written)
        output.write(block, 0, length)
        if (flags and STAMPED != 0) stamp(length)
        if (stamps == 0L) digest.update(block, 0, length)
        written += length
    }

    private fun readSource(source: Int, length: Int) {
        if (source == ZEROS) return block.fill(0, 0, length)
        val register = if (source == BASE) 0 else 1
        shifts[register] += control.readSigned()
        val start = written + shifts[register]
        val file = if (source == BASE) base else output
        val available = if (source == BASE) baseSize else written
        if (file == null || start !in 0..available - length) damaged("a block reads outside its source")
        file.seek(start)
        file.readFully(block, 0, length)
        if (source == SWAPPED) {
            for (i in 0 until length) block[i] = block[i].toInt().let { (it shl 4) or (it shr 4 and 15) }.toByte()
        }
    }

    private fun stamp(length: Int) {
        val count = control.readNumber()
        stamps += count
        if (stamps * HEX_DIGEST > written) damaged("it has too many stamps")
        val key = MessageDigest.getInstance("SHA-256").apply { update(block, 0, length) }.digest()
        val text = key.hexDigits().toByteArray()
        for (index in 0 until count) {
            val register = if (index == 0L) 0 else 1
            places[register] += control.readSigned()
            if (places[register] !in 0..written - HEX_DIGEST) damaged("a stamp lies outside the earlier output")
            output.seek(places[register])
            output.write(text)
        }
    }
}
