package dev.shrinkship.update

import dev.shrinkship.local.Installed
import dev.shrinkship.local.ModelContext
import dev.shrinkship.local.NoRoomException
import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.Choice
import dev.shrinkship.protocol.Manifest
import dev.shrinkship.protocol.OfferedRelease
import dev.shrinkship.protocol.Profile
import dev.shrinkship.protocol.SignedVariant
import dev.shrinkship.protocol.keyHash
import dev.shrinkship.protocol.manifestIn
import dev.shrinkship.protocol.verify
import dev.shrinkship.rules.ModelSet
import dev.shrinkship.rules.State
import dev.shrinkship.rules.afterDownload
import dev.shrinkship.rules.afterKeyRemoval
import dev.shrinkship.rules.checkManifest
import dev.shrinkship.rules.withoutPrevious
import dev.shrinkship.unlessRefused
import java.io.File

/** A variant that the device could install. */
internal class Option(
    val offered: OfferedRelease,
    val manifest: Manifest,
    val choice: Choice,
    val variant: SignedVariant,
)

/**
 * An update's work on the cache: verifies a manifest, makes room for a variant's files, and makes it the pending set.
 * The caller holds the cache's `updating` lock.
 */
internal class Installer(
    private val context: ModelContext,
    private val downloader: Downloader,
    private val profile: Profile,
) {
    private val cache = context.cache
    private val signed = HashMap<Blob, ByteArray>()

    fun verified(offered: OfferedRelease): Manifest {
        val bytes = downloader.manifest(offered).also { signed[offered.manifest] = it }
        val manifest = verify(bytes, context.config.trustedKeys)
        val minRelease = cache.state().minRelease(context.contract)
        checkManifest(manifest, context.model, context.contract, offered.release, minRelease)
        return manifest
    }

    fun makePending(option: Option, running: Installed?): ModelSet = with(option) {
        val cost = fetch(listOf(variant.file) + manifest.assets.values, offered, running?.set)
        cache.put(offered.manifest, signed.getValue(offered.manifest).inputStream())
        // Only the signatures differ, and a failed trial would block the file that runs.
        val same = running?.takeIf { it.set.release == offered.release && it.variant.file == variant.file }?.set
        val new = ModelSet(context.contract, offered.release, variant.name, offered.manifest, choice.steppedDown)
            .copy(downloadedBytes = cost, passedOn = same?.passedOn.orEmpty(), p95Ms = same?.p95Ms ?: 0.0)
        cache.edit { it.afterDownload(new, profile, context.now()) }
        new
    }

    fun deleteUnneeded(running: ModelSet?) =
        cache.editing { allBut(cache.state().setsToKeep(), running).forEach(File::delete) }

    /** Short of room, deletes leftovers, then failed sets, then the previous set: the least that makes enough. */
    private fun fetch(files: List<Blob>, offered: OfferedRelease, running: ModelSet?): Long = try {
        downloader.fetch(files, offered.patches)
    } catch (error: NoRoomException) {
        cache.editing {
            val whole = cache.state()
            val reduced = whole.withoutPrevious()
            val (state, kept) = listOf(whole to whole.setsToKeep(), whole to whole.sets, reduced to reduced.sets)
                .find { allBut(it.second, running).sumOf(File::length) >= error.missing } ?: throw error
            allBut(kept, running).forEach(File::delete) // first: a full disk has no room for a state file either
            cache.save(state)
        }
        downloader.fetch(files, offered.patches)
    }

    /** The files that none of these needs. The caller holds the cache's `editing` lock. */
    private fun allBut(sets: List<ModelSet>, running: ModelSet?): List<File> =
        cache.allBut(cache.filesOf(sets + listOfNotNull(running)) + downloader.staged, downloader.unfinished)
}

/** Notes the keys that the app trusts. If it has dropped one, judges the held sets again. */
internal fun withTrustedKeys(context: ModelContext, state: State): State {
    val trusted = context.config.trustedKeys
    val keys = trusted.map(::keyHash).sorted()
    if (keys.containsAll(state.keys)) return state.copy(keys = keys)
    val stillSigned = state.sets.mapNotNull { held ->
        val signed = context.cache.signedManifest(held.manifest)
        unlessRefused { held.manifest.sha256 to if (held.bundled) manifestIn(signed) else verify(signed, trusted) }
    }
    return state.afterKeyRemoval(stillSigned.toMap()).copy(keys = keys)
}
