"""Measures a model file as a device would run it, and scores it on real data."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from shrinkship.compression.data import Rows
from shrinkship.compression.errors import ExportError
from shrinkship.compression.export import runtime_of
from shrinkship.compression.hardware import widened
from shrinkship.compression.signature import calls
from shrinkship.compression.tasks import Task
from shrinkship.lab import Running, running
from shrinkship_bridge.arrays import Array
from shrinkship_bridge.contract import Contract
from shrinkship_bridge.errors import EngineError
from shrinkship_bridge.manifest import Sample, SignedVariant
from shrinkship_bridge.sample import kept_values, sample_inputs
from shrinkship_bridge.wire import File
from shrinkship_registry.delta import make_patch
from shrinkship_registry.records import Score, Stage

ROWS_AT_ONCE = 256
# Of an output's range. Integer kernels round differently from chip to chip; a wrong kernel is off by far more.
TOLERANCE = 0.15


@dataclass(frozen=True)
class Measured:
    """`signed` still lacks its name and threshold. `answers` are the file's, for all of `val`."""

    path: Path
    signed: SignedVariant
    score: Score
    download_bytes: int
    answers: Any

    def stage(self, name: str, detail: str, parameters: int | None, macs: int | None, delegated: float | None) -> Stage:
        signed = self.signed
        figures = signed.file.size, self.download_bytes, signed.peak_memory_bytes, signed.p50_ms, signed.p95_ms
        return Stage(name, detail, self.score, parameters, macs, *figures, delegated)


@dataclass(frozen=True)
class Examiner:
    contract: Contract
    task: Task
    val: Rows

    def measure(self, path: Path, known: Score | None = None) -> Measured:
        """Raises ExportError if the file does not run. A `known` score saves running it on `val`."""
        runtime, inputs = runtime_of(path), sample_inputs(self.contract, 0)
        try:
            with running(runtime, path, inputs) as model:
                sample, answers = self._sample(model), None if known else self._answers(model, self.val)
        except EngineError as error:
            raise ExportError(str(error)) from error
        score, timing = known or self.score(answers, self.val), model.timing
        signed = SignedVariant(
            name="unnamed",
            file=File.of(path),
            runtime=runtime,
            runtime_version=timing.runtime.version,
            backends=timing.runtime.backends,
            metric=score.value,
            peak_memory_bytes=timing.peak_memory_bytes,
            p50_ms=round(timing.p50_ms, 5),
            p95_ms=round(timing.p95_ms, 5),
            lab_speed=round(timing.speed, 2),
            sample=sample,
        )
        return Measured(path, signed, score, patch_bytes(None, path), answers)

    def answers(self, path: Path, rows: Rows) -> Any:
        with running(runtime_of(path), path, sample_inputs(self.contract, 0)) as model:
            return self._answers(model, rows)

    def score(self, answers: Any, rows: Rows) -> Score:
        assert rows.labels is not None
        return self.task.score(answers, rows.labels)

    def _answers(self, model: Running, rows: Rows) -> Any:
        def outputs(chunk: Rows) -> Any:
            columns = zip(*model.run(list(calls(self.contract, chunk.inputs))), strict=True)
            return as_outputs([np.concatenate(column)[: len(chunk)] for column in columns])

        return joined(self.task.answer(outputs(chunk)) for chunk in rows.chunks(ROWS_AT_ONCE))

    def _sample(self, model: Running) -> Sample:
        for seed in range(0, 80, 10):
            [outputs] = model.run([sample_inputs(self.contract, seed)])
            if [each.shape for each in outputs] != [spec.shape for spec in self.contract.outputs]:
                raise ExportError(
                    f"the file gives {[each.shape for each in outputs]}, which is not the contract's shape"
                )
            if all(np.isfinite(each).all() for each in outputs):
                kept = tuple(tuple(float(f"{value:.4g}") for value in kept_values(each)) for each in outputs)
                ranges = (max(np.ptp(each.astype(float)), np.abs(each.astype(float)).max(), 1e-3) for each in outputs)
                return Sample(seed, kept, tuple(float(f"{TOLERANCE * each:.2g}") for each in ranges))
        raise ExportError("the file gives NaN or infinity on synthetic input, so no device could try it")


def as_outputs(arrays: list[Array]) -> Any:
    """A file's outputs in the form that tasks take."""
    if not all(np.isfinite(each).all() for each in arrays):
        raise ExportError("the file gives NaN or infinity on real data")
    tensors = tuple(map(torch.from_numpy, arrays))
    return widened(tensors if len(tensors) > 1 else tensors[0])


def joined(parts: Iterable[Any]) -> Any:
    return tree_map(lambda *pieces: torch.cat(pieces), *parts)


def patch_bytes(base: Path | None, target: Path) -> int:
    with TemporaryDirectory() as folder:
        return make_patch(base, target, Path(folder) / "patch").size
