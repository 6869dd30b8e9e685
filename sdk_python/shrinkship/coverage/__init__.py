"""The coverage report: which phone models of a device export get which variant. This module does no I/O."""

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
# A unit is one configuration in which a phone model may be sold: its RAM, its OS and its speed, as words.
_Unit = tuple[str, str, str]


class ModelCoverage(Struct, frozen=True):
    """One phone model of the export, and what it is offered.

    A model's units may differ in RAM, Android version or speed. Where they get different offers, a cell lists each
    value, as in "entry | flagship".

    Attributes:
        brand: The export's brand.
        device: The export's code name for the model.
        name: The name that it is sold under.
        form_factor: Such as "Phone" or "Tablet".
        chip: The chip's model, without its maker.
        min_ram_mb: The least RAM in the export, in its own megabytes, or None if it gives none.
        max_ram_mb: The most.
        os: The Android versions.
        abi: The ABI that an app runs as.
        status: "served" if every unit gets a variant of the stable release, "partly" if some do, "nothing" if none
            does, and "unknown" if the export lacks the model's RAM, ABIs or SDK levels.
        tier: The tier that it lands in.
        release: The number of that tier's stable release.
        variant: Its first choice of that release's variants.
        stepped_down: The lower tier whose floor that variant meets, if none fits that meets its own tier's.
        candidate: The tier's candidate release and the first choice in it, as in "3: small".
        units: Which units get what, if they differ.
        why: Why it gets no variant.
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


class CoverageGroup(Struct, frozen=True):
    """The phone models that get the same offer. `models` counts them, and the rest is as in `ModelCoverage`."""

    models: int
    status: Status
    tier: str
    release: str
    variant: str
    stepped_down: str
    candidate: str
    why: str


class Coverage(Struct, frozen=True):
    """Which phone models get which variant, as `Client.coverage_report` returns it. It counts models, not people.

    Attributes:
        contract: The hash of the contract whose rollout was used, if there is one.
        left_out: How many models `form_factors` and `min_sdk` removed.
        statuses: How many models have each status, most first.
        groups: The models that get the same offer, largest group first.
        notes: What was assumed, and what to do about the models that get nothing.
        models: A row for each model, in the export's order.
    """

    contract: str | None
    left_out: int
    statuses: dict[Status, int]
    groups: tuple[CoverageGroup, ...]
    notes: tuple[str, ...]
    models: tuple[ModelCoverage, ...]

    def rows(self) -> tuple[list[str], list[tuple[object, ...]]]:
        """The names of the columns, and a tuple of cells for each phone model."""
        return list(ModelCoverage.__struct_fields__), list(map(structs.astuple, self.models))


def filter_models(models: Sequence[PhoneModel], form_factors: Sequence[str], min_sdk: int) -> list[PhoneModel]:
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


def build_coverage(
    models: Sequence[PhoneModel], left_out: int, place: Callable[[tuple[Hardware, ...]], Placements]
) -> Coverage:
    """The report on `models`. `place` asks the server, and is called once, with the distinct hardware."""
    hardware = {specs: specs.hardware() for specs in dict.fromkeys(model.specs for model in models)}
    distinct = tuple(dict.fromkeys(each for kinds in hardware.values() for each in kinds))
    answer = place(distinct)
    placed = dict(zip(distinct, answer.placed, strict=True))
    # Many specs get the same offers, so the cells are worked out once for each distinct set of offers.
    cells_by_outcome: dict[object, tuple[str, ...]] = {}
    cells = {}
    for specs, kinds in hardware.items():
        key = tuple((each.ram_mb, each.os, placed[each]) for each in kinds)
        if key not in cells_by_outcome:
            cells_by_outcome[key] = _outcome_cells(key, answer)
        ram, systems = specs.ram_mb or (None,), _join_distinct(each.os for each in kinds)
        cells[specs] = (
            specs.chip,
            ram[0],
            ram[-1],
            systems,
            specs.abi,
            *(cells_by_outcome[key] or _cells_without_hardware(specs)),
        )
    rows = tuple(ModelCoverage(*model[:4], *cells[model.specs]) for model in models)  # type: ignore[arg-type]
    counts = Counter((r.status, r.tier, r.release, r.variant, r.stepped_down, r.candidate, r.why) for r in rows)
    groups = tuple(CoverageGroup(count, *outcome) for outcome, count in counts.most_common())
    statuses = dict(Counter(row.status for row in rows).most_common())
    return Coverage(answer.contract, left_out, statuses, groups, (*_advice(rows), *answer.caveats), rows)


def _outcome_cells(kinds: Sequence[tuple[int, str, tuple[int, ...]]], answer: Placements) -> tuple[str, ...]:
    """The cells of a `ModelCoverage` from its status on. Empty if the model has no hardware to ask the server about."""
    units: dict[Outcome, list[_Unit]] = defaultdict(list)
    for ram_mb, system, indexes in kinds:
        for (slowest, fastest), index in zip(answer.speeds, indexes, strict=True):
            units[answer.outcomes[index]].append((f"{ram_mb} MB", system, f"speed {slowest}-{fastest}"))
    if not units:
        return ()
    served = [each.variant is not None for each in units]
    return (
        "served" if all(served) else "partly" if any(served) else "nothing",
        _join_distinct(each.tier or "(none)" for each in units),
        _join_distinct(str(each.release or "") for each in units),
        _join_distinct(each.variant or "(none)" for each in units),
        _join_distinct(each.stepped_down or "" for each in units),
        _join_distinct(f"{each.candidate}: {each.candidate_variant or '(none)'}" for each in units if each.candidate),
        _describe_units(units) if len(units) > 1 else "",
        _join_distinct(each.why for each in units),
    )


def _cells_without_hardware(specs: Specs) -> tuple[str, ...]:
    if max(specs.sdk_levels, default=BRIDGE_MIN_SDK) < BRIDGE_MIN_SDK:
        return ("nothing", "(none)", "", "(none)", "", "", "", NO_BRIDGE)
    facts = {"RAM": specs.ram_mb, "ABI": specs.abi, "SDK level": specs.sdk_levels}
    lacking = " or ".join(name for name, value in facts.items() if not value)
    return ("unknown", "", "", "", "", "", "", f"the export gives no {lacking}")


def _describe_units(units: dict[Outcome, list[_Unit]]) -> str:
    """Which units get which outcome, as in "4096 MB: small in entry; 6144 MB/8192 MB: large in flagship".

    Of RAM, OS and speed, only those that tell the units apart are named.
    """
    everything = _distinct_values([unit for own in units.values() for unit in own])
    parts = []
    for outcome, own in units.items():
        # If the units are every combination of their RAM sizes, systems and speeds, one phrase names them all.
        groups = (
            [_distinct_values(own)]
            if math.prod(map(len, _distinct_values(own))) == len(own)
            else [_distinct_values([unit]) for unit in own]
        )
        words = (
            ", ".join("/".join(axis) for axis, whole in zip(group, everything, strict=True) if len(axis) < len(whole))
            for group in groups
        )
        parts.append(f"{' or '.join(words)}: {outcome.variant or 'nothing'} in {outcome.tier or 'no tier'}")
    return "; ".join(parts)


def _distinct_values(units: Sequence[_Unit]) -> list[list[str]]:
    return [list(dict.fromkeys(values)) for values in zip(*units, strict=True)]


def _join_distinct(values: Iterable[str]) -> str:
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
