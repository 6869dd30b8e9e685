package dev.shrinkship.local

import dev.shrinkship.ShrinkshipException
import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.Manifest
import dev.shrinkship.protocol.SignedVariant
import dev.shrinkship.protocol.manifestIn
import dev.shrinkship.rules.ModelSet
import dev.shrinkship.rules.State
import dev.shrinkship.rules.checkManifest
import dev.shrinkship.rules.whyNotTry
import dev.shrinkship.rules.whyUnfit
import dev.shrinkship.unlessRefused
import java.io.File
import java.io.IOException

// Which of the sets that a device holds it could run now, and why not the others. Loads no model.

/** A set whose files are all there, and match their hashes. */
internal class Installed(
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
internal fun installedSets(context: ModelContext, state: State, reasons: MutableMap<String, String>) = sequence {
    val leaving = state.waivesConsent(context.contract)
    val later = ArrayList<Installed>()
    for (held in state.runOrder(context.contract, bundledSets(context, reasons))) {
        val found = inspect(context, state, held, reasons, heedBlocks = true) ?: continue
        when {
            leaving && (held == state.active || state.needsConsent(found.variant)) -> later += found
            held != state.active && state.needsConsent(found.variant) ->
                reasons[held.label] = "needs the app's consent to the embedding space ${found.variant.space}"
            else -> yield(found)
        }
    }
    yieldAll(later)
}

internal fun installedToRetry(context: ModelContext, state: State): Sequence<Installed> =
    state.crashRetries(context.contract, context.now()).asSequence()
        .mapNotNull { inspect(context, state, it, HashMap(), heedBlocks = false) }

private fun inspect(
    context: ModelContext,
    state: State,
    held: ModelSet,
    reasons: MutableMap<String, String>,
    heedBlocks: Boolean,
): Installed? {
    fun passedOver(reason: String): Installed? {
        reasons[held.label] = reason
        return null
    }
    val cache = context.cache
    val manifest = unlessRefused {
        manifestIn(cache.signedManifest(held.manifest)).also {
            checkManifest(it, context.model, context.contract, held.release)
        }
    }
    val variant = manifest?.variants?.singleOrNull { it.name == held.variant }
        ?: return passedOver("has a damaged or missing manifest")
    val profile = context.profileFor(variant)
    val reason =
        if (heedBlocks) whyNotTry(state, manifest, variant, profile, context.now())
        else whyUnfit(manifest, variant, profile)
    if (reason != null) return passedOver(reason)
    val found = try {
        (manifest.assets.values + variant.file).associateWith {
            cache.find(it.sha256) ?: return passedOver("has a damaged or missing file")
        }
    } catch (error: IOException) {
        return passedOver("cannot be unpacked: ${error.message}")
    }
    val assets = manifest.assets.mapValues { found.getValue(it.value) }
    return Installed(held, manifest, variant, found.getValue(variant.file), assets)
}

/** The variants that the app ships, best metric first. The app's own signature vouches for them. */
internal fun bundledSets(context: ModelContext, reasons: MutableMap<String, String>): List<ModelSet> {
    val bundle = context.cache.bundle ?: return emptyList()
    return try {
        val signed = bundle.signedManifest()
        val manifest = manifestIn(signed)
        checkManifest(manifest, context.model, context.contract, manifest.release)
        manifest.variants
            .filter { it.file.sha256 in bundle.names }
            .sortedByDescending { it.metric }
            .map { ModelSet(context.contract, manifest.release, it.name, Blob.of(signed), bundled = true) }
    } catch (error: Exception) {
        if (error !is IOException && error !is ShrinkshipException) throw error
        reasons["the bundled release"] = "cannot be used: ${error.message}"
        emptyList()
    }
}
