"""Signing keys: ECDSA P-256 in PEM. The private key stays on the publisher's machine, and apps hold the public half.

Example:
    from shrinkship import keys

    keys.make_key("signing.pem")
    print(keys.public_pem("signing.pem"))

A key is given as the path of its file, or as its text. No error quotes the text, or is chained to one that does.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from shrinkship.keys.pem import der_blocks
from shrinkship.text_files import is_file, read_secret
from shrinkship_bridge.errors import InputError, refuse_secrets
from shrinkship_bridge.redaction import KEY, secret_in
from shrinkship_registry.files import save_secret

Key = str | bytes | Path
Keys = Key | Sequence[Key]
_ParsedKey = ec.EllipticCurvePrivateKey | ec.EllipticCurvePublicKey


def make_key(path: str | Path) -> Path:
    """Write a new private key, unencrypted, to a file that only its owner can read.

    Args:
        path: The file to write. Its folder is made if it is missing.

    Returns:
        The file's path.

    Raises:
        InputError: The file exists. It is never replaced, since apps may depend on the key in it.
    """
    refuse_secrets(path=path)
    key = ec.generate_private_key(ec.SECP256R1())
    path = Path(path).expanduser()
    try:
        save_secret(
            key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            ),
            path,
        )
    except FileExistsError as error:
        raise InputError(f"{path} already exists, and apps may depend on the key in it") from error
    return path


def load_key(key: Key) -> ec.EllipticCurvePrivateKey:
    """Read a private key. Call this before a long job, to find a wrong key early.

    Args:
        key: The key, as the path of its file or as its text. Of several in one text, the first is returned.

    Raises:
        InputError: It cannot be read, is encrypted or only public, or is not ECDSA P-256.
    """
    return private_keys(key)[0]


def public_pem(key: Key) -> str:
    """The public half of a key, in PEM.

    Args:
        key: A private or public key, as the path of its file or as its text.

    Raises:
        InputError: It cannot be read, is encrypted, or is not ECDSA P-256.
    """
    return public_keys(key)[0]


def private_keys(keys: Keys) -> list[ec.EllipticCurvePrivateKey]:
    """Read every private key in some files or texts.

    Args:
        keys: A file's path or a text, or a list of them. Each may hold several keys.

    Raises:
        InputError: There is none, or one cannot be read, holds no private key, or is not ECDSA P-256.
    """
    found = []
    for name, loaded in map(_load, _as_list(keys)):
        if not (private := [each for each in loaded if isinstance(each, ec.EllipticCurvePrivateKey)]):
            raise InputError(f"{name} is no unencrypted private key in PEM, but only a public one")
        found += private
    return found


def public_keys(keys: Keys) -> tuple[str, ...]:
    """The distinct public halves of every key in some files or texts, in PEM.

    Args:
        keys: A file's path or a text, or a list of them. Each may hold several keys, private or public.

    Raises:
        InputError: There is none, or one cannot be read or is not ECDSA P-256.
    """
    return public_halves(each for key in _as_list(keys) for each in _load(key)[1])


def public_halves(keys: Iterable[_ParsedKey]) -> tuple[str, ...]:
    """The distinct public halves of keys that are loaded already, in PEM.

    Args:
        keys: Private or public key objects, such as `private_keys` returns.
    """
    halves = (each.public_key() if isinstance(each, ec.EllipticCurvePrivateKey) else each for each in keys)
    texts = (
        each.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()
        for each in halves
    )
    return tuple(dict.fromkeys(texts))


def _as_list(keys: Keys) -> list[Key]:
    listed = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str | bytes) else [keys]
    if not listed or not all(isinstance(each, str | bytes | os.PathLike) and each for each in listed):
        raise InputError("give at least one key, as the path of its file or as its text, and none that is empty")
    return listed


def _load(key: Key) -> tuple[str, list[_ParsedKey]]:
    """A name for the key that an error can show without leaking it, and the keys that its file or text holds."""
    name, data = "the key's text", key if isinstance(key, bytes) else os.fspath(key).encode(errors="replace")
    loaded = list(map(_parse, der_blocks(data)))
    like_text = any(loaded) or b"-----" in data or secret_in(key) == KEY
    if not isinstance(key, bytes) and (is_file(key) or not like_text):
        name, loaded = str(key), list(map(_parse, der_blocks(read_secret(key, "the key"))))
    if not loaded or not all(loaded):
        raise InputError(f"{name} is no whole, unencrypted key in PEM; `shrinkship keygen` makes one")
    usable = [each for each in loaded if isinstance(each, _ParsedKey) and isinstance(each.curve, ec.SECP256R1)]
    if len(usable) < len(loaded):
        raise InputError(f"{name} is not an ECDSA P-256 key")
    return name, usable


def _parse(der: bytes) -> object:
    """A private or public key of any kind, or None."""
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        return serialization.load_der_private_key(der, password=None)
    with suppress(ValueError, UnsupportedAlgorithm):
        return serialization.load_der_public_key(der)
    return None
