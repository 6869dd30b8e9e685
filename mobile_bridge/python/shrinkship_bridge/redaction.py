"""Recognising private keys, tokens and passwords in text, in the forms that CI systems give them. No I/O."""

import base64
import os
import re
from collections.abc import Iterable, Mapping

KEY, TOKEN, PASSWORD = "a private key", "a token", "a password"
MIN_TOKEN = 20

_PEM = r"-{0,5}BEGIN[\w%+ ]{1,30}PRIVATE[\w%+ ]{1,3}KEY"
_TOKEN = r"shrinkship_[0-9a-f]{32,}"
_BASE64 = r"[A-Za-z0-9+/]{20,}"
# How a private key starts in DER: a sequence, version 0 or 1, and then PKCS #8's algorithm, SEC 1's scalar or RSA's
# modulus. A public key has no version.
_DER = rb"(?s)\x30(?:[\x20-\x7f]|\x81.|\x82..)\x02\x01[\x00\x01](?:\x30[\x05-\x18]\x06|\x04[\x1c-\x42]|\x02[\x81\x82])"
# A path keeps only one of the two slashes. People leave a database's password unescaped, so it may hold anything.
# Elsewhere, digits before a slash are a port. The word "password" itself is how messages show the syntax.
_PASSWORD = (
    r"(?i)(postgres[\w+]{0,20}:/{1,2}[^\s:/]{0,200}:)(?!password@)[^\n]{1,200}(?=@)"
    r"|(\w\w:/{1,2}[^\s:/]{0,200}:)(?!password@|\d+/)\S{1,200}(?=@)"
    r"|(password=)[^\s&]+"
)


def secret_in(value: object, tokens: Iterable[str] = ()) -> str | None:
    """The kind of secret that a text, a path or a collection of them holds.

    An admin token can be any text, so `tokens` names those that the caller knows.
    """
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return next(filter(None, (secret_in(each, tokens) for each in value)), None)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bytes | bytearray):
        if re.search(_DER, value):
            return KEY
        value = value.replace(b"\0", b"").decode("latin-1")  # UTF-16 too
    if not isinstance(value, str):
        return None
    if encoded := _first_encoded(value):
        return encoded[1]
    if re.search(_PASSWORD, value):
        return PASSWORD
    known = any(len(each) >= MIN_TOKEN and each in value for each in tokens)
    # `openssl rand -hex 24` is how the docs make an admin token.
    return TOKEN if known or re.search(_TOKEN, value) or re.fullmatch(r"\W*[0-9a-f]{48}\W*", value) else None


def redacted(text: str) -> str:
    """The text without its secrets. Where a key ends cannot always be told, so what follows one goes too."""
    if encoded := _first_encoded(text):
        text = f"{text[: encoded[0]]}[{encoded[1]}]"
    text = re.sub(_TOKEN, f"[{TOKEN}]", text)
    return re.sub(_PASSWORD, lambda found: f"{found[1] or found[2] or found[3]}***", text)


def _first_encoded(text: str, layers: int = 2) -> tuple[int, str] | None:
    """Where the first private key starts, or the first token in base64, and which it is."""
    pem = re.search(_PEM, text)
    for run in re.finditer(_BASE64, text[: pem.start()] if pem else text) if layers else ():
        for skipped in range(4):  # a folder's name or the n of a literal \n may come before it
            part = run[0][skipped:]
            data = base64.b64decode(part[: len(part) // 4 * 4])
            inner = data.replace(b"\0", b"").decode("latin-1")
            if re.search(_DER, data) or "openssh-key" in inner or _first_encoded(inner, layers - 1):
                return run.start(), KEY
            if re.search(_TOKEN, inner):
                return run.start(), TOKEN
    return (pem.start(), KEY) if pem else None
