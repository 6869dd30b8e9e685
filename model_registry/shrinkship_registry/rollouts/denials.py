"""Adding and lifting denials, spelled as profiles spell things. No I/O."""

import re
from collections.abc import Collection

from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.offer import MAX_DENIED
from shrinkship_bridge.protocol.profile import slug
from shrinkship_registry.admin.rollouts import Denial, Deny, normalized

Denials = tuple[Denial, ...]


def deny(denials: Denials, change: Deny, variants: Collection[str]) -> Denials:
    """`variants` are the names that the change can mean."""
    denial = _denial(change, variants)
    if any(_key(each) == _key(denial) for each in denials):
        return denials
    if len(denials) >= MAX_DENIED:
        raise InputError(f"a contract has at most {MAX_DENIED} denials; lift some first")
    return (*denials, denial)


def allow(denials: Denials, change: Deny, variants: Collection[str]) -> Denials:
    denial = _denial(change, variants)
    kept = tuple(each for each in denials if _key(each) != _key(denial))
    if kept == denials:
        others = "; ".join(each.summary for each in denials if each.variant == denial.variant)
        raise InputError(f"there is no denial of {denial.summary}" + (f", only of {others}" if others else ""))
    return kept


def _key(denial: Denial) -> tuple[object, ...]:
    return denial.variant, denial.release, normalized(denial.chip or ""), normalized(denial.os or "")


def _denial(change: Deny, variants: Collection[str]) -> Denial:
    if change.chip is None and change.os is None:
        raise InputError("name a chip, an OS version, or both")
    alike = [each for each in variants if each.lower() == change.variant.lower()]
    if change.variant not in variants and len(alike) != 1:
        raise InputError(f"there is no variant {change.variant!r}; the variants are {', '.join(sorted(variants))}")
    return Denial(
        change.variant if change.variant in variants else alike[0],
        None if change.chip is None else _chip(change.chip),
        None if change.os is None else _os(change.os),
        change.release,
    )


def _chip(text: str) -> str:
    if not normalized(text):
        raise InputError(f"{text!r} is no chip's name")
    return slug(text)


def _os(text: str) -> str:
    found = re.fullmatch(r"([a-z][a-z_-]*?)[_-]*([0-9]+)", slug(text))
    if not found:
        raise InputError(f"devices tell only their OS and its major version, such as 'android 14', and not {text!r}")
    return f"{found[1]}-{found[2]}"
