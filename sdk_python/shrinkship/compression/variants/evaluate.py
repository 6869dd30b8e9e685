"""Measures a model file as a device would run it, and scores it on real data."""

import contextlib
import functools
import math
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from shrinkship.compression.data import Rows
from shrinkship.compression.errors import ExportError, missing_operator
from shrinkship.compression.export import describe
from shrinkship.compression.export.contract import as_calls
from shrinkship.compression.graph.run import to_float32
from shrinkship.compression.outputs.agreement import MAX_OUTPUT_ELEMENTS, Agreement, Deviation, Outputs
from shrinkship.compression.tasks.base import Task
from shrinkship.compression.variants.trial_bounds import TOLERANCE
from shrinkship.compression.variants.trial_sample import make_sample
from shrinkship.isolated_runtime import IsolatedModel, load_isolated
from shrinkship_bridge.errors import EngineError, InputError
from shrinkship_bridge.protocol.basics import File
from shrinkship_bridge.protocol.contract import Contract
from shrinkship_bridge.protocol.manifest import Sample, SignedVariant
from shrinkship_bridge.protocol.runtimes import runtime_of
from shrinkship_bridge.runtimes.inputs import Array
from shrinkship_bridge.runtimes.sample import passes, sample_inputs
from shrinkship_registry.delta import make_patch
from shrinkship_registry.records import Score, Stage

ROWS_AT_ONCE = 256
SAMPLE_ROWS = 64  # real rows that give the trial its input ranges, and outputs that its check should reject


@dataclass(frozen=True)
class Measured:
    """A file's measurements. `signed` has no name or threshold yet. `answers` are the file's, for all of `val`."""

    path: Path
    signed: SignedVariant
    score: Score
    download_bytes: int
    answers: Any
    deviation: Deviation = field(default_factory=Deviation)

    def stage(self, name: str, detail: str, parameters: int | None, macs: int | None, delegated: float | None) -> Stage:
        signed = self.signed
        figures = signed.file.size, self.download_bytes, signed.peak_memory_bytes, signed.p50_ms, signed.p95_ms
        return Stage(name, detail, self.score, parameters, macs, *figures, delegated)


