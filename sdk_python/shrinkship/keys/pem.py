"""The keys in a text, whatever a CI system or a shell has done to its PEM. No I/O."""

import base64
import re

from shrinkship.text_files import decode_text

_DER_SEQUENCE = b"\x30"
_BLOCK = re.compile(r"BEGIN[A-Z\s]{1,30}KEY-++([^-]*+)-")


def der_blocks(data: bytes) -> list[bytes]:
    """Each key as DER. `data` is DER, PEM or only its body, or any of those in base64.

    Line breaks may be missing, spaces or a literal \\n, and quotes are ignored.
    """
    if data.startswith(_DER_SEQUENCE):
        return [data]
    text = re.sub(r"\\[nr]|%0[AD]", " ", decode_text(data))
    if bodies := _BLOCK.findall(text):
        return [_decoded(body) for body in bodies]
    inner = _decoded(text)
    return der_blocks(inner) if inner else []


def _decoded(text: str) -> bytes:
    """Empty if the text is not base64."""
    digits = re.sub(r"""[\s"'\\=]""", "", text)
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        return b""
