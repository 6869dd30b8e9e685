package dev.shrinkship

import java.nio.ByteBuffer
import java.nio.ByteOrder
import kotlin.math.abs
import kotlin.math.withSign

/**
 * The type of a tensor's values. It prints as a contract spells it, such as `float32`.
 *
 * @property bytes The size of one value.
 */
public enum class DType(public val bytes: Int) {
    /** An IEEE 754 single-precision number. */
    FLOAT32(4),

    /** An IEEE 754 half-precision number. */
    FLOAT16(2),

    /** A signed 64-bit integer. */
    INT64(8),

    /** A signed 32-bit integer. */
    INT32(4),

    /** A signed 16-bit integer. */
    INT16(2),

    /** A signed byte. */
    INT8(1),

    /** An unsigned byte. */
    UINT8(1),

    /** A byte that is 1 for true and 0 for false. */
    BOOL(1),
    ;

    internal val isFloat: Boolean get() = this == FLOAT32 || this == FLOAT16
    internal val isInteger: Boolean get() = !isFloat && this != BOOL

    override fun toString(): String = name.lowercase()
}

/**
 * An input or output of a model, with its values in row-major order. [Tensor.of] makes one.
 * It never changes: it copies what it is made from, and hands out copies. Equal tensors have the same type, shape and
 * bytes.
 *
 * @property dtype The type of the values.
 * @property shape The size of each dimension. A scalar's is empty.
 */
