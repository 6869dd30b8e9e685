package dev.shrinkship.local

import dev.shrinkship.BundledRelease
import dev.shrinkship.ShrinkshipException
import dev.shrinkship.children
import dev.shrinkship.hasHash
import dev.shrinkship.locked
import dev.shrinkship.makeFolder
import dev.shrinkship.newerFormat
import dev.shrinkship.orNull
import dev.shrinkship.protocol.Blob
import dev.shrinkship.protocol.MAX_MANIFEST_BYTES
import dev.shrinkship.protocol.MB
import dev.shrinkship.protocol.hexDigits
import dev.shrinkship.protocol.manifestIn
import dev.shrinkship.protocol.megabytes
import dev.shrinkship.protocol.spelled
import dev.shrinkship.readJson
import dev.shrinkship.rules.Journal
import dev.shrinkship.rules.ModelSet
import dev.shrinkship.rules.State
import dev.shrinkship.rules.afterOpen
import dev.shrinkship.unlessRefused
import dev.shrinkship.writeFile
import dev.shrinkship.writeJson
import java.io.File
import java.io.IOException
import java.io.InputStream
import java.security.SecureRandom

/** [missing] is how many more bytes it would take. */
internal class NoRoomException(override val message: String, val missing: Long) : ShrinkshipException(message)

/**
 * One model's folder on the device, with the release bundled in the app as a read-only part of it.
 *
 * Readers take no lock. `state.lock` guards short edits and trials, and `update.lock` guards the file folders.
 * [origin] stands for the app's server.
 */
internal class Cache(
    val folder: File,
    val bundle: BundledRelease?,
    private val origin: String,
    private val spaceNote: SpaceNote,
) {
    val files = File(folder, "files")
    val partial = File(folder, "partial")
    val exitNote = File(folder, "trial.exit")
    val recalls = Recalls(folder)
    private val unpacked = File(folder, "bundled")
    private val stateFile = File(folder, "state.json")
    private val journalFile = File(folder, "reports.json")

    /** Why the folder must stay as it is, if a newer Shrinkship wrote it. [editing] and [updating] then throw. */
    fun refusal(): String? = newerFormat(stateFile) ?: newerFormat(journalFile)

    fun state(): State {
        val stored = storedState() ?: State(secret = ByteArray(32).also(SecureRandom()::nextBytes).hexDigits())
        val bundled = if (isForeign(stored)) orNull { bundle?.signedManifest()?.let(Blob::of)?.sha256 } else null
        val state = stored.afterOpen(origin, bundled)
        state.space?.let(spaceNote::set)
        val recalled = if (isForeign(stored)) emptyList() else recalls.all()
        return state.copy(denied = (state.denied + recalled).distinct(), space = state.space ?: spaceNote.space)
    }

    /** The caller holds [editing]. Most check-ins change nothing, and write nothing. */
    fun save(state: State): State {
        val stored = storedState()
        if (isForeign(stored)) {
            dropJournal()
            recalls.remove(recalls.all())
        }
        if (state != stored) writeJson(stateFile, state.toJson())
        state.space?.let(spaceNote::set)
        return state
    }

    /** Remembers the templates' embedding space when the state cannot be saved. */
    fun noteSpace(space: String) = spaceNote.set(space)

    fun edit(change: (State) -> State): State = editing { save(change(state())) }

    fun journal(): Journal = readJson(journalFile) { Journal(it) } ?: Journal()

    /** The caller holds [editing]. Durable, or a power cut could bring back a report that was sent. */
    fun save(journal: Journal) {
        if (journal != journal()) writeJson(journalFile, journal.toJson())
    }

    fun dropJournal() {
        journalFile.delete()
    }

    fun dropStaleBundle() {
        if (refusal() == null) orNull { bundle?.dropStale(unpacked) }
    }

    fun <T> editing(action: () -> T): T = locked(lockFile("state.lock")) { unlessNewer(action) }

    fun <T> updating(waitS: Double, action: () -> T): T = locked(lockFile("update.lock"), waitS) { unlessNewer(action) }

    /** Where the file with this hash is, if it is whole. Throws [IOException] if it cannot be unpacked. */
    fun find(sha256: String): File? =
        File(files, sha256).takeIf { it.hasHash(sha256) } ?: bundle?.find(sha256, unpacked)

    /** The caller holds [updating]. */
    fun put(file: Blob, content: InputStream) = writeFile(File(files, file.sha256), content)

    /** Empty if it is missing or damaged, which no reader takes for a manifest. */
    fun signedManifest(file: Blob): ByteArray {
        // An offer could call a cached model its manifest, and the heap has no room for one.
        val cached = File(files, file.sha256).takeIf { it.length() <= MAX_MANIFEST_BYTES }
        return orNull { cached?.readBytes() }?.takeIf { Blob.of(it) == file }
            ?: orNull { bundle?.signedManifest() }?.takeIf { Blob.of(it) == file }
            ?: ByteArray(0)
    }

    /** The quota covers every model in the cache. */
    fun requireRoom(size: Long, maxCacheMb: Double?) {
        val free = folder.usableSpace
        if (maxCacheMb != null) {
            val models = folder.parentFile?.children().orEmpty()
            val needed = size + models.flatMap(File::children).flatMap(File::children).sumOf(File::length)
            val over = needed - (maxCacheMb * MB).toLong()
            if (over > maxOf(size - free, 0)) {
                throw NoRoomException(
                    "the cache would need ${megabytes(needed)}, and its quota is ${maxCacheMb.spelled()} MB",
                    over,
                )
            }
        }
        if (size > free) {
            throw NoRoomException(
                "the update needs ${megabytes(size)}, and the disk has ${megabytes(free)} free",
                size - free,
            )
        }
    }

    /** The hashes of the sets' manifests, variants and assets. */
    fun filesOf(sets: List<ModelSet>): Set<String> = sets.flatMap { held ->
        val manifest = unlessRefused { manifestIn(signedManifest(held.manifest)) } ?: return@flatMap emptyList()
        manifest.variants.filter { it.name == held.variant }.map { it.file } + manifest.assets.values + held.manifest
    }.mapTo(HashSet()) { it.sha256 }

    /** What the cache holds besides the named files and unfinished downloads. The caller holds both locks. */
    fun allBut(kept: Set<String>, unfinished: Set<String>): List<File> =
        files.children().filter { it.name !in kept } + partial.children().filter { it.name !in unfinished } +
            folder.children().filter { it.extension == "tmp" }

    private fun storedState(): State? = readJson(stateFile) { State(it) }

    private fun isForeign(stored: State?) = stored?.origin.let { it != null && it != origin }

    private fun lockFile(name: String): File {
        makeFolder(files)
        makeFolder(partial)
        return File(folder, name)
    }

    private fun <T> unlessNewer(action: () -> T): T = refusal()?.let { throw IOException(it) } ?: action()
}
