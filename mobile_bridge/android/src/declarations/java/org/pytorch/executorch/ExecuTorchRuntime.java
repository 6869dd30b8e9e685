package org.pytorch.executorch;

public final class ExecuTorchRuntime {
    public static native String[] getRegisteredBackends();
}