public class Tensor private constructor(
    public val dtype: DType,
    public val shape: List<Int>,
    private val data: ByteBuffer,
) {
    /** The number of values. */
    public val size: Int get() = data.capacity() / dtype.bytes

    /**
     * One value. True is 1, and an int64 above 2^53 is exact only in [toLongArray].
     *
     * @param index the place in row-major order
     * @throws IndexOutOfBoundsException if it is negative, or not below [size]
     */
    public operator fun get(index: Int): Double {
        if (index !in 0 until size) throw IndexOutOfBoundsException("$this has no value $index")
        return when (dtype) {
            DType.FLOAT32 -> data.getFloat(index * 4).toDouble()
            DType.FLOAT16 -> fromHalf(data.getShort(index * 2).toInt())
            DType.INT64 -> data.getLong(index * 8).toDouble()
            DType.INT32 -> data.getInt(index * 4).toDouble()
            DType.INT16 -> data.getShort(index * 2).toDouble()
            DType.INT8 -> data.get(index).toDouble()
            DType.UINT8, DType.BOOL -> (data.get(index).toInt() and 0xFF).toDouble()
        }
    }

    /** A copy of the values as floats, for a tensor of any type. */
    public fun toFloatArray(): FloatArray =
        if (dtype == DType.FLOAT32) {
            FloatArray(size).also { toByteBuffer().asFloatBuffer().get(it) }
        } else {
            FloatArray(size) { get(it).toFloat() }
        }

    /**
     * A copy of the values of an integer or bool tensor.
     *
     * @throws InputException if the tensor has a float type
     */
    public fun toLongArray(): LongArray {
        if (dtype.isFloat) throw InputException("a $dtype tensor holds no integers: use toFloatArray")
        return LongArray(size) { if (dtype == DType.INT64) data.getLong(it * 8) else get(it).toLong() }
    }

    /** A read-only, little-endian view of the values. */
    public fun toByteBuffer(): ByteBuffer = data.asReadOnlyBuffer().order(ByteOrder.LITTLE_ENDIAN)

    /** The same values as another type. Integers that do not fit wrap around. */
    internal fun cast(dtype: DType): Tensor = if (dtype == this.dtype) this else generate(dtype, shape) { get(it) }

    override fun equals(other: Any?): Boolean =
        other is Tensor && dtype == other.dtype && shape == other.shape && data == other.data

    override fun hashCode(): Int = 31 * shape.hashCode() + data.hashCode()

    override fun toString(): String = "$dtype$shape"

    /** The ways to make a tensor. */
    public companion object {
        /**
         * A float32 tensor, as in `Tensor.of(pixels, 1, 3, 224, 224)`.
         *
         * @param values the values, in row-major order
         * @param shape the size of each dimension; with none, the tensor is a scalar
         * @throws InputException if the shape has a negative size, is over 2 GiB, or does not match the values
         */
        @JvmStatic
        public fun of(values: FloatArray, vararg shape: Int): Tensor =
            filled(DType.FLOAT32, shape.toList(), values.size * 4L) { it.asFloatBuffer().put(values) }

        /**
         * An int64 tensor.
         *
         * @param values the values, in row-major order
         * @param shape the size of each dimension; with none, the tensor is a scalar
         * @throws InputException if the shape has a negative size, is over 2 GiB, or does not match the values
         */
        @JvmStatic
        public fun of(values: LongArray, vararg shape: Int): Tensor =
            filled(DType.INT64, shape.toList(), values.size * 8L) { it.asLongBuffer().put(values) }

        /**
         * An int32 tensor.
         *
         * @param values the values, in row-major order
         * @param shape the size of each dimension; with none, the tensor is a scalar
         * @throws InputException if the shape has a negative size, is over 2 GiB, or does not match the values
         */
        @JvmStatic
        public fun of(values: IntArray, vararg shape: Int): Tensor =
            filled(DType.INT32, shape.toList(), values.size * 4L) { it.asIntBuffer().put(values) }

        /**
         * A bool tensor.
         *
         * @param values the values, in row-major order
         * @param shape the size of each dimension; with none, the tensor is a scalar
         * @throws InputException if the shape has a negative size, is over 2 GiB, or does not match the values
         */
        @JvmStatic
        public fun of(values: BooleanArray, vararg shape: Int): Tensor =
            of(DType.BOOL, ByteBuffer.wrap(ByteArray(values.size) { if (values[it]) 1 else 0 }), *shape)

        /**
         * A tensor of any type, from a buffer's remaining bytes. The buffer's position stays.
         *
         * @param dtype the type of the values
         * @param bytes the values in row-major order, little-endian whatever the buffer's order says
         * @param shape the size of each dimension; with none, the tensor is a scalar
         * @throws InputException if the shape has a negative size, is over 2 GiB, or does not match the values
         */
        @JvmStatic
        public fun of(dtype: DType, bytes: ByteBuffer, vararg shape: Int): Tensor =
            filled(dtype, shape.toList(), bytes.remaining().toLong()) { it.put(bytes.duplicate()) }

        /** A tensor whose value at each place is [value] of it, rounded to a float type or cut to an integer one. */
        internal fun generate(dtype: DType, shape: List<Int>, value: (Int) -> Double): Tensor =
            filled(dtype, shape) { data ->
                repeat(data.capacity() / dtype.bytes) {
                    val each = value(it)
                    when (dtype) {
                        DType.FLOAT32 -> data.putFloat(each.toFloat())
                        DType.FLOAT16 -> data.putShort(toHalf(each))
                        DType.INT64 -> data.putLong(each.toLong())
                        DType.INT32 -> data.putInt(each.toLong().toInt())
                        DType.INT16 -> data.putShort(each.toLong().toShort())
                        DType.INT8, DType.UINT8 -> data.put(each.toLong().toByte())
                        DType.BOOL -> data.put(if (each != 0.0) 1 else 0)
                    }
                }
            }

        /** [fill] writes the values to an empty buffer. [given] is how many bytes it has, if that needs checking. */
        internal fun filled(dtype: DType, shape: List<Int>, given: Long? = null, fill: (ByteBuffer) -> Unit): Tensor {
            val bytes = shape.fold(dtype.bytes.toDouble()) { product, size -> product * size }
            if (shape.any { it < 0 } || !(bytes <= Int.MAX_VALUE)) {
                throw InputException("$dtype$shape is no shape for a tensor, which holds from 0 bytes to 2 GiB")
            }
            if (given != null && given != bytes.toLong()) {
                val got = if (given % dtype.bytes == 0L) "${given / dtype.bytes}" else "$given bytes"
                throw InputException("$dtype$shape takes ${bytes.toLong() / dtype.bytes} value(s), and got $got")
            }
            val data = ByteBuffer.allocate(bytes.toInt()).order(ByteOrder.LITTLE_ENDIAN)
            fill(data.duplicate().order(ByteOrder.LITTLE_ENDIAN))
            return Tensor(dtype, shape, data)
        }
    }
}

// android.util.Half needs API 26.
private fun fromHalf(bits: Int): Double {
    val exponent = bits shr 10 and 31
    val fraction = bits and 1023
    val size = when (exponent) {
        0 -> Math.scalb(fraction.toDouble(), -24)
        31 -> if (fraction == 0) Double.POSITIVE_INFINITY else Double.NaN
        else -> Math.scalb(1024.0 + fraction, exponent - 25)
    }
    return size.withSign(bits)
}

private fun toHalf(value: Double): Short {
    if (value.isNaN()) return 0x7E00
    val exponent = Math.getExponent(value).coerceIn(-14, 16)
    // The leading one of a normal number, and any carry from rounding, run over into the exponent's bits.
    val bits = minOf((exponent + 14) * 1024 + Math.rint(Math.scalb(abs(value), 10 - exponent)), 0x7C00.toDouble())
    return (bits.toInt() or if (value.toRawBits() < 0) 0x8000 else 0).toShort()
}
