package dev.shrinkship.local

import dev.shrinkship.ShrinkshipException
import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.Manifest
import dev.shrinkship.protocol.SignedVariant
import dev.shrinkship.protocol.manifestIn
import dev.shrinkship.rules.ModelSet
import dev.shrinkship.rules.State
import dev.shrinkship.rules.checkManifest
import dev.shrinkship.rules.misfit
import dev.shrinkship.rules.objection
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

/**
 * The runnable sets, best first, each checked only when it is reached. The others go into [reasons].
 * A withdrawal does not wait for consent: a set that would void the templates comes before a withdrawn one.
 */
internal fun holdings(settings: Settings, state: State, reasons: MutableMap<String, String>) = sequence {
    val leaving = state.waivesConsent(settings.contract)
    val later = ArrayList<Holding>()
    for (held in state.lineup(settings.contract, bundledSets(settings, reasons))) {
        val found = inspect(settings, state, held, reasons, heedBlocks = true) ?: continue
        when {
            leaving && (held == state.active || state.needsConsent(found.variant)) -> later += found
            held != state.active && state.needsConsent(found.variant) ->
                reasons[held.label] = "needs the app's consent to the embedding space ${found.variant.space}"
            else -> yield(found)
        }
    }
    yieldAll(later)
}

internal fun heldAsLastResort(settings: Settings, state: State): Sequence<Holding> =
    state.lastResorts(settings.contract, settings.now()).asSequence()
        .mapNotNull { inspect(settings, state, it, HashMap(), heedBlocks = false) }

private fun inspect(
    settings: Settings,
    state: State,
    held: ModelSet,
    reasons: MutableMap<String, String>,
    heedBlocks: Boolean,
): Holding? {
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
    val profile = settings.profileFor(variant)
    val objection =
        if (heedBlocks) objection(state, manifest, variant, profile, settings.now())
        else misfit(manifest, variant, profile)
    if (objection != null) return passedOver(objection)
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
internal fun bundledSets(settings: Settings, reasons: MutableMap<String, String>): List<ModelSet> {
    val bundle = settings.cache.bundle ?: return emptyList()
    return try {
        val signed = bundle.signedManifest()
        val manifest = manifestIn(signed)
        checkManifest(manifest, settings.model, settings.contract, manifest.release)
        manifest.variants
            .filter { it.file.sha256 in bundle.names }
            .sortedByDescending { it.metric }
            .map { ModelSet(settings.contract, manifest.release, it.name, Blob.of(signed), bundled = true) }
    } catch (error: Exception) {
        if (error !is IOException && error !is ShrinkshipException) throw error
        reasons["the bundled release"] = "cannot be used: ${error.message}"
        emptyList()
    }
}
