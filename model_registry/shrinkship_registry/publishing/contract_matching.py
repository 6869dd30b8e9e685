"""Which of a model's contracts a family belongs to, by what its outputs stand for. No I/O."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.contract import Contract
from shrinkship_registry.meaning import (
    INPUT,
    LISTS,
    OUTPUTS,
    Meaning,
    Names,
    declared,
    digest,
    marks_of,
    may_sign,
    moved_name,
    with_marks,
)

_WAY = "publish with new_contract=True (--new-contract), and give the next app a new device.json"
_AMBIGUOUS = (
    "the model's contracts differ in the order of their inputs or outputs, and this family's names do not say "
    f"which order it has; name them as an earlier release does, or {_WAY}"
)


class Established(NamedTuple):
    """The lists and names that a contract's releases have fixed, each with the number of a release that has it.

    Apps may count on being given the `required` lists. `has_family` says that this very family is one of the releases.
    """

    contract: Contract
    lists: Mapping[str, tuple[int, Names]]
    required: Mapping[str, int]
    ordered_names: Mapping[Names, int]
    has_family: bool = False


def match_contract(own: Contract, meaning: Meaning, earlier: Sequence[Established], new_contract: bool) -> Contract:
    """The contract that a family is released under: one of the `earlier` if it fits, or else a new one if allowed.

    `earlier` are those of the model's contracts that differ from `own` in their marks at most, newest first.
    """
    own = own if may_sign(own, own, meaning) else declared(own)
    # A list that appears for the first time shows no change, unless the publisher or a sibling contract suggests one.
    suspect = {kind for kind in LISTS if new_contract or kind in marks_of(own) or _unlike_any(kind, meaning, earlier)}
    differences = [_differences(meaning, each, suspect) for each in earlier]
    fitting = [each for each, found in zip(earlier, differences, strict=True) if not found]
    most = max((_evidence(meaning, each) for each in fitting), default=None)
    best = [each.contract for each in fitting if _evidence(meaning, each) == most]
    if len(best) == 1:
        return best[0]
    if not new_contract:
        raise InputError(_AMBIGUOUS if best else _refusal(earlier, differences))
    if all(each.contract != own for each in earlier):
        return own
    return with_marks(own, meaning, {kind for found in differences for kind in found} | ({OUTPUTS} if best else set()))


def _unlike_any(kind: str, meaning: Meaning, earlier: Sequence[Established]) -> bool:
    return any(kind in each.lists and each.lists[kind][1] != meaning.lists.get(kind) for each in earlier)


def _differences(meaning: Meaning, contract: Established, suspect: set[str]) -> dict[str, str]:
    """Why the family does not belong to this contract, in words for each kind of mark."""
    found = {}
    for kind, asset in (LISTS | dict(meaning.assets)).items():
        lines, before = meaning.lists.get(kind), contract.lists.get(kind)
        if lines is None:
            if kind in contract.required:
                found[kind] = f"it has no {asset}, and release {contract.required[kind]} has one"
        elif before is None:
            if kind in suspect or kind in marks_of(contract.contract):
                found[kind] = f"it has a {asset}, and the earlier releases have none"
        elif lines != before[1]:
            found[kind] = _first_change(asset, lines, *before)
    for names, release in contract.ordered_names.items():
        if name := moved_name(names, meaning.ordered_names):
            at, was = meaning.ordered_names.index(name), names.index(name)
            found[OUTPUTS] = (
                f"its input {_quoted(name.removeprefix(INPUT))} has another position than in release {release}"
                if name.startswith(INPUT)
                else f"{_quoted(name)} is its output {at}, and output {was} of release {release}"
            )
    return found


def _evidence(meaning: Meaning, contract: Established) -> tuple[bool, int, int, bool]:
    """A sort key for how well a family matches a contract, to choose among several that it does not contradict."""
    placed = {each for names in contract.ordered_names for each in enumerate(names)}
    marks = marks_of(contract.contract)
    return (
        contract.has_family,
        len(placed.intersection(enumerate(meaning.ordered_names))) + len(meaning.lists.keys() & contract.lists.keys()),
        len(marks.keys() & LISTS.keys()),
        marks.get(OUTPUTS) == digest(meaning, OUTPUTS),
    )


def _refusal(earlier: Sequence[Established], differences: Sequence[dict[str, str]]) -> str:
    if not earlier:
        return f"this family changes the model's contract, so no installed app would get it; if that is meant, {_WAY}"
    # Of the nearest contracts, one that has lists can name the line that differs.
    nearest, _ = min(zip(differences, earlier, strict=True), key=lambda pair: (len(pair[0]), -len(pair[1].lists)))
    return f"installed apps would misread this family: {'; '.join(nearest.values())}. If that is meant, {_WAY}"


def _first_change(asset: str, lines: Names, release: int, before: Names) -> str:
    pairs = enumerate(zip_longest(lines, before), 1)
    at, now, was = next((at, now, was) for at, (now, was) in pairs if now != was)
    return f"line {at} of its {asset} is {_quoted(now)}, and that of release {release} is {_quoted(was)}"


def _quoted(name: str | None) -> str:
    return "missing" if name is None else repr(name[:80])
