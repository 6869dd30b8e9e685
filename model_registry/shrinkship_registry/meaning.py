"""What a family's outputs stand for, and how a contract records that. No I/O.

A contract's hash leaves out labels and the names of inputs and outputs, and installed apps pin that hash. So publishing
compares them with the earlier releases'. A family that differs gets a contract of its own, through marks: suffixes on
the contract's `meaning` text, such as " #labels=<SHA-256>", which change its hash.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.protocol.contract import Contract
from shrinkship_registry.records import FamilyRecord

# The assets whose line numbers are class or token numbers, by the names of their marks.
LISTS = {"labels": "labels.txt", "vocabulary": "vocabulary.txt"}
# What else people call them, as in classes.txt, label_map.json and tokenizer.json.
_OTHER_NAMES = {
    "labels": re.compile(r"(?i)label|class(es|.?names|.?list)|categor(y|ies)|synset"),
    "vocabulary": re.compile(r"(?i)vocab|token(s|izer)\."),
}
OUTPUTS = "outputs"  # the mark for the order of inputs and outputs
INPUT = "input:"
MAX_LIST_BYTES = 32 * 2**20

_NONE = "none"
_MARK = re.compile(rf" #({'|'.join(LISTS)}|{OUTPUTS})=([0-9a-f]{{64}}|{_NONE})")
_MARKS = re.compile(rf"(?:{_MARK.pattern}){{1,{len(LISTS) + 1}}}\Z")

Names = tuple[str, ...]
Reader = Callable[[File], bytes | None]


class Meaning(NamedTuple):
    """What one family's outputs stand for.

    For each kind of list in `LISTS` that it ships, `lists` has the lines and `assets` the file's name.
    """

    lists: Mapping[str, Names]
    ordered_names: Names = ()
    assets: Mapping[str, str] = {}


def declared(contract: Contract) -> Contract:
    """The contract as compression made it, without the marks that publishing may have added."""
    return replace(contract, meaning=_MARKS.sub("", contract.meaning))


def list_names(family: FamilyRecord) -> dict[str, str]:
    """For each kind of list that the family ships, the asset that holds it."""
    names = sorted(family.assets, key=lambda name: (name not in LISTS.values(), name))
    found = {kind: next(filter(pattern.search, names), None) for kind, pattern in _OTHER_NAMES.items()}
    return {kind: name for kind, name in found.items() if name}


def list_files(family: FamilyRecord) -> dict[str, File]:
    return {kind: family.assets[name] for kind, name in list_names(family).items()}


def ordered_names(family: FamilyRecord) -> Names:
    """The model's own names for its outputs and then its inputs, which apps pass and read by position."""
    if not family.input_names:
        return family.output_names
    outputs = family.output_names or ("",) * len(family.contract.outputs)
    return (*outputs, *(INPUT + name for name in family.input_names))


def meaning_of(family: FamilyRecord, read: Reader) -> Meaning:
    lists = {kind: lines_of(file, read) for kind, file in list_files(family).items()}
    return Meaning(lists, ordered_names(family), list_names(family))


def lines_of(file: File, read: Reader) -> Names:
    """A list's lines, whatever its line ends and byte order mark. Only CR and LF end a line, and not U+0085."""
    if file.size > MAX_LIST_BYTES or (data := read(file)) is None:
        return (f"unreadable file {file.sha256}",)
    text = data.decode(json.detect_encoding(data), "backslashreplace")
    lines = text.rstrip("\r\n").split("\n" if "\n" in text else "\r")
    return tuple(line.rstrip("\r") for line in lines)


def may_sign(asked: Contract, own: Contract, meaning: Meaning) -> bool:
    """Whether `asked` differs from the family's `own` contract only in marks that match the family's own lists."""
    lists = {kind: mark for kind, mark in marks_of(asked).items() if kind in LISTS}
    return declared(asked) == declared(own) and all(mark == digest(meaning, kind) for kind, mark in lists.items())


def marks_of(contract: Contract) -> dict[str, str]:
    return dict(_MARK.findall(contract.meaning[len(declared(contract).meaning) :]))


def with_marks(contract: Contract, meaning: Meaning, kinds: Iterable[str]) -> Contract:
    marks = "".join(f" #{kind}={digest(meaning, kind)}" for kind in sorted(kinds))
    return replace(contract, meaning=declared(contract).meaning + marks)


def digest(meaning: Meaning, kind: str) -> str:
    names = meaning.ordered_names if kind == OUTPUTS else meaning.lists.get(kind)
    return File.of_bytes(json.dumps(names).encode()).sha256 if names else _NONE


def moved_name(old: Names, new: Names) -> str | None:
    """A name that both have, at different positions. Names that an exporter has only renumbered have not moved."""
    if _numbering(old) == _numbering(new):
        return None
    return next((name for at, name in enumerate(new) if name and name in old and old[at : at + 1] != (name,)), None)


def _numbering(names: Names) -> list[tuple[str, int]]:
    """Each name's stem and the rank of its number, so that ("linear_1", "linear_2") equals ("linear_2", "linear_3")."""
    ends = [re.search(r"(?:^|_)([0-9]{1,9})\Z", name) for name in names]
    numbers = [int(end[1]) if end else 0 for end in ends]
    stems = [name[: end.start()] if end else name for name, end in zip(names, ends, strict=True)]
    ranks = {number: rank for rank, number in enumerate(sorted(set(numbers)))}
    return [(stem, ranks[number]) for stem, number in zip(stems, numbers, strict=True)]
