package org.pytorch.executorch;

public class Module {
    public static final int LOAD_MODE_MMAP = 1;

    public static native Module load(String path, int mode, int threads);

    public native void loadMethod(String name);

    public native EValue[] forward(EValue... inputs);

    public native void destroy();
}
