"""Small text files that people write, or that a shell's `>` does: tokens and keys."""

import json
import os
import re
from pathlib import Path

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.redaction import secret_in

MAX_BYTES = 100_000


def decode_text(data: bytes) -> str:
    """UTF-8, or the UTF-16 that Windows PowerShell writes, without a byte order mark."""
    return data.decode(json.detect_encoding(data), "replace")


def is_file(path: str | Path) -> bool:
    """Whether the path exists, also as a pipe. `Path.exists` would raise for a key's text, which is too long a name."""
    return os.path.exists(path)  # noqa: PTH110


def read_secret(path: str | Path, what: str) -> bytes:
    """Read a file that holds a key or a token. `what` names it in errors.

    An error quotes `path` only if it looks like a file's name, since it may be the secret itself.
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        cause = error.strerror
    except (ValueError, RuntimeError):  # a NUL, or a ~ before an unknown user
        cause = "it is no path"
    else:
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES // 1000} kB, so it is not the file that was meant")
        return data
    # Raised out here, so that the error that quotes the path is not chained to it.
    if re.fullmatch(r"[^@=\n]{1,200}\.[a-z]{2,6}", str(path)) and not secret_in(path):
        raise InputError(f"cannot read {what} {path}: {cause}")
    raise InputError(f"cannot read {what}: {cause}. What was given is not shown, as it may be a secret")
