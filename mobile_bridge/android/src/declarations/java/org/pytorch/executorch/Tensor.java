package org.pytorch.executorch;

import java.nio.ByteBuffer;
import java.nio.FloatBuffer;
import java.nio.IntBuffer;
import java.nio.LongBuffer;
import java.nio.ShortBuffer;

public abstract class Tensor {
    public static native Tensor fromBlobUnsigned(ByteBuffer values, long[] shape);

    public static native Tensor fromBlob(ByteBuffer values, long[] shape);

    public static native Tensor fromBlob(ShortBuffer values, long[] shape);

    public static native Tensor fromBlob(IntBuffer values, long[] shape);

    public static native Tensor fromBlob(LongBuffer values, long[] shape);

    public static native Tensor fromBlob(FloatBuffer values, long[] shape);

    public native long[] shape();

    public abstract DType dtype();

    public native byte[] getDataAsUnsignedByteArray();

    public native byte[] getDataAsByteArray();

    public native short[] getDataAsShortArray();

    public native int[] getDataAsIntArray();

    public native long[] getDataAsLongArray();

    public native float[] getDataAsFloatArray();
}
