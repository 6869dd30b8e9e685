package dev.shrinkship.patch

import java.io.DataInputStream
import java.nio.ByteBuffer
import java.nio.ByteOrder

private const val FILL = 0
private const val RAW = 1
private const val PACKED = 2
private const val SPARSE = 3
private const val LONG_GAP = 255

/** Reads a block's byte planes from the lanes, and adds them to it. */
internal class PatchPlanes(private val lanes: List<DataInputStream>, largestBlock: Int) {
    private val control = lanes[0]
    private val planes = ByteArray(largestBlock) // one after another
    private val gaps = ByteArray(largestBlock)
    private val marked = ByteArray(largestBlock)
    private val packed = ByteArray(largestBlock / 2 + 1)
    private val words = IntArray(largestBlock / 4)
    private val table = ByteArray(256 * 8)

    fun addTo(block: ByteArray, length: Int, width: Int) {
        val count = length / width
        repeat(width) { read(planes, it * count, count, nested = false) }
        when (width) {
            1 -> addBytes(block, count)
            4 -> addInts(block, count)
            else -> addWords(block, count, width)
        }
    }

    // int8 and fp32 weights are nearly all of a model, so each has its own fast loop.
    private fun addBytes(block: ByteArray, count: Int) {
        val planes = planes
        for (i in 0 until count) block[i] = (block[i] + planes[i]).toByte()
    }

    private fun addInts(block: ByteArray, count: Int) {
        val planes = planes
        val words = words
        val view = ByteBuffer.wrap(block).order(ByteOrder.LITTLE_ENDIAN)
        view.asIntBuffer().get(words, 0, count)
        for (i in 0 until count) {
            words[i] += planes[i] + (planes[count + i].toInt() shl 8) +
                (planes[2 * count + i].toInt() shl 16) + (planes[3 * count + i].toInt() shl 24)
        }
        view.asIntBuffer().put(words, 0, count)
    }

    private fun addWords(block: ByteArray, count: Int, width: Int) {
        var at = 0
        for (i in 0 until count) {
            var carry = 0
            for (plane in 0 until width) {
                carry = (carry shr 8) + (block[at].toInt() and 0xFF) + planes[plane * count + i]
                block[at++] = carry.toByte()
            }
        }
    }

    private fun read(into: ByteArray, start: Int, count: Int, nested: Boolean) {
        val first = control.readUnsignedByte()
        val lane = first / 4
        val coding = first % 4
        when {
            coding == FILL && lane == 0 -> into.fill(control.readByte(), start, start + count)
            coding == FILL || lane !in 1 until lanes.size || (nested && coding == SPARSE) ->
                damaged("a plane is not valid")
            coding == RAW -> lanes[lane].readFully(into, start, count)
            coding == PACKED -> unpack(lanes[lane], into, start, count)
            else -> scatter(lanes[lane], into, start, count)
        }
    }

    private fun unpack(lane: DataInputStream, into: ByteArray, start: Int, count: Int) {
        val radix = control.readUnsignedByte()
        if (radix !in 2..16) damaged("an alphabet has $radix values")
        val alphabet = ByteArray(radix).also(control::readFully)
        val digits = when (radix) {
            2 -> 8
            3 -> 5
            4 -> 4
            5, 6 -> 3
            else -> 2
        }
        for (byte in 0..255) {
            var rest = byte
            for (digit in 0 until digits) {
                table[byte * 8 + digit] = alphabet[rest % radix]
                rest /= radix
            }
        }
        val bytes = (count + digits - 1) / digits
        lane.readFully(packed, 0, bytes)
        var at = start
        for (i in 0 until bytes) {
            val row = (packed[i].toInt() and 0xFF) * 8
            for (digit in 0 until minOf(digits, start + count - at)) into[at++] = table[row + digit]
        }
    }

    private fun scatter(lane: DataInputStream, into: ByteArray, start: Int, count: Int) {
        into.fill(control.readByte(), start, start + count)
        val declared = control.readNumber()
        if (declared !in 1..count) damaged("a sparse plane has a wrong number of gaps")
        val gapCount = declared.toInt()
        lane.readFully(gaps, 0, gapCount)
        var marks = 0
        var skipped = 0
        for (i in 0 until gapCount) {
            val gap = gaps[i].toInt() and 0xFF
            skipped += gap
            if (gap != LONG_GAP) marks++
        }
        if (skipped + marks > count) damaged("a sparse plane runs past its block")
        read(marked, 0, marks, nested = true)
        var at = start
        var next = 0
        for (i in 0 until gapCount) {
            val gap = gaps[i].toInt() and 0xFF
            at += gap
            if (gap != LONG_GAP) into[at++] = marked[next++]
        }
    }
}
