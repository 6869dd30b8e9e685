"""Families of `.pte` and `.onnx` files that were made elsewhere."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from shrinkship.compression.arguments import checked
from shrinkship.compression.data import Rows, Split
from shrinkship.compression.errors import ExportError
from shrinkship.compression.export import EXPORTERS, describe
from shrinkship.compression.export.contract import numbered
from shrinkship.compression.export.onnx.imports import write_self_contained as write_self_contained
from shrinkship.compression.from_files.input_order import bind, shared_order
from shrinkship.compression.outputs.agreement import Agreement, default_limit
from shrinkship.compression.tasks.assets import gather_assets
from shrinkship.compression.tasks.base import Task
from shrinkship.compression.variants.build_family import FamilyBuilder
from shrinkship.compression.variants.choose import Candidate, TierTarget, targets_of
from shrinkship.compression.variants.compare import check_compatible, swapped_outputs
from shrinkship.compression.variants.evaluate import Evaluator, as_outputs, for_task, run_isolated
from shrinkship.family_files import Built, FamilyFiles
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.protocol.contract import Contract, TensorSpec
from shrinkship_bridge.protocol.runtimes import runtime_of
from shrinkship_bridge.runtimes.inputs import Array
from shrinkship_bridge.runtimes.sample import sample_inputs
from shrinkship_registry.meaning import moved_name
from shrinkship_registry.tiers import Tier

Range = tuple[float, float] | None
MAX_PERMUTATIONS, ORDER_ROWS = 24, 256  # how many input orders `_check_input_order` tries, and on how many rows


@dataclass(frozen=True)
class _ImportedFile:
    """A file at its `source`, and the copy that is `stored`. `by_name` is whether its inputs were matched by name."""

    source: Path
    stored: Path
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    by_name: bool


def from_files(
    paths: Sequence[str | Path],
    val: Any,
    task: Task | None,
    tiers: Sequence[Tier],
    ranges: Sequence[Range] | Mapping[str, Range] | None,
    assets: Mapping[str, str | Path] | None,
    previous: FamilyFiles | None,
    max_deviation: float | None,
) -> Built:
    task, tiers = checked(task, tiers, previous, max_deviation)
    sources = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | Path) else paths)]
    if (missing := [str(path) for path in sources if not path.is_file()]) or not sources:
        raise InputError(f"no such model file: {', '.join(missing)}" if sources else "give at least one model file")
    if len({_variant_name(each) for each in sources}) < len(sources):
        raise InputError("the files need different names")
    asset_files, given = gather_assets(task, assets), Split(val, "val").read()
    with TemporaryDirectory() as folder:
        rows, files = _align_inputs(sources, given, Path(folder), previous)
        own_names = _output_names(files), () if rows.keywords else next((f.inputs for f in files if f.inputs), ())
        evaluator = Evaluator(_contract(files[0], rows, task, _ranges(ranges, given, rows)), task, rows)
        candidates = {_candidate(evaluator, each): each for each in files}
        # Of files that score alike, the largest has most likely lost the least.
        best = max(candidates, key=lambda each: (each.metric, each.measured.signed.file.size))
        targets = targets_of(tiers, task, best.metric)
        limit = max_deviation or default_limit(best.metric, max(each.floor for each in targets))
        with run_isolated(best.measured.path, sample_inputs(evaluator.contract, 0)) as model:
            agreement = Agreement.find(task, rows, functools.partial(evaluator.run, model), limit, own_names)
        evaluator = dataclasses.replace(evaluator, agreement=agreement)
        check_compatible(evaluator, previous)
        notes = _compare_with_best(evaluator, candidates, best, targets)
        names = {candidate: _variant_name(file.source) for candidate, file in candidates.items()}
        return FamilyBuilder(evaluator, asset_files).build(targets, list(names), notes, previous=previous, names=names)


@contextlib.contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ExportError, InputError) as error:
        raise type(error)(f"{path.name}: {error}") from error


def _align_inputs(
    sources: Sequence[Path], given: Rows, folder: Path, previous: FamilyFiles | None
) -> tuple[Rows, list[_ImportedFile]]:
    """Choose one order of the inputs. Returns the data in that order, and copies of the files that take it."""
    described, orders = {}, {}
    for path in sources:
        with _errors_naming(path):
            described[path] = describe(path)
            names = described[path].inputs
            # Without names in the data, the first file that has some says what each position is.
            keywords = given.keywords or next((each.inputs for each in described.values() if each.inputs), ())
            orders[path] = bind(keywords, names) if given.keywords or set(names) == set(keywords) else None
    exporters = {path: EXPORTERS[runtime_of(path)] for path in sources}
    fixed = [own for path, own in orders.items() if not exporters[path].reorders_inputs]
    reorderable = [own for path, own in orders.items() if exporters[path].reorders_inputs]
    shipped = tuple(spec.name for spec in previous.contract.inputs) if previous else ()
    if given.keywords:
        order = shared_order(fixed, reorderable, given.keywords, shipped)
    else:
        order = next(filter(None, orders.values()), ())
    files = []
    for index, path in enumerate(sources):
        own, stored = orders[path], folder / f"{index}{path.suffix.lower()}"
        with _errors_naming(path):
            if own and (set(own) != set(order) or (own != order and own in fixed)):
                raise InputError(f"it takes {', '.join(own)}, and another of the files takes {', '.join(order)}")
            inputs = described[path].inputs
            exporters[path].copy(path, stored, [inputs[own.index(key)] for key in order] if own else ())
        files.append(
            _ImportedFile(
                path, stored, described[path].inputs, described[path].outputs, by_name=bool(own and given.keywords)
            )
        )
    if not given.keywords:
        return given, files
    return Rows(tuple(given.inputs[given.keywords.index(key)] for key in order), given.labels, order), files


def _output_names(files: Sequence[_ImportedFile]) -> tuple[str, ...]:
    for ours, theirs in itertools.combinations(files, 2):
        if name := moved_name(ours.outputs, theirs.outputs):
            raise InputError(
                f"{ours.source.name} gives {', '.join(ours.outputs)}, and {theirs.source.name} gives "
                f"{', '.join(theirs.outputs)}. An app reads outputs by position, so export {name!r} at one position."
            )
    return next((each.outputs for each in files if each.outputs), ())


def _ranges(ranges: Sequence[Range] | Mapping[str, Range] | None, given: Rows, rows: Rows) -> list[Range]:
    """The declared range of each input of `rows`. A list of `ranges` is in the order of the data as it was `given`."""
    keys = given.keywords or numbered("input", len(given.inputs))
    ranges = ranges.tolist() if isinstance(ranges, np.ndarray) else ranges
    if not isinstance(ranges, Mapping):
        if ranges and len(ranges) != len(keys):
            raise InputError(f"ranges= has {len(ranges)} entries, and val has {len(keys)} input(s)")
        ranges = dict(zip(keys, ranges or (), strict=False))
    if unknown := [key for key in ranges if key not in keys]:
        raise InputError(f"ranges= names {unknown[0]!r}, and the inputs of val are {', '.join(keys)}")
    found: list[Range] = []
    for key, values in zip(rows.keywords or keys, rows.inputs, strict=True):
        match ranges.get(key):
            case None if values.numpy().dtype.kind != "i":
                found.append(None)
            case (low, high) if all(map(np.isreal, (low, high))) and -math.inf < low <= high < math.inf:
                found.append((float(low), float(high)))
            case _:
                raise InputError(
                    f"{key} needs its least and greatest value, as in ranges=[(0, 7999)], with None for an input "
                    "that holds no integers: a token number past the end of a table can kill the app"
                )
    return found


def _contract(file: _ImportedFile, rows: Rows, task: Task, ranges: Sequence[Range]) -> Contract:
    """The contract: inputs shaped like one row of `val`, and outputs like those that `file` gives for it."""
    call = [np.ascontiguousarray(each.numpy()) for each in rows[:1].inputs]
    try:
        with run_isolated(file.stored, call) as model:
            outputs = model.first_outputs
    except ExportError as error:
        raise ExportError(
            f"{file.source.name} does not run alone on one row of val, {rows.signature}: {error}"
        ) from error
    assert rows.labels is not None
    task.check(for_task(as_outputs([outputs])), rows.labels, "val")
    inputs = map(_spec, rows.keywords or numbered("input", len(call)), call, ranges)
    return Contract(
        tuple(inputs), tuple(map(_spec, numbered("output", len(outputs)), outputs)), task.meaning, tuple(task.outcomes)
    )


def _spec(name: str, array: Array, bounds: Range = None) -> TensorSpec:
    dtype: Any = array.dtype.name
    return TensorSpec(name, dtype, array.shape, None, *bounds or ())


def _candidate(evaluator: Evaluator, file: _ImportedFile) -> Candidate:
    with _errors_naming(file.source):
        if not file.by_name:
            _check_input_order(evaluator, file.stored)
        measured = evaluator.measure(file.stored)
    stage = measured.stage("import", file.source.name, None, None, None)
    return Candidate(measured, (stage,), imported=File.of(file.source).sha256)


def _check_input_order(evaluator: Evaluator, path: Path) -> None:
    """Refuse a file that scores clearly better with its inputs permuted.

    Inputs of the same dtype and shape can be swapped without any error from the runtime.
    """
    rows, specs = evaluator.val.sample(ORDER_ROWS), evaluator.contract.inputs
    forms = [(spec.dtype, spec.shape) for spec in specs]
    alike = [[at for at, each in enumerate(forms) if each == form] for form in dict.fromkeys(forms)]
    orders = (
        [dict(zip(group, moved, strict=True)).get(at, at) for at in range(len(specs))]
        for group in alike
        for moved in itertools.islice(itertools.permutations(group), 1, MAX_PERMUTATIONS)
    )
    scores = []
    for order in itertools.chain([list(range(len(specs)))] if len(alike) < len(specs) else [], orders):
        contract = Contract(tuple(specs[at] for at in order), evaluator.contract.outputs)
        moved = Rows(tuple(rows.inputs[at] for at in order), rows.labels)
        with contextlib.suppress(ExportError):  # a wrong order may fail, as when tokens index a smaller table
            answers = dataclasses.replace(evaluator, contract=contract).answers(path, moved)
            scores.append((evaluator.score(answers, rows), order))
    given = next((score for score, order in scores if order == sorted(order)), None)
    for score, order in sorted(scores, key=lambda pair: -pair[0].value)[:1]:
        if given is None or score.low > given.high:
            raise InputError(
                f"it scores {score.value:.4f} on the inputs in the order {', '.join(specs[at].name for at in order)}, "
                f"and {f'{given.value:.4f}' if given else 'fails'} in val's order. Give val in the file's order."
            )


def _compare_with_best(
    evaluator: Evaluator, candidates: Mapping[Candidate, _ImportedFile], best: Candidate, targets: Sequence[TierTarget]
) -> list[str]:
    """Returns a note for each file that is under every floor.

    Raises InputError if any other file's outputs disagree with those of `best`, since either may be the wrong one.
    """
    agreement, notes = evaluator.agreement, []
    assert agreement
    for candidate, file in candidates.items():
        if not any(target.meets_floor(candidate) for target in targets):
            notes.append(
                f"{file.source.name} is left out: it scores {candidate.metric:.4f}, which is under every floor."
            )
        elif candidate is not best and agreement.reference:
            outputs, pair = evaluator.outputs(file.stored, agreement.rows), (file, candidates[best])
            both = " and ".join(each.source.name for each in pair)
            if swapped := swapped_outputs(outputs, agreement.reference):
                raise InputError(f"{both} give their outputs in different orders: {swapped[0]} and {swapped[1]}")
            if (deviation := agreement.deviation(lambda _: outputs)).too_far:  # noqa: B023
                raise InputError(
                    f"{both} disagree where the metric does not look: {deviation}. Give a task whose metric "
                    "reads every output, or a larger max_deviation."
                )
    return notes


def _variant_name(path: Path) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", path.name).lstrip("._-")[-60:]
