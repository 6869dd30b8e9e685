"""What a family's outputs stand for, and how a contract records that. No I/O.

A contract's hash leaves out labels and the names of outputs, and installed apps pin that hash. So publishing compares
them with the earlier releases'. A family that differs gets a contract of its own, by marks at the end of the
contract's `meaning`, such as " #labels=<SHA-256>".
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from shrinkship_bridge.contract import Contract
from shrinkship_bridge.wire import File
from shrinkship_registry.records import FamilyRecord

# The assets whose line numbers are class or token numbers, by the names of their marks.
LISTS = {"labels": "labels.txt", "vocabulary": "vocabulary.txt"}
OUTPUTS = "outputs"
MAX_LIST_BYTES = 32 * 2**20

_NONE = "none"
_MARK = re.compile(rf" #({'|'.join(LISTS)}|{OUTPUTS})=([0-9a-f]{{64}}|{_NONE})")
_MARKS = re.compile(rf"(?:{_MARK.pattern}){{1,{len(LISTS) + 1}}}\Z")

Names = tuple[str, ...]
Reader = Callable[[File], bytes | None]


class Meaning(NamedTuple):
    """One family's. `lists` has the lines of those of `LISTS` that it ships."""

    lists: Mapping[str, Names]
    output_names: Names = ()


def declared(contract: Contract) -> Contract:
    """The contract as compression made it, without the marks that publishing may have added."""
    return replace(contract, meaning=_MARKS.sub("", contract.meaning))


def list_files(family: FamilyRecord) -> dict[str, File]:
    return {kind: family.assets[name] for kind, name in LISTS.items() if name in family.assets}


def meaning_of(family: FamilyRecord, read: Reader) -> Meaning:
    return Meaning({kind: lines_of(file, read) for kind, file in list_files(family).items()}, family.output_names)


def lines_of(file: File, read: Reader) -> Names:
    """The same whatever the line ends and the byte order mark. Other characters, such as U+0085, end no line."""
    if file.size > MAX_LIST_BYTES or (data := read(file)) is None:
        return (f"unreadable file {file.sha256}",)
    text = data.decode(json.detect_encoding(data), "backslashreplace")
    lines = text.rstrip("\r\n").split("\n" if "\n" in text else "\r")
    return tuple(line.rstrip("\r") for line in lines)


def may_sign(asked: Contract, own: Contract, meaning: Meaning) -> bool:
    """Whether a contract is a family's `own` but for marks, and those name the family's own lists."""
    lists = {kind: mark for kind, mark in marks_of(asked).items() if kind in LISTS}
    return declared(asked) == declared(own) and all(mark == digest(meaning, kind) for kind, mark in lists.items())


def marks_of(contract: Contract) -> dict[str, str]:
    return dict(_MARK.findall(contract.meaning[len(declared(contract).meaning) :]))


def with_marks(contract: Contract, meaning: Meaning, kinds: Iterable[str]) -> Contract:
    marks = "".join(f" #{kind}={digest(meaning, kind)}" for kind in sorted(kinds))
    return replace(contract, meaning=declared(contract).meaning + marks)


def digest(meaning: Meaning, kind: str) -> str:
    names = meaning.output_names if kind == OUTPUTS else meaning.lists.get(kind)
    return File.of_bytes(json.dumps(names).encode()).sha256 if names else _NONE