@dataclass(frozen=True)
class Evaluator:
    """Runs model files in a separate process, and scores them on `val`.

    Its methods raise ExportError if the file does not run. Without an `agreement`, no deviation is measured.
    """

    contract: Contract
    task: Task
    val: Rows
    agreement: Agreement | None = None

    def measure(self, path: Path, known: Score | None = None) -> Measured:
        """Score and time a file, and make the sample for its trial.

        With a `known` score, the file is only timed. It then has no sample, and so cannot be shipped.
        """
        sample, answers, deviation = Sample(0, (), ()), None, Deviation()
        with run_isolated(path, sample_inputs(self.contract, 0)) as model:
            if not known:
                sample, answers = self._sample(model), self._answers(model, self.val)
            if not known and self.agreement:
                deviation = self.agreement.deviation(functools.partial(self.run, model))
        score, timing, needs = known or self.score(answers, self.val), model.timing, describe(path)
        signed = SignedVariant(
            name="unnamed",
            file=File.of(path),
            runtime=runtime_of(path),
            runtime_version=needs.runtime_version or timing.runtime.version,
            backends=needs.backends,
            metric=score.value,
            peak_memory_bytes=timing.peak_memory_bytes,
            p50_ms=round(timing.p50_ms, 5),
            p95_ms=round(timing.p95_ms, 5),
            lab_speed=round(timing.speed, 2),
            sample=sample,
        )
        return Measured(path, signed, score, patch_bytes(None, path), answers, deviation)

    def answers(self, path: Path, rows: Rows) -> Any:
        with run_isolated(path, sample_inputs(self.contract, 0)) as model:
            return self._answers(model, rows)

    def outputs(self, path: Path, rows: Rows) -> Outputs:
        with run_isolated(path, sample_inputs(self.contract, 0)) as model:
            return self.run(model, rows)

    def score(self, answers: Any, rows: Rows) -> Score:
        assert rows.labels is not None
        return self.check_finite(self.task.score(answers, rows.labels))

    def check_finite(self, score: Score) -> Score:
        if not np.isfinite(score.value):
            raise InputError(f"the task's metric, {self.task.name}, is {score.value}: no floor can be set in that")
        return score

    def run(self, model: IsolatedModel, rows: Rows) -> Outputs:
        results = model.run(list(as_calls(self.contract, rows.inputs)))
        signatures = {tuple((each.dtype.name, each.shape) for each in result) for result in results}
        if len(signatures) > 1:
            raise ExportError("the shape of the file's outputs depends on the data: pad them to a fixed shape")
        wanted, given = [spec.dtype for spec in self.contract.outputs], [dtype for dtype, _ in signatures.pop()]
        if given != wanted:
            raise ExportError(f"the file gives {', '.join(given)}, and the contract has {', '.join(wanted)}")
        batch = (self.contract.inputs[0].min_shape or self.contract.inputs[0].shape)[0]
        return tuple(each[: len(rows)] for each in as_outputs(results, batch))

    def _answers(self, model: IsolatedModel, rows: Rows) -> Any:
        return concatenate(self.task.answer(for_task(self.run(model, chunk))) for chunk in rows.chunks(ROWS_AT_ONCE))

    def _sample(self, model: IsolatedModel) -> Sample:
        """Make the trial's sample, and check that the file passes it.

        A device calls the file fewer times before its trial, so a file that keeps state between calls is refused.
        """
        size = sum(math.prod(spec.shape) for spec in self.contract.outputs)
        rows = self.val.sample(min(SAMPLE_ROWS, MAX_OUTPUT_ELEMENTS // max(size, 1)))
        real_inputs, real_outputs = ([each.numpy() for each in side] for side in (rows.inputs, self.run(model, rows)))
        [again] = model.run([sample_inputs(self.contract, 0)])
        if not all(map(_is_repeatable, model.first_outputs, again)):
            raise ExportError(
                "the file gives other outputs when it is called again: it is random, or keeps state between calls. "
                "Export it in eval mode, with any state as an input and an output."
            )
        sample = make_sample(self.contract, model.run, real_inputs, real_outputs)
        [first] = model.run([sample_inputs(self.contract, sample.seed)]) if sample.seed else [model.first_outputs]
        if not passes(sample, self.contract, first, lambda inputs: model.run([inputs])[0]):
            raise ExportError("the file fails the trial that a device would give it: its outputs vary between calls")
        return sample


@contextlib.contextmanager
def run_isolated(path: Path, inputs: list[Array]) -> Iterator[IsolatedModel]:
    """Run the file as a device stores it: with no suffix, and with no neighbour that it could read weights from."""
    with TemporaryDirectory() as folder:
        try:
            with load_isolated(runtime_of(path), Path(shutil.copyfile(path, Path(folder, "model"))), inputs) as model:
                yield model
        except EngineError as error:
            raise missing_operator(error) or ExportError(str(error)) from error


def as_outputs(results: list[list[Array]], batch: int = 1) -> Outputs:
    """Join the results of calls on `batch` rows each. Outputs with no batch dimension, such as states, are stacked."""
    columns = zip(*results, strict=True)
    arrays = [np.concatenate(each) if each[0].shape[:1] == (batch,) else np.stack(each) for each in columns]
    if not all(np.isfinite(each).all() for each in arrays):
        raise ExportError("the file gives NaN or infinity on real data")
    outputs: Outputs = to_float32(tuple(map(torch.from_numpy, arrays)))
    return outputs


def for_task(outputs: Outputs) -> Any:
    """Tasks take a single output as a tensor."""
    return outputs if len(outputs) > 1 else outputs[0]


def concatenate(parts: Iterable[Any]) -> Any:
    return tree_map(lambda *pieces: torch.cat(pieces), *parts)


def patch_bytes(base: Path | None, target: Path) -> int:
    with TemporaryDirectory() as folder:
        return make_patch(base, target, Path(folder) / "patch").size


def _is_repeatable(first: Array, again: Array) -> bool:
    size = np.abs(first.astype(float)[np.isfinite(first)]).max(initial=0)
    return first.shape == again.shape and np.allclose(first, again, 0, TOLERANCE / 10 * size, equal_nan=True)
