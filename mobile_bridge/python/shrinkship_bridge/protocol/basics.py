"""What every stored or sent format shares: names, hashes and a version."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from shrinkship_bridge.errors import FormatError, NewerFormatError

FORMAT = 1
MB = 1_000_000
DAY_S = 86_400

_RULES: dict[str, str] = {}


def matching(pattern: str, words: str, max_length: int | None = None) -> Meta:
    """A constraint that text matches a pattern. Errors and the OpenAPI document describe it with `words`."""
    _RULES[f"`str` matching regex {pattern!r}"] = words
    return Meta(pattern=pattern, max_length=max_length, description=words)


def cause_of(error: Exception) -> str:
    """Why a value was refused, with no regular expression in it."""
    cause = str(error)
    for rule, words in _RULES.items():
        cause = cause.replace(rule, words)
    return cause


NAME_RULE = "1 to 64 ASCII letters, digits, '.', '_' and '-', starting with a letter or a digit"
# Names go into URL paths and file names as they are. `$` alone would let a final newline through.
Name = Annotated[str, matching(r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$(?!\n)", NAME_RULE)]
Sha256 = Annotated[str, matching("^[0-9a-f]{64}$", "a SHA-256, as 64 hex digits in lower case", max_length=64)]
Count = Annotated[int, Meta(ge=0, le=2**53)]

T = TypeVar("T")


class File(Struct, frozen=True):
    """A file, known by its content."""

    sha256: Sha256
    size: Count

    @classmethod
    def of(cls, path: Path) -> "File":
        """The hash and size of the file at `path`."""
        with path.open("rb") as stream:
            return cls(hashlib.file_digest(stream, "sha256").hexdigest(), stream.tell())

    @classmethod
    def of_bytes(cls, data: bytes) -> "File":
        """The hash and size of `data`."""
        return cls(hashlib.sha256(data).hexdigest(), len(data))


EMPTY = File.of_bytes(b"")


def content_hash(value: Struct) -> str:
    """A struct's hash. It leaves out default values and the format's number, so later releases give the same."""
    typed = msgspec.json.decode(msgspec.json.encode(value), type=type(value))  # so that 0 and 0.0 hash alike
    # Python promises how it spells a float, and msgspec does not.
    text = json.dumps(typed, default=_set_fields, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return File.of_bytes(text.encode()).sha256


def _set_fields(value: Struct) -> dict[str, object]:
    defaults = _defaults(type(value))
    return {name: each for name, default in defaults.items() if (each := getattr(value, name)) != default}


@functools.cache
def _defaults(kind: type[Struct]) -> dict[str, object]:
    return {
        field.name: field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        for field in msgspec.structs.fields(kind)
        if field.name != "format"
    }


class _Versioned(Struct):
    format: int = 1


def decode(data: bytes, kind: type[T], what: str) -> T:
    """Read JSON as `kind`, ignoring unknown fields. `what` names the thing in errors."""
    try:
        version = msgspec.json.decode(data, type=_Versioned).format
        if version > FORMAT:
            raise NewerFormatError(f"{what} has format {version}, and this Shrinkship reads up to {FORMAT}: upgrade it")
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"{what} is not valid: {cause_of(error)}") from error
