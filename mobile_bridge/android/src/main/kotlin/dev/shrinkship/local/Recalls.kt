package dev.shrinkship.local

import dev.shrinkship.orNull
import dev.shrinkship.protocol.Denied
import java.io.File
import java.util.concurrent.CopyOnWriteArraySet

private val NAME = Regex("recalled-([0-9]{1,15})-([A-Za-z0-9][A-Za-z0-9._-]{0,63})")

/**
 * Withdrawals and denials that the state file could not take, because the disk was full or the lock was held.
 * Each is an empty file, which needs no free block and no lock. Where even that fails, it is kept in memory.
 */
internal class Recalls(private val folder: File) {
    private val unwritten = CopyOnWriteArraySet<String>()

    fun all(): List<Denied> = (unwritten + folder.list().orEmpty()).sorted()
        .mapNotNull(NAME::matchEntire)
        .map { Denied(it.groupValues[2], it.groupValues[1].toLong()) }

    fun add(recalled: List<Denied>) {
        for (name in recalled.map(::nameOf)) orNull { File(folder, name).createNewFile() } ?: unwritten.add(name)
    }

    fun remove(recalled: List<Denied>) {
        for (name in recalled.map(::nameOf)) {
            unwritten -= name
            File(folder, name).delete()
        }
    }

    private fun nameOf(recalled: Denied) = "recalled-${recalled.release}-${recalled.variant}"
}
