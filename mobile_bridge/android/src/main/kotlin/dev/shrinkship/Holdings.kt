package dev.shrinkship

import java.io.File
import java.io.IOException

// Which of the sets that a device holds it could run now, and why not the others. Loads no model.

/** A set whose files are all there, and match their hashes. */
internal class Holding(
    val set: ModelSet,
    val manifest: Manifest,
    val variant: SignedVariant,
    val file: File,
    val assets: Map<String, File>,
)

/** The runnable sets, best first, each checked only when it is reached. The others go into [reasons]. */
internal fun holdings(settings: Settings, state: State, reasons: MutableMap<String, String>): Sequence<Holding> {
    val bundle = settings.cache.bundle?.let { readBundle(settings, it, reasons) }
    val known = if (bundle == null) state else state.afterManifest(bundle.first)
    return known.lineup(settings.contract, bundle?.second.orEmpty()).asSequence().mapNotNull { held ->
        inspect(settings, known, held, reasons)
    }
}

private fun inspect(settings: Settings, state: State, held: ModelSet, reasons: MutableMap<String, String>): Holding? {
    fun passedOver(reason: String): Holding? {
        reasons[held.label] = reason
        return null
    }
    val cache = settings.cache
    val manifest = unlessRefused {
        manifestIn(cache.signedManifest(held.manifest)).also {
            checkManifest(it, settings.model, settings.contract, held.release)
        }
    }
    val variant = manifest?.variants?.singleOrNull { it.name == held.variant }
        ?: return passedOver("has a damaged or missing manifest")
    objection(state, manifest, variant, settings.profileFor(variant), settings.now())?.let { return passedOver(it) }
    if (state.needsConsent(variant)) {
        return passedOver("needs the app's consent to the embedding space ${variant.space}")
    }
    val found = try {
        (manifest.assets.values + variant.file).associateWith {
            cache.find(it.sha256) ?: return passedOver("has a damaged or missing file")
        }
    } catch (error: IOException) {
        return passedOver("cannot be unpacked: ${error.message}")
    }
    val assets = manifest.assets.mapValues { found.getValue(it.value) }
    return Holding(held, manifest, variant, found.getValue(variant.file), assets)
}

/** The variants that the app ships, best metric first. The app's own signature vouches for them. */
private fun readBundle(
    settings: Settings,
    bundle: BundledRelease,
    reasons: MutableMap<String, String>,
): Pair<Manifest, List<ModelSet>>? = try {
    val signed = bundle.signedManifest()
    val manifest = manifestIn(signed)
    checkManifest(manifest, settings.model, settings.contract, manifest.release)
    manifest to manifest.variants
        .filter { it.file.sha256 in bundle.names }
        .sortedByDescending { it.metric }
        .map { ModelSet(settings.contract, manifest.release, it.name, Blob.of(signed), bundled = true) }
} catch (error: Exception) {
    if (error !is IOException && error !is ShrinkshipException) throw error
    reasons["the bundled release"] = "cannot be used: ${error.message}"
    null
}
