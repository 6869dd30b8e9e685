package dev.shrinkship.protocol

// The table of inference runtimes. `conformance/runtimes.json` holds it to its Python twin.
// To add a runtime, add its row here, its engine and its row of ENGINES in `runtimes/`, and its ProGuard rules.

internal const val EXECUTORCH = "executorch"
internal const val ONNXRUNTIME = "onnxruntime"

/** The [abis] that a runtime is built for. */
internal class RuntimeSpec(val abis: List<String>)

internal val RUNTIMES = mapOf(
    EXECUTORCH to RuntimeSpec(listOf("arm64-v8a", "x86_64")),
    ONNXRUNTIME to RuntimeSpec(listOf("arm64-v8a", "x86_64", "armeabi-v7a", "x86")),
)
