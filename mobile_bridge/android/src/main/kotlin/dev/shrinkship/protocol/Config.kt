package dev.shrinkship.protocol

/** `device.json`: all that an app needs to know about its server and publisher. None of it is secret. */
internal data class DeviceConfig(
    val server: String,
    val appKey: String,
    /** P-256 public keys in PEM. */
    val trustedKeys: List<String>,
    /** The hash of each model's contract. */
    val contracts: Map<String, String>,
) {
    constructor(json: Json) : this(
        server = json["server"].text().trim().trimEnd('/'),
        appKey = json["app_key"].text().trim(),
        trustedKeys = json["trusted_keys"].list { it.text() },
        contracts = json["contracts"].byName { it.sha256() },
    )

    /** Stands for the server. One that is set up afresh has another app key, and a copy has another URL. */
    val origin get() = Blob.of("${server.lowercase()} $appKey".toByteArray()).sha256
}
