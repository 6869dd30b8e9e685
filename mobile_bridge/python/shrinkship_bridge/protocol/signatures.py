"""The signature on a manifest: a DSSE envelope, signed with ECDSA P-256. No I/O."""

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_pem_public_key
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import Error as SigningError
from securesystemslib.signer import CryptoSigner, Key, SSlibKey

from shrinkship_bridge.errors import FormatError, TrustError
from shrinkship_bridge.protocol.basics import decode
from shrinkship_bridge.protocol.manifest import PAYLOAD_TYPE, Manifest


def sign(manifest: Manifest, keys: Iterable[ec.EllipticCurvePrivateKey]) -> bytes:
    # Read back first, so that 10 is written as 10.0 and signing a manifest again gives the same payload.
    typed = decode(msgspec.json.encode(manifest), Manifest, "the manifest")
    return _signed(Envelope(msgspec.json.encode(typed), PAYLOAD_TYPE, {}), keys)


def add_signatures(signed: bytes, keys: Iterable[ec.EllipticCurvePrivateKey]) -> bytes:
    """Sign the very bytes that are in `signed`, whichever version wrote them. The caller has verified it."""
    return _signed(_envelope(signed), keys)


def verify(signed: bytes, trusted_keys: Iterable[str]) -> Manifest:
    """The manifest in `signed`, if one of the trusted public keys (PEM) signed it."""
    envelope = _envelope(signed)
    keys: list[Key] = [_public_key(pem) for pem in trusted_keys]
    try:
        envelope.verify(keys, threshold=1)
    except (SigningError, ValueError) as error:
        raise TrustError("the manifest is not signed by a key that this app trusts") from error
    return decode(envelope.payload, Manifest, "the manifest")


def read_unverified(signed: bytes) -> Manifest:
    """For the registry, which holds no keys. A device never calls this on a download."""
    return decode(_envelope(signed).payload, Manifest, "the manifest")


def key_id(pem: str) -> str:
    """What an envelope calls the public key beside its signature."""
    return _public_key(pem).keyid


def _signed(envelope: Envelope, keys: Iterable[ec.EllipticCurvePrivateKey]) -> bytes:
    for key in keys:
        envelope.sign(CryptoSigner(key, _with_id(key.public_key())))
    return msgspec.json.encode(envelope.to_dict())


def _envelope(signed: bytes) -> Envelope:
    try:
        envelope = Envelope.from_dict(decode(signed, dict[str, Any], "the signed manifest"))
    except (SigningError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise FormatError(f"the signed manifest is no DSSE envelope: {error!r}") from error
    if envelope.payload_type != PAYLOAD_TYPE:
        raise TrustError(f"the envelope holds {envelope.payload_type!r}, not a manifest")
    return envelope


def _public_key(pem: str) -> SSlibKey:
    try:
        key = load_pem_public_key(pem.encode())
    except (ValueError, UnsupportedAlgorithm) as error:
        raise FormatError("a trusted key is not a public key in PEM") from error
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise FormatError("a trusted key is not an ECDSA P-256 key")
    return _with_id(key)


def _with_id(key: ec.EllipticCurvePublicKey) -> SSlibKey:
    """A key's id is the SHA-256 of its DER SubjectPublicKeyInfo, which any platform can compute."""
    if not isinstance(key.curve, ec.SECP256R1):
        raise FormatError(f"keys must be on the curve P-256, not {key.curve.name}")
    der = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return SSlibKey.from_crypto(key, hashlib.sha256(der).hexdigest())
