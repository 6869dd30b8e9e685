package dev.shrinkship.patch

import java.io.InputStream
import java.io.RandomAccessFile
import java.util.zip.DataFormatException
import java.util.zip.Inflater

/** One DEFLATE stream, which fills a range of the patch file. */
internal class PatchLane(private val patch: RandomAccessFile, private var position: Long, private val end: Long) :
    InputStream() {
    private val inflater = Inflater(true)
    private val compressed = ByteArray(minOf(1L shl 15, end - position).toInt())

    override fun read(): Int = ByteArray(1).let { if (read(it, 0, 1) < 0) -1 else it[0].toInt() and 0xFF }

    override fun read(into: ByteArray, offset: Int, length: Int): Int {
        if (length == 0) return 0
        while (!inflater.finished()) {
            val count = try {
                inflater.inflate(into, offset, length)
            } catch (_: DataFormatException) {
                damaged("a lane is not valid DEFLATE")
            }
            if (count > 0) return count
            if (!inflater.finished() && inflater.needsInput()) refill()
        }
        if (inflater.remaining > 0 || position < end) damaged("a lane has bytes after its end")
        return -1
    }

    private fun refill() {
        val count = minOf(compressed.size.toLong(), end - position).toInt()
        if (count == 0) damaged("it ends early")
        patch.seek(position)
        patch.readFully(compressed, 0, count)
        position += count
        inflater.setInput(compressed, 0, count)
    }

    override fun close() {
        inflater.end()
    }
}
