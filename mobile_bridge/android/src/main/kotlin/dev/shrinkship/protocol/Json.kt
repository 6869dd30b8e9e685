package dev.shrinkship.protocol

import dev.shrinkship.FormatException
import dev.shrinkship.NewerFormatException
import org.json.JSONArray
import org.json.JSONException
import org.json.JSONObject
import org.json.JSONTokener
import java.nio.ByteBuffer
import java.nio.charset.CharacterCodingException

internal const val MAX_NESTING = 64
private const val MAX_COUNT = 1L shl 53
private val NAME = Regex("[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
private val SHA256 = Regex("[0-9a-f]{64}")
private val LITERAL = Regex("true|false|null|-?(0|[1-9][0-9]*)([.][0-9]+)?([eE][+-]?[0-9]+)?")
private const val SEPARATORS = "{}[],: \t\r\n"

/** A parsed value that is read only as the type that it has. org.json's own getters would take "1" or 1.5 for 1. */
internal class Json private constructor(private val value: Any?, private val path: String) {
    operator fun get(name: String): Json = optional(name) ?: refuse("an object with the field $name")

    operator fun get(index: Int): Json =
        (value as? JSONArray)?.opt(index)?.let { Json(it, "$path[$index]") } ?: refuse("an array with an item $index")

    /** A field that has a default. */
    fun optional(name: String): Json? = fields().opt(name)?.let { Json(it, "$path.$name") }

    /** A field that may be left out or null. */
    fun nullable(name: String): Json? = optional(name)?.orNull()

    fun orNull(): Json? = takeIf { value != null && value !== JSONObject.NULL }

    fun text(): String = value as? String ?: refuse("text")

    /** Names go into URL paths and file names as they are. */
    fun name(): String = text().takeIf(NAME::matches) ?: refuse("a name of up to 64 letters, digits, '.', '_' or '-'")

    fun sha256(): String = text().takeIf(SHA256::matches) ?: refuse("a SHA-256 in lower-case hex")

    fun flag(): Boolean = value as? Boolean ?: refuse("true or false")

    fun number(): Double = (value as? Number)?.toDouble()?.takeIf(Double::isFinite) ?: refuse("a number")

    fun long(): Long = if (value is Int || value is Long) (value as Number).toLong() else refuse("a whole number")

    fun count(max: Long = MAX_COUNT, min: Long = 0): Long =
        long().takeIf { it in min..max } ?: refuse("a number from $min to $max")

    /** The option that prints as this text. */
    fun <T> oneOf(options: List<T>): T = options.find { "$it" == text() } ?: refuse("one of $options")

    fun <T> list(maxSize: Int = Int.MAX_VALUE, item: (Json) -> T): List<T> {
        val array = value as? JSONArray ?: refuse("an array")
        if (array.length() > maxSize) refuse("at most $maxSize items")
        return List(array.length()) { item(Json(array.opt(it), "$path[$it]")) }
    }

    fun <T> byText(item: (Json) -> T): Map<String, T> = fields().keys().asSequence().associateWith { item(this[it]) }

    fun <T> byName(item: (Json) -> T): Map<String, T> = byText(item).onEach { key(it.key).name() }

    fun <T> byHash(item: (Json) -> T): Map<String, T> = byText(item).onEach { key(it.key).sha256() }

    private fun key(text: String) = Json(text, "a key of $path")

    private fun fields(): JSONObject = value as? JSONObject ?: refuse("an object")

    private fun refuse(expected: String): Nothing = throw JSONException("expected $expected at $path")

    companion object {
        /** Reads a versioned document, ignoring unknown fields. [what] names it in errors. */
        fun <T> decode(data: ByteArray, what: String, read: (Json) -> T): T = try {
            val json = parse(Charsets.UTF_8.newDecoder().decode(ByteBuffer.wrap(data)).toString())
            val version = json.optional("format")?.long() ?: 0
            if (version > FORMAT) {
                throw NewerFormatException(
                    "$what has format $version, and this Shrinkship reads up to $FORMAT: upgrade it",
                )
            }
            read(json)
        } catch (error: JSONException) {
            // Android's message ends with the whole document.
            throw FormatException("$what is not valid: ${error.message?.take(200)}")
        } catch (_: CharacterCodingException) {
            throw FormatException("$what is not valid: it is not UTF-8")
        }

        /** Values are numbers, text, booleans, lists and maps. A null field is left out. */
        fun encode(fields: Map<String, Any?>): ByteArray = wrap(fields).toString().toByteArray()

        private fun wrap(value: Any?): Any? = when (value) {
            is Map<*, *> -> JSONObject().apply { for ((name, each) in value) putOpt(name as String, wrap(each)) }
            is List<*> -> JSONArray().apply { for (each in value) put(wrap(each)) }
            else -> value
        }

        private fun parse(text: String): Json {
            checkTokens(text)
            val tokener = JSONTokener(text)
            val value = tokener.nextValue()
            if (tokener.nextClean() != '\u0000') throw JSONException("there is text after its end")
            return Json(value, "$")
        }

        /** Android's parser takes comments, bare words and octal numbers, and recurses until the stack overflows. */
        private fun checkTokens(text: String) {
            var depth = 0
            var at = 0
            while (at < text.length) {
                val start = at++
                when (text[start]) {
                    '{', '[' -> if (++depth > MAX_NESTING) throw JSONException("it nests deeper than $MAX_NESTING")
                    '}', ']' -> depth--
                    '"' -> at = endOfString(text, at)
                    in SEPARATORS -> Unit
                    else -> {
                        while (at < text.length && text[at] !in SEPARATORS) at++
                        if (!LITERAL.matches(text.substring(start, at))) {
                            throw JSONException("no JSON at character $start")
                        }
                    }
                }
            }
        }

        private fun endOfString(text: String, start: Int): Int {
            var at = start
            while (at < text.length && text[at] >= ' ') {
                when (text[at++]) {
                    '"' -> return at
                    '\\' -> if (!isEscape(text, at++)) break
                }
            }
            throw JSONException("the text at character $start is broken")
        }

        private fun isEscape(text: String, at: Int): Boolean = when (val kind = text.getOrNull(at)) {
            null -> false
            'u' -> at + 4 < text.length && (1..4).all { text[at + it] in "0123456789abcdefABCDEF" }
            else -> kind in "\"\\/bfnrt"
        }
    }
}
