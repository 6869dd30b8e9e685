package dev.shrinkship.update

import dev.shrinkship.DeferredException
import dev.shrinkship.DownloadProgress
import dev.shrinkship.FormatException
import dev.shrinkship.NetworkException
import dev.shrinkship.PatchException
import dev.shrinkship.ShrinkshipException
import dev.shrinkship.TrustException
import dev.shrinkship.hasHash
import dev.shrinkship.local.ModelContext
import dev.shrinkship.local.NoRoomException
import dev.shrinkship.orNull
import dev.shrinkship.patch.PATCH_FORMAT
import dev.shrinkship.patch.applyPatch
import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.MAX_MANIFEST_BYTES
import dev.shrinkship.protocol.Offer
import dev.shrinkship.protocol.OfferedRelease
import dev.shrinkship.protocol.Patch
import dev.shrinkship.protocol.unpack
import dev.shrinkship.protocol.verify
import dev.shrinkship.readJson
import dev.shrinkship.rules.Fetched
import dev.shrinkship.rules.cheapestChain
import dev.shrinkship.writeJson
import java.io.File
import java.io.IOException
import java.io.RandomAccessFile
import java.util.function.BooleanSupplier
import java.util.function.LongPredicate

internal const val CANCELLED = "the app cancelled the update"
private const val TRIES = 4

/** The callbacks that the app gave to `Model.update`. */
internal class Hooks(val allow: LongPredicate?, val progress: DownloadProgress?, private val cancel: BooleanSupplier?) {
    fun stopIfCancelled() {
        if (cancel?.asBoolean == true || Thread.currentThread().isInterrupted) throw DeferredException(CANCELLED)
    }
}

/**
 * Brings an offer's files into the cache. Nothing enters `files/` before its hash matches.
 *
 * All that [transport] has received by now is the check-in.
 */
