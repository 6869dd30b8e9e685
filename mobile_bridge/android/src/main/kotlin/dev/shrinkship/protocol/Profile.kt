package dev.shrinkship.protocol

import dev.shrinkship.FormatException

private val RAM_CLASSES_MB = listOf(512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768)

// Close enough that rounding down costs a fifth at most, and including the round numbers that people choose.
private val DECADE = listOf("1", "1.2", "1.5", "1.8", "2", "2.5", "3", "3.2", "4", "5", "6", "6.4", "8")
private val BUDGET_STEPS = (-3..4).flatMap { power -> DECADE.map { "${it}e$power".toDouble() } }
private const val MAX_SPEED = 31
private const val MAX_SEGMENT = 400
private val MAJOR_MINOR = Regex("^[0-9]{1,4}[.][0-9]{1,4}")

/** An inference library on the device, with its major.minor version and the backends linked in. */
internal data class RuntimeInfo(val name: String, val version: String, val backends: List<String>)

/** What a device says about itself. [os] is such as "android-14". Two steps of [speed] double the speed. */
internal data class Profile(
    val chip: String = "",
    val ramMb: Int = 0,
    val os: String = "",
    val abi: String,
    val runtimes: List<RuntimeInfo>,
    val speed: Int = 0,
    val maxMemoryMb: Double? = null,
    val maxP95Ms: Double? = null,
) {
    /** The profile as it may leave the device. RAM rounds up, since a 6 GB phone reports about 5.6. */
    fun coarse() = Profile(
        chip = slug(chip),
        ramMb = RAM_CLASSES_MB.find { it >= ramMb } ?: RAM_CLASSES_MB.last(),
        os = slug(os),
        abi = slug(abi),
        runtimes = runtimes
            .map { RuntimeInfo(word(it.name), majorMinor(it.version), it.backends.map(::word).sorted()) }
            .sortedBy(::spelling),
        speed = speed.coerceIn(0, MAX_SPEED),
        maxMemoryMb = roundDown(maxMemoryMb),
        maxP95Ms = roundDown(maxP95Ms),
    )

    /** The coarse profile as one segment of a URL's path. */
    fun toSegment(): String = with(coarse()) {
        listOfNotNull(
            "chip=$chip",
            "ram=$ramMb",
            "os=$os",
            "abi=$abi",
            "run=${runtimes.joinToString("_") { spelling(it) }}",
            "speed=$speed",
            maxMemoryMb?.let { "mb=${it.spelled()}" },
            maxP95Ms?.let { "ms=${it.spelled()}" },
        ).joinToString(",")
    }

    companion object {
        /** The coarse profile that [segment] spells. Unknown fields are ignored. */
        fun fromSegment(segment: String): Profile = try {
            require(segment.length <= MAX_SEGMENT) { "it has over $MAX_SEGMENT characters" }
            val fields = segment.split(",").map { it.split("=") }.associate {
                require(it.size == 2) { "a field is not a name and a value" }
                it[0] to it[1]
            }
            fun field(name: String) = requireNotNull(fields[name]) { "it lacks $name" }
            Profile(
                chip = field("chip"),
                ramMb = field("ram").toInt(),
                os = field("os"),
                abi = field("abi"),
                runtimes = field("run").split("_").filter(String::isNotEmpty).map { it.split("-") }
                    .map { RuntimeInfo(it[0], it.getOrElse(1) { "" }, it.drop(2)) },
                speed = field("speed").toInt(),
                maxMemoryMb = fields["mb"]?.toDouble(),
                maxP95Ms = fields["ms"]?.toDouble(),
            ).coarse()
        } catch (error: IllegalArgumentException) {
            throw FormatException("the profile is not valid: ${error.message}")
        }
    }
}

/** The major and minor version, as one number that sorts as they do. */
internal fun versionRank(version: String): Int? =
    MAJOR_MINOR.find(version)?.value?.split(".")?.let { (major, minor) -> major.toInt() * 10_000 + minor.toInt() }

internal fun majorMinor(version: String): String =
    requireNotNull(MAJOR_MINOR.find(version)) { "'$version' is no version such as 1.6" }.value

private fun spelling(runtime: RuntimeInfo) =
    (listOf(runtime.name, runtime.version) + runtime.backends).joinToString("-")

private fun slug(text: String) =
    text.lowercase().replace(Regex("[^a-z0-9_]+"), "-").trim('-').take(40).trimEnd('-').ifEmpty { "unknown" }

private fun word(text: String) = text.lowercase().replace(Regex("[^a-z0-9]"), "").take(20).ifEmpty { "unknown" }

private fun roundDown(budget: Double?): Double? {
    if (budget == null || budget == Double.POSITIVE_INFINITY) return null
    require(budget > 0) { "a budget must be above zero, not $budget" }
    return BUDGET_STEPS.findLast { it <= budget } ?: BUDGET_STEPS.first()
}
