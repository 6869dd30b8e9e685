package org.pytorch.executorch;

public final class EValue {
    public static native EValue from(Tensor tensor);

    public native Tensor toTensor();
}
