# R8 reads this from the JAR. The bridge itself uses no reflection, and may be shrunk and renamed freely.

# An app may leave out either runtime.
-dontwarn ai.onnxruntime.**
-dontwarn org.pytorch.executorch.**

# Their native code finds classes and members by name. ONNX Runtime's own rules keep only its telemetry.
-keep class ai.onnxruntime.** { *; }
-keep class org.pytorch.executorch.** { *; }
-keep class com.facebook.jni.** { *; }

# These alone name a runtime's classes. Merged into their callers, a missing runtime could fail those too.
-keep,allowshrinking,allowobfuscation class dev.shrinkship.runtimes.OnnxEngine*, dev.shrinkship.runtimes.ExecuTorchEngine* { *; }
