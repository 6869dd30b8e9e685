package dev.shrinkship.protocol

import android.util.Base64
import dev.shrinkship.FormatException
import java.io.ByteArrayOutputStream
import java.util.zip.DataFormatException
import java.util.zip.Inflater

// A signed manifest as it travels. docs/reference/protocol.md has the format. No I/O.

/** The envelope, which has [size] bytes. [held] is the one that it was packed against, or is empty. */
internal fun unpack(packed: ByteArray, held: ByteArray, size: Int): ByteArray {
    val text = ByteArray(size + 3)
    val inflater = Inflater()
    var length = 0
    try {
        inflater.setInput(packed)
        length += inflater.inflate(text)
        if (inflater.needsDictionary() && held.isNotEmpty()) {
            inflater.setDictionary(held + payloadIn(held))
            length += inflater.inflate(text)
        }
        if (!inflater.finished() || length > size + 2) throw FormatException("the packed manifest has a wrong length")
    } catch (error: DataFormatException) {
        throw FormatException("the packed manifest is damaged", error)
    } catch (error: IllegalArgumentException) {
        throw FormatException("the manifest was packed against another one", error)
    } finally {
        inflater.end()
    }
    val zeros = (0 until length).asSequence().filter { text[it].toInt() == 0 }.take(3).toList()
    if (zeros.size != 2) throw FormatException("the packed manifest does not have three parts")
    val (start, end) = zeros
    return ByteArrayOutputStream(size).apply {
        write(text, 0, start)
        write(Base64.encode(text, start + 1, end - start - 1, Base64.NO_WRAP))
        write(text, end + 1, length - end - 1)
    }.toByteArray()
}
