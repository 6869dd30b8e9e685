package dev.shrinkship

import java.nio.ByteBuffer
import java.nio.ByteOrder
import kotlin.test.Test
import kotlin.test.assertContentEquals
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertTrue

class TensorTest {
    private fun numpy(name: String) =
        ByteBuffer.wrap(Outside.engineFiles.resolve(name).readBytes()).order(ByteOrder.LITTLE_ENDIAN)

    @Test
    fun `nothing that the caller holds can change a tensor`() {
        val values = floatArrayOf(1f, 2f)
        val tensor = Tensor.of(values, 1, 2)
        values[0] = 9f
        tensor.toFloatArray()[1] = 9f
        assertTrue(tensor.toByteBuffer().isReadOnly)
        assertEquals(Tensor.of(floatArrayOf(1f, 2f), 1, 2), tensor)
    }

    @Test
    fun `values that do not fill the shape are refused by name`() {
        val error = assertFailsWith<InputException> { Tensor.of(FloatArray(5), 2, 3) }
        assertEquals("float32[2, 3] takes 6 value(s), and got 5", error.message)
        assertFailsWith<InputException> { Tensor.of(FloatArray(1), -1, -1) }
        assertFailsWith<InputException> { Tensor.of(FloatArray(0), 65_536, 65_536) }
        assertFailsWith<InputException> { Tensor.of(DType.INT32, ByteBuffer.allocate(5), 1) }
    }

    @Test
    fun `a buffer gives its remaining bytes, and stays where it was`() {
        val bytes = ByteBuffer.wrap(byteArrayOf(7, -1, 1)).apply { get() }
        assertContentEquals(longArrayOf(255, 1), Tensor.of(DType.UINT8, bytes, 2).toLongArray())
        assertContentEquals(longArrayOf(-1, 1), Tensor.of(DType.INT8, bytes, 2).toLongArray())
        assertEquals(511.0, Tensor.of(DType.INT16, bytes)[0])
    }

    @Test
    fun `large integers stay exact, and floats are not cut to integers`() {
        val values = longArrayOf(Long.MAX_VALUE, Long.MIN_VALUE + 1)
        assertContentEquals(values, Tensor.of(values, 2).toLongArray())
        assertFailsWith<InputException> { Tensor.of(floatArrayOf(0.5f)).toLongArray() }
    }

    @Test
    fun `float16 rounds and widens as in NumPy`() {
        val doubles = numpy("doubles").asDoubleBuffer()
        val halves = Tensor.generate(DType.FLOAT16, listOf(doubles.capacity()), doubles::get)
        assertEquals(numpy("halves"), halves.toByteBuffer())
        assertEquals(numpy("widened"), halves.cast(DType.FLOAT32).toByteBuffer())
        assertTrue(Tensor.of(floatArrayOf(Float.NaN)).cast(DType.FLOAT16)[0].isNaN())
    }
}
