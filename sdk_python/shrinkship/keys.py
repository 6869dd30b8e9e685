"""Signing keys: ECDSA P-256, in PEM files that stay on the publisher's machine."""

from collections.abc import Sequence
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from shrinkship.text import read_text
from shrinkship_bridge.errors import InputError
from shrinkship_registry.files import save_secret

KeyFiles = str | Path | Sequence[str | Path]


def make_key(path: str | Path) -> Path:
    """Write a new private key that only its owner can read. An existing file is never replaced."""
    key = ec.generate_private_key(ec.SECP256R1())
    path = Path(path).expanduser()
    try:
        save_secret(key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()), path)
    except FileExistsError as error:
        raise InputError(f"{path} already exists, and apps may depend on the key in it") from error
    return path


def load_key(path: str | Path) -> ec.EllipticCurvePrivateKey:
    data = _read(path)
    try:
        key = pem.load_pem_private_key(data, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise InputError(f"{path} is no unencrypted private key in PEM; `shrinkship keygen` makes one") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey) or not isinstance(key.curve, ec.SECP256R1):
        raise InputError(f"{path} is not an ECDSA P-256 key")
    return key


def public_pem(path: str | Path) -> str:
    """The public half of a key file, which may hold a private key or only a public one."""
    data = _read(path)
    try:
        key = pem.load_pem_private_key(data, None).public_key() if b"PRIVATE" in data else pem.load_pem_public_key(data)
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise InputError(f"{path} is no unencrypted key in PEM") from error
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise InputError(f"{path} is not an ECDSA P-256 key")
    return key.public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo).decode()


def private_keys(files: KeyFiles) -> list[ec.EllipticCurvePrivateKey]:
    return [load_key(path) for path in _paths(files)]


def public_keys(files: KeyFiles) -> tuple[str, ...]:
    return tuple(public_pem(path) for path in _paths(files))


def _paths(files: KeyFiles) -> list[str | Path]:
    paths = [files] if isinstance(files, str | Path) else list(files)
    if not paths:
        raise InputError("give at least one key file")
    return paths


def _read(path: str | Path) -> bytes:
    if "-----BEGIN" in str(path):  # an error that quoted it would put the key in a log
        raise InputError("give the path of a key file, not the key itself")
    try:
        return "\n".join(line.strip() for line in read_text(Path(path)).splitlines()).encode()
    except OSError as error:
        raise InputError(f"cannot read the key {path}: {error.strerror}") from error
