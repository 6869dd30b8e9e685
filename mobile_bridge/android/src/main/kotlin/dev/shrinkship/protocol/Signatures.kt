package dev.shrinkship.protocol

import android.util.Base64
import dev.shrinkship.FormatException
import dev.shrinkship.TrustException
import java.security.GeneralSecurityException
import java.security.KeyFactory
import java.security.PublicKey
import java.security.Signature
import java.security.spec.X509EncodedKeySpec

// The signature on a manifest: a DSSE envelope, signed with ECDSA P-256. No I/O.

private const val PAYLOAD_TYPE = "application/vnd.shrinkship.manifest+json"

/** How the DER of every P-256 SubjectPublicKeyInfo starts, up to its point. */
private const val P256_HEADER = "3059301306072a8648ce3d020106082a8648ce3d030107034200"

private class Envelope(json: Json) {
    val payloadType = json["payloadType"].text()
    val payload = base64(json["payload"].text())
    val signatures = json["signatures"].list { it["keyid"].text() to base64(it["sig"].text()) }.toMap()

    fun manifest() = Json.decode(payload, "the manifest") { Manifest(it) }

    /** A key's id is the SHA-256 of its DER, so each trusted key costs one check however many signatures there are. */
    fun isSignedBy(key: PublicKey): Boolean {
        val signature = signatures[Blob.of(key.encoded).sha256] ?: return false
        return try {
            Signature.getInstance("SHA256withECDSA").run {
                initVerify(key)
                update("DSSEv1 ${PAYLOAD_TYPE.length} $PAYLOAD_TYPE ${payload.size} ".toByteArray())
                update(payload)
                verify(signature)
            }
        } catch (_: GeneralSecurityException) {
            false
        }
    }
}

/** The manifest in [signed], if one of the trusted public keys (PEM) signed it. */
internal fun verify(signed: ByteArray, trustedKeys: List<String>): Manifest {
    val envelope = envelopeOf(signed)
    if (trustedKeys.map(::publicKey).none(envelope::isSignedBy)) {
        throw TrustException("the manifest is not signed by a key that this app trusts")
    }
    return envelope.manifest()
}

/** Reads a manifest that was verified when it arrived, or came inside the app. Never for a download. */
internal fun manifestIn(signed: ByteArray): Manifest = envelopeOf(signed).manifest()

/** What was signed, in a manifest that the device holds. */
internal fun payloadIn(signed: ByteArray): ByteArray = envelopeOf(signed).payload

/** How the state file remembers a trusted key. */
internal fun keyHash(pem: String): String = Blob.of(pem.filterNot(Char::isWhitespace).toByteArray()).sha256

private fun envelopeOf(signed: ByteArray): Envelope {
    val envelope = Json.decode(signed, "the signed manifest") { Envelope(it) }
    if (envelope.payloadType != PAYLOAD_TYPE) {
        throw TrustException("the envelope holds '${envelope.payloadType.take(100)}', not a manifest")
    }
    return envelope
}

private fun publicKey(pem: String): PublicKey {
    val der =
        base64(pem.substringAfter("-----BEGIN PUBLIC KEY-----", "").substringBefore("-----END PUBLIC KEY-----", ""))
    if (der.isEmpty()) throw FormatException("a trusted key is not a public key in PEM")
    if (!der.hexDigits().startsWith(P256_HEADER)) throw FormatException("a trusted key is not an ECDSA P-256 key")
    return try {
        KeyFactory.getInstance("EC").generatePublic(X509EncodedKeySpec(der))
    } catch (error: GeneralSecurityException) {
        throw FormatException("a trusted key is damaged: ${error.message}")
    }
}

private fun base64(text: String): ByteArray = try {
    Base64.decode(text, Base64.DEFAULT)
} catch (_: IllegalArgumentException) {
    throw FormatException("a manifest, signature or key is not in base64")
}