internal class Downloader(
    private val context: ModelContext,
    private val transport: Transport,
    private val offer: Offer,
    private val offerUrl: String,
    private val hooks: Hooks,
) {
    private val cache = context.cache
    private val fetchedFile = cache.files.resolveSibling("fetched.json")
    private val checkInBytes = transport.received
    private var unreportedCheckIn = checkInBytes
    private var manifests = emptySet<String>()
    private var results = emptySet<String>()

    /** The bodies of this update's downloads as they travelled, with the check-in's if there were any. */
    var received = 0L
        private set
    var patched = false
        private set

    /** The patches of a fetch that was cut short. */
    var unfinished = emptySet<String>()
        private set

    /** The offer's manifests, and the results of a fetch that was cut short. */
    val staged get() = manifests + results

    /** The signed manifest, still to be verified. It is kept, so that an app that declines pays for it once. */
    fun manifest(offered: OfferedRelease): ByteArray {
        val file = offered.manifest
        manifests = manifests + file.sha256
        cache.signedManifest(file).let { if (it.isNotEmpty()) return it }
        if (file.size > MAX_MANIFEST_BYTES) {
            throw FormatException("the offered manifest has ${file.size} bytes, and the limit is $MAX_MANIFEST_BYTES")
        }
        val signed = packedManifest(file) ?: get(urlOf(file), file.size)
        if (Blob.of(signed) != file) throw TrustException("the downloaded manifest does not match its hash")
        verify(signed, context.config.trustedKeys) // the cache keeps none that is not trusted
        orNull { cache.put(file, signed.inputStream()) } // on a full disk, the installer makes room and stores it
        return signed
    }

    /** Gets the files that the cache lacks. Returns all that was downloaded since it last returned, in any update. */
    fun fetch(files: List<Blob>, patches: List<Patch>): Long {
        val known = patches.filter { it.format == PATCH_FORMAT.toLong() }
        val chains = plan(files, known)
        results = files.map { it.sha256 }.toSet()
        try {
            follow(chains)
        } catch (error: ShrinkshipException) {
            if (!fullDownloadMayHelp(error, chains)) throw error
            patched = false
            follow(plan(files, known.filter { it.isFull }))
        }
        for (file in files) {
            // A file that only the bundle has would vanish with the app's next version.
            val found = cache.find(file.sha256)
            if (found?.parentFile != cache.files) cache.put(file, found?.inputStream() ?: ByteArray(0).inputStream())
        }
        results = emptySet()
        val cost = fetched().reported
        if (cost == 0L) return 0
        writeJson(fetchedFile, Fetched().toJson())
        return cost + unreportedCheckIn.also { unreportedCheckIn = 0 }
    }

    /** Null if the server has none, as one of version 0.1.0 does not, or if it does not give the offered manifest. */
    private fun packedManifest(file: Blob): ByteArray? = try {
        val held = cache.state().sets.firstOrNull()?.let { cache.signedManifest(it.manifest) } ?: ByteArray(0)
        val url = "${onServer(file)}/packed/${Blob.of(held).sha256}"
        unpack(get(url, file.size), held, file.size.toInt()).takeIf { Blob.of(it) == file }
    } catch (error: ShrinkshipException) {
        // A CDN has the plain file while the server is away or busy.
        if (error is NetworkException && error.endsUpdate && urlOf(file) == onServer(file)) throw error
        null
    }

    private fun onServer(file: Blob) = "${context.config.server}/v1/files/${file.sha256}"

    private fun get(url: String, maxBytes: Long): ByteArray =
        counting({ it }) { transport.get(url, maxBytes, FILE_REDIRECTS) }

    /** [sizeOfFile] takes the bytes that a [download] received, and gives the size of the file that they completed. */
    private fun <T> counting(sizeOfFile: (Long) -> Long, download: () -> T): T {
        val before = transport.received
        var completed = 0L
        try {
            return download().also { completed = sizeOfFile(transport.received - before) }
        } finally {
            val count = transport.received - before
            if (count > 0) {
                received = maxOf(received, checkInBytes) + count
                orNull { writeJson(fetchedFile, fetched().after(count, completed).toJson()) }
            }
        }
    }

    private fun fetched(): Fetched = readJson(fetchedFile) { Fetched(it) } ?: Fetched()

    private fun fullDownloadMayHelp(error: ShrinkshipException, chains: List<List<Patch>>): Boolean =
        chains.flatten().any { !it.isFull } && when (error) {
            is PatchException, is TrustException -> true
            is NetworkException -> !error.endsUpdate
            // A full download needs less room than a chain of several patches, and more than a single one.
            is NoRoomException -> chains.any { it.size > 1 }
            else -> false
        }

    private fun plan(files: List<Blob>, patches: List<Patch>): List<List<Patch>> {
        val named = (patches.map { it.base } + files.map { it.sha256 }).toSet()
        val held = named.filterTo(HashSet()) { orNull { cache.find(it) } != null }
        return files.map { file ->
            val chain = cheapestChain(patches, held, file)
                ?: throw FormatException(
                    "the offer has no download that this device can use for the file ${file.sha256.take(12)}",
                )
            held += file.sha256
            chain
        }
    }

    private fun follow(chains: List<List<Patch>>) {
        val steps = chains.flatten().ifEmpty { return }
        unfinished = steps.map { it.file.sha256 }.toSet()
        val total = steps.sumOf { it.file.size }
        val left = steps.sumOf { maxOf(it.file.size - partOf(it.file).length(), 0) }
        // A chain's intermediate file is deleted once the next is made, so only the largest needs room.
        val intermediate = chains.flatMap { it.dropLast(1) }.associate { it.target.sha256 to it.target.size }
        val results = chains.sumOf { it.lastOrNull()?.target?.size ?: 0 }
        cache.requireRoom(left + results + (intermediate.values.maxOrNull() ?: 0), context.options.maxCacheMb)
        if (left > 0 && hooks.allow?.test(left) == false) {
            throw DeferredException("the app declined a download of $left bytes")
        }
        var done = 0L
        for (patch in steps) {
            val part = download(patch.file) { hooks.progress?.onProgress(done + it, total) }
            try {
                val base = if (patch.isFull) null else cache.find(patch.base)
                applyPatch(base, part, File(cache.files, patch.target.sha256), patch.target.sha256, patch.target.size)
                if (base != null) patched = true
            } finally {
                part.delete()
            }
            if (patch.base in intermediate) File(cache.files, patch.base).delete()
            done += patch.file.size
        }
    }

    /** Resumes after a cut for as long as each try gets further, and starts again if the pieces do not add up. */
    private fun download(file: Blob, progress: (Long) -> Unit): File {
        val part = partOf(file)
        for (attempt in 1..TRIES) {
            val had = part.length()
            try {
                if (had < file.size) counting({ part.length() }) { append(part, file, progress) }
            } catch (error: IOException) { // the disk is full, and the app needs the room more than a later try does
                part.delete()
                throw error
            } catch (error: NetworkException) {
                // Too long, or no such range: what is on disk cannot be right.
                if (error.status in setOf(200, 206, 416)) part.delete()
                if (error.status != null || part.length() <= had || attempt == TRIES) throw error
                continue
            }
            if (part.length() == file.size && part.hasHash(file.sha256)) return part
            part.delete()
            if (had == 0L) break
        }
        throw TrustException("the download ${file.sha256.take(12)} does not match its hash")
    }

    private fun append(part: File, file: Blob, progress: (Long) -> Unit) {
        RandomAccessFile(part, "rw").use { output ->
            transport.getFrom(urlOf(file), output.length(), file.size) { at, chunk, count ->
                if (at == 0L) output.setLength(0)
                output.seek(at)
                output.write(chunk, 0, count)
                progress(at + count)
            }
        }
    }

    private fun partOf(file: Blob) = File(cache.partial, file.sha256)

    private fun urlOf(file: Blob): String = resolved(offerUrl, offer.urls[file.sha256] ?: (offer.files + file.sha256))
        ?: throw FormatException("the offer has a file URL that is not valid")
}
