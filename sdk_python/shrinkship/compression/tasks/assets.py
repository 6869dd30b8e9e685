"""The files that ship with a model: labels, a vocabulary, and the user's own."""

from collections.abc import Mapping, Sequence, Set
from pathlib import Path

import msgspec

from shrinkship.compression.tasks.base import Task
from shrinkship_bridge.errors import InputError, refuse_secrets
from shrinkship_bridge.protocol.basics import NAME_RULE, Name
from shrinkship_bridge.redaction import KEY, secret_in

MAX_KEY_BYTES = 20_000

# Names in the order of their numbers, or a mapping between names and numbers in either direction.
Labels = Sequence[str] | Mapping[str, int] | Mapping[int, str]


def gather_assets(task: Task, files: Mapping[str, str | Path] | None) -> dict[str, bytes]:
    """The task's own assets, and the user's files."""
    refuse_secrets(assets=files)
    try:
        given = {name: Path(path).expanduser().read_bytes() for name, path in (files or {}).items()}
        assets = {**task.assets, **given}
        msgspec.convert([*assets, *task.outcomes], list[Name])
    except OSError as error:
        raise InputError(f"cannot read the asset {error.filename}: {error.strerror}") from error
    except msgspec.ValidationError as error:
        raise InputError(f"name assets and outcomes with {NAME_RULE}") from error
    if keys := [name for name, each in assets.items() if len(each) < MAX_KEY_BYTES and secret_in(each) == KEY]:
        raise InputError(f"the asset {keys[0]} holds a private key, and every device would get it")
    return assets


def read_words(path: Path) -> list[str]:
    """The lines of a vocabulary file. Trailing blanks are dropped; leading or lone ones may be part of a token."""
    refuse_secrets(vocabulary=path)
    try:
        lines = path.read_text("utf-8-sig").rstrip(" \t\n").split("\n")
    except OSError as error:
        raise InputError(f"cannot read the vocabulary {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"the vocabulary {path} is not UTF-8 text: save it as UTF-8") from error
    return [line.rstrip(" \t") or line for line in lines]


def as_lines(given: Labels) -> bytes:
    if isinstance(given, str | Set):
        raise InputError(f"give the labels as a list in the order of their numbers, not as a {type(given).__name__}")
    words = [str(each) for each in given]
    if isinstance(given, Mapping):
        numbered = {str(b): str(a) for a, b in given.items()}
        if not all(each.isdecimal() for each in numbered):
            numbered = {str(a): str(b) for a, b in given.items()}
        if numbered.keys() != {str(number) for number in range(len(given))}:
            raise InputError(f"a mapping of {len(given)} labels must number them from 0 to {len(given) - 1}")
        words = [numbered[str(number)] for number in range(len(given))]
    if any("\n" in word or "\r" in word for word in words):
        raise InputError("a word or label cannot hold a line break")
    return "".join(f"{word}\n" for word in words).encode()
