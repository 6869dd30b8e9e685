package dev.shrinkship

import dev.shrinkship.protocol.RUNTIMES
import java.io.File
import kotlin.test.Test
import kotlin.test.assertEquals
import kotlin.text.RegexOption.MULTILINE

/**
 * From the top down. The names of a layer use only those of the layers below, and not each other. Public classes have
 * to be in `dev.shrinkship` itself, so its files are placed one by one.
 */
private val LAYERS = listOf(
    "Bridge",
    "Model android",
    "update",
    "local UpdateResult DownloadProgress",
    "runtimes BundledRelease Options",
    "rules patch",
    "Disk Locks",
    "protocol Cancellation Host",
    "Tensor",
    "Errors",
).map { it.split(" ") }

private val DECLARATION =
    Regex("""^(?:public|internal) [a-z ]*(?:class|interface|object|fun|val) (?:<T> )?(?:[\w?]+\.)?(\w+)""", MULTILINE)
private val COMMENT = Regex("""/\*\*.*?\*/|// [^\n]*""", RegexOption.DOT_MATCHES_ALL)

internal class LayersTest {
    private val root = Outside.repository.resolve("mobile_bridge/android/src/main/kotlin/dev/shrinkship")
    private val sources = root.walk().filter { it.isFile }.associateWith { it.readText().replace(COMMENT, "") }

    /** A file's folder, or its own name. The contract is a public part of the protocol. */
    private fun partOf(file: File): String =
        file.relativeTo(root).invariantSeparatorsPath.substringBefore('/').removeSuffix(".kt")
            .let { if (it == "Contract") "protocol" else it }

    private fun packageOf(file: File) =
        file.parentFile.relativeTo(root.resolve("../..").normalize()).invariantSeparatorsPath.replace('/', '.')

    private fun depthOf(file: File) = LAYERS.indexOfFirst { partOf(file) in it }

    @Test
    fun `each file is in a layer, and in the package of its folder`() {
        assertEquals(LAYERS.flatten().toSet(), sources.keys.map(::partOf).toSet())
        for ((file, text) in sources) assertEquals("package ${packageOf(file)}", text.lines().first())
    }

    @Test
    fun `a folder uses only those below it`() {
        val declaredIn = sources.flatMap { (file, text) ->
            DECLARATION.findAll(text).map { "${packageOf(file)}.${it.groupValues[1]}" to file }.toList()
        }.toMap()
        val upward = sources.flatMap { (file, text) ->
            val imported = Regex("""^import (dev\.shrinkship(?:\.[a-z]+(?=\.))?\.[\w*]+)""", MULTILINE).findAll(text)
                .map { it.groupValues[1] }
            // The files of one package use each other without imports.
            val neighbours = Regex("""\w+""").findAll(text).map { "${packageOf(file)}.${it.value}" }
            (imported + neighbours.filter { it in declaredIn }).distinct()
                .filter { name ->
                    val used = declaredIn.getValue(name)
                    partOf(used) != partOf(file) && depthOf(used) <= depthOf(file)
                }
                .map { "${file.name} uses $it" }.toList()
        }
        assertEquals(emptyList(), upward)
    }

    @Test
    fun `only the table and its engines name a runtime`() {
        val named = Regex(RUNTIMES.keys.joinToString("|") { "\"$it\"|\\b${it.uppercase()}\\b" })
        val files = sources.filter { (file, text) -> named in text && partOf(file) != "runtimes" }.keys
        assertEquals(listOf("Runtimes.kt"), files.map { it.name })
    }
}
