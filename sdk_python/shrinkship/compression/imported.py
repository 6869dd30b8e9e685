"""Families of `.pte` and `.onnx` files that were made elsewhere."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shrinkship.compression.assembly import Assembly
from shrinkship.compression.data import Rows, Split
from shrinkship.compression.errors import ExportError
from shrinkship.compression.examiner import Examiner, as_outputs
from shrinkship.compression.export import runtime_of
from shrinkship.compression.selection import Candidate, Demand
from shrinkship.compression.signature import numbered
from shrinkship.compression.tasks import Classification, Task, gather_assets
from shrinkship.family import Family
from shrinkship.lab import running
from shrinkship_bridge.arrays import Array
from shrinkship_bridge.contract import Contract, TensorSpec
from shrinkship_bridge.errors import EngineError, InputError
from shrinkship_registry.tiers import Tier, check_tiers


def from_files(
    paths: Sequence[str | Path],
    val: Any,
    task: Task | None,
    tiers: Sequence[Tier],
    ranges: Sequence[tuple[float, float] | None] | None,
    assets: Mapping[str, str | Path] | None,
) -> Family:
    task, tiers, files = task or Classification(), check_tiers(tiers), [Path(path) for path in paths]
    if (missing := [str(path) for path in files if not path.is_file()]) or not files:
        raise InputError(f"no such model file: {', '.join(missing)}" if files else "give at least one model file")
    rows = Split(val, "val").read()
    examiner = Examiner(_contract(files[0], rows, task, ranges), task, rows)
    names = {}
    for path in files:
        try:
            measured = examiner.measure(path)
        except ExportError as error:
            raise ExportError(f"{path.name}: {error}") from error
        name = re.sub(r"[^A-Za-z0-9._-]+", "-", path.name).lstrip("._-")[-60:]
        names[Candidate(measured, (measured.stage("import", path.name, None, None, None),))] = name
    if len(set(names.values())) < len(names):
        raise InputError("the files need different names")
    best = max(each.metric for each in names)
    demands = [Demand(tier, tier.floor(best)) for tier in tiers]
    return Assembly(examiner, gather_assets(task, assets)).family(demands, list(names), names=names)


def _contract(path: Path, rows: Rows, task: Task, ranges: Sequence[tuple[float, float] | None] | None) -> Contract:
    """One row of `val` in, and whatever the first file makes of it out."""
    call = [np.ascontiguousarray(each.numpy()) for each in rows[:1].inputs]
    bounds = ranges or [None] * len(call)
    if len(bounds) != len(call) or any(
        each is None and a.dtype.kind == "i" for a, each in zip(call, bounds, strict=True)
    ):
        raise InputError(
            "give ranges=[(least, greatest), ...], with one for each integer input and None for the others: "
            "a token number past the end of a table can kill the app"
        )
    try:
        with running(runtime_of(path), path, call) as model:
            [outputs] = model.run([call])
    except EngineError as error:
        raise ExportError(f"{path.name} does not run on one row of val, {rows.form}: {error}") from error
    assert rows.labels is not None
    task.check(as_outputs(outputs), rows.labels, "val")
    inputs = map(_spec, rows.keywords or numbered("input", len(call)), call, bounds)
    return Contract(
        tuple(inputs), tuple(map(_spec, numbered("output", len(outputs)), outputs)), task.meaning, tuple(task.outcomes)
    )


def _spec(name: str, array: Array, bounds: tuple[float, float] | None = None) -> TensorSpec:
    dtype: Any = array.dtype.name
    return TensorSpec(name, dtype, array.shape, None, *bounds or ())
