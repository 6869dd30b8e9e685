"""From the models of a device export and the server's answers to who gets what. No I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from msgspec import Struct, structs

from shrinkship.abis import describe_abis, group_by_runtimes, runtimes_for
from shrinkship.coverage.play_export import PhoneModel, Specs, word_key
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.runtimes import RUNTIMES
from shrinkship_registry.admin.selection import Hardware, Outcome, Placements
from shrinkship_registry.systems import BRIDGE_MIN_SDK, NO_BRIDGE

Status = Literal["served", "partly", "nothing", "unknown"]
# One way that a unit may be, as words: its RAM, its OS and its speed.
_Unit = tuple[str, str, str]


class ModelCoverage(Struct, frozen=True):
    """One row of the export. Where its units fare differently, cells list each value, and `units` says which is whose.

    The status is "partly" if only some units get a variant, and "unknown" if the export lacks what decides it.
    """

    brand: str
    device: str
    name: str
    form_factor: str
    chip: str
    min_ram_mb: int | None
    max_ram_mb: int | None
    os: str
    abi: str
    status: Status
    tier: str = ""
    release: str = ""
    variant: str = ""
    stepped_down: str = ""
    candidate: str = ""
    units: str = ""
    why: str = ""


class Group(Struct, frozen=True):
    """The models that fare alike."""

    models: int
    status: Status
    tier: str
    release: str
    variant: str
    stepped_down: str
    candidate: str
    why: str


class Coverage(Struct, frozen=True):
    """`left_out` counts the rows that the filters removed. `notes` say what was assumed, and what to do."""

    contract: str | None
    left_out: int
    statuses: dict[Status, int]
    groups: tuple[Group, ...]
    notes: tuple[str, ...]
    models: tuple[ModelCoverage, ...]

    def rows(self) -> tuple[list[str], list[tuple[object, ...]]]:
        """The columns, and a row for each model."""
        return list(ModelCoverage.__struct_fields__), list(map(structs.astuple, self.models))


def keep(models: Sequence[PhoneModel], form_factors: Sequence[str], min_sdk: int) -> list[PhoneModel]:
    """The models that can install the app, each with only the SDK levels on which it can."""
    keys = {each: word_key(each) for each in {model.form_factor for model in models}}
    wanted = set(map(word_key, form_factors))
    if absent := [each for each in form_factors if word_key(each) not in keys.values()]:
        listed = ", ".join(sorted(filter(None, keys))[:20]) or "none"
        raise InputError(f"no model has the form factor {absent[0]!r}; the export has {listed}")
    kept = []
    for model in models:
        if wanted and keys[model.form_factor] not in wanted:
            continue
        if min(model.specs.sdk_levels, default=min_sdk) >= min_sdk:
            kept.append(model)
        elif levels := tuple(level for level in model.specs.sdk_levels if level >= min_sdk):
            kept.append(model._replace(specs=model.specs._replace(sdk_levels=levels)))
    if not kept:
        raise InputError(f"none of these models runs SDK level {min_sdk} or later")
    return kept


def cover(models: Sequence[PhoneModel], left_out: int, ask: Callable[[tuple[Hardware, ...]], Placements]) -> Coverage:
    """`ask` is called once, with the distinct hardware."""
    hardware = {specs: specs.hardware() for specs in dict.fromkeys(model.specs for model in models)}
    distinct = tuple(dict.fromkeys(each for kinds in hardware.values() for each in kinds))
    answer = ask(distinct)
    placed = dict(zip(distinct, answer.placed, strict=True))
    # Far fewer models differ in what they are offered than in their specs.
    fates: dict[object, tuple[str, ...]] = {}
    cells = {}
    for specs, kinds in hardware.items():
        key = tuple((each.ram_mb, each.os, placed[each]) for each in kinds)
        if key not in fates:
            fates[key] = _fate(key, answer)
        ram, systems = specs.ram_mb or (None,), _either(each.os for each in kinds)
        cells[specs] = (specs.chip, ram[0], ram[-1], systems, specs.abi, *(fates[key] or _unasked(specs)))
    rows = tuple(ModelCoverage(*model[:4], *cells[model.specs]) for model in models)  # type: ignore[arg-type]
    alike = Counter((r.status, r.tier, r.release, r.variant, r.stepped_down, r.candidate, r.why) for r in rows)
    groups = tuple(Group(count, *fate) for fate, count in alike.most_common())
    statuses = dict(Counter(row.status for row in rows).most_common())
    return Coverage(answer.contract, left_out, statuses, groups, (*_advice(rows), *answer.caveats), rows)


def _fate(kinds: Sequence[tuple[int, str, tuple[int, ...]]], answer: Placements) -> tuple[str, ...]:
    """The cells of a `ModelCoverage` from its status on, or none for a model that could not be asked about."""
    units: dict[Outcome, list[_Unit]] = defaultdict(list)
    for ram_mb, system, indexes in kinds:
        for (slowest, fastest), index in zip(answer.speeds, indexes, strict=True):
            units[answer.outcomes[index]].append((f"{ram_mb} MB", system, f"speed {slowest}-{fastest}"))
    if not units:
        return ()
    served = [each.variant is not None for each in units]
    return (
        "served" if all(served) else "partly" if any(served) else "nothing",
        _either(each.tier or "(none)" for each in units),
        _either(str(each.release or "") for each in units),
        _either(each.variant or "(none)" for each in units),
        _either(each.stepped_down or "" for each in units),
        _either(f"{each.candidate}: {each.candidate_variant or '(none)'}" for each in units if each.candidate),
        _which_is_whose(units) if len(units) > 1 else "",
        _either(each.why for each in units),
    )


def _unasked(specs: Specs) -> tuple[str, ...]:
    if max(specs.sdk_levels, default=BRIDGE_MIN_SDK) < BRIDGE_MIN_SDK:
        return ("nothing", "(none)", "", "(none)", "", "", "", NO_BRIDGE)
    facts = {"RAM": specs.ram_mb, "ABI": specs.abi, "SDK level": specs.sdk_levels}
    lacking = " or ".join(name for name, value in facts.items() if not value)
    return ("unknown", "", "", "", "", "", "", f"the export gives no {lacking}")


def _which_is_whose(units: dict[Outcome, list[_Unit]]) -> str:
    everything = _axes([unit for own in units.values() for unit in own])
    parts = []
    for outcome, own in units.items():
        # Every combination of some sizes, systems and speeds can be named by those alone.
        boxes = [_axes(own)] if math.prod(map(len, _axes(own))) == len(own) else [_axes([unit]) for unit in own]
        words = (
            ", ".join("/".join(axis) for axis, whole in zip(box, everything, strict=True) if len(axis) < len(whole))
            for box in boxes
        )
        parts.append(f"{' or '.join(words)}: {outcome.variant or 'nothing'} in {outcome.tier or 'no tier'}")
    return "; ".join(parts)


def _axes(units: Sequence[_Unit]) -> list[list[str]]:
    return [list(dict.fromkeys(values)) for values in zip(*units, strict=True)]


def _either(values: Iterable[str]) -> str:
    return " | ".join(filter(None, dict.fromkeys(values)))


def _needs_another_runtime(row: ModelCoverage) -> bool:
    """Whether the model gets nothing, and the reason names a runtime that is not built for its ABI."""
    return row.status == "nothing" and any(name in row.why for name in RUNTIMES.keys() - runtimes_for(row.abi))


def _advice(rows: Sequence[ModelCoverage]) -> list[str]:
    notes = []
    wrong_abi = Counter(row.abi for row in rows if _needs_another_runtime(row))
    for runtimes, abis in group_by_runtimes(wrong_abi).items():
        notes.append(
            f"Models that get nothing and run only {describe_abis(abis)}: {sum(wrong_abi[abi] for abi in abis):,}. "
            f"They need a variant for {' or '.join(runtimes)} that fits, and that runtime in the app."
        )
    if count := sum(bool(row.units) for row in rows):
        notes.append(
            f"Models whose units may fare differently, by RAM, Android version or speed: {count:,}. The export does "
            "not say how many units are of each kind."
        )
    return [*notes, "These are counts of models, and say nothing of how many people have each."]
