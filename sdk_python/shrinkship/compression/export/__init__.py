"""Writing a network as a file for a runtime, reading such a file, and checking it against the network."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from shrinkship.compression.errors import ExportError, first_line, missing_operator
from shrinkship.compression.export.executorch import EXECUTORCH
from shrinkship.compression.export.exporter import ModelFile, Writer, Written
from shrinkship.compression.export.onnx import ONNX
from shrinkship.compression.graph.dynamic_shapes import resized
from shrinkship.compression.graph.network import Network, as_tuple
from shrinkship.compression.graph.run import Forward
from shrinkship.compression.outputs.parts import parts_of
from shrinkship.compression.quiet import quietly
from shrinkship.isolated_runtime import load_isolated
from shrinkship_bridge.errors import EngineError
from shrinkship_bridge.errors import InputError as InputError
from shrinkship_bridge.protocol.contract import Contract
from shrinkship_bridge.protocol.runtimes import runtime_of

EXPORTERS = {"executorch": EXECUTORCH, "onnxruntime": ONNX}

_MAX_RELATIVE_ERROR = 0.3  # of an output's norm: more than int8 activations explain
_PART_ROWS = 8  # the fewest rows that show which columns of an output differ in scale, and not just by chance
_NONZERO_OPS = ("where.default", "nonzero.default", "nonzero_numpy.default")
_EMPTY_INPUT_ADVICE = ". An input was empty: start dynamic_shapes at 1, and mask a placeholder entry."


def import_writer(runtime: str) -> Writer:
    with quietly():
        return EXPORTERS[runtime].import_writer()


def describe(path: Path) -> ModelFile:
    """Read a model file's input and output names, and the runtime that it needs. Raises ExportError if damaged."""
    return EXPORTERS[runtime_of(path)].describe(path)


def write_model(network: Network, contract: Contract, calibration: Sequence[Tensor], path: Path) -> Written:
    """Write the file for the runtime that the suffix of `path` names. Raises ExportError."""
    runtime = runtime_of(path)
    write = import_writer(runtime)
    try:
        with quietly(), torch.no_grad():
            return write(network, contract, calibration, path)
    except Exception as error:
        path.unlink(missing_ok=True)
        cause = missing_operator(error) or first_line(error)
        raise ExportError(f"the model cannot be exported for {runtime} as {network.quantization}: {cause}") from error


@contextlib.contextmanager
def explain_nonzero_errors(network: Network) -> Iterator[None]:
    """Add advice to an ExportError from writing or running a network that uses `nonzero`.

    Its result's shape depends on the data, and the runtimes' own errors do not name that as the cause.
    """
    try:
        yield
    except ExportError as error:
        if not any(node.op in _NONZERO_OPS for node in network.nodes):
            raise
        raise ExportError(
            f"{error}\nThe model picks rows by their indices, from torch.where(condition) or nonzero, so a shape "
            "depends on a tensor's values. Use a boolean mask, as in y[mask] = f(x[mask])."
        ) from error


def check_other_shape(network: Network, contract: Contract, rows: Sequence[Tensor], path: Path) -> None:
    """Raise ExportError unless the file matches the network at the contract's smallest shape, and at one size more.

    Real data has a single shape, so scoring it would miss a file that is wrong at other sizes.
    """
    ends = [list(zip(spec.min_shape or spec.shape, spec.shape, strict=True)) for spec in contract.inputs]
    calls = [
        [
            resized(real, {dim: min(least + more, most) for dim, (least, most) in enumerate(sizes)})
            for real, sizes in zip(rows, ends, strict=True)
        ]
        for more in (0, 1)
    ]
    forward = Forward(network, torch.device("cpu"))
    expected: list[tuple[Tensor, ...]] = []
    for inputs in calls if any(spec.min_shape for spec in contract.inputs) else calls[:1]:
        # The model may take only some sizes, such as multiples of a patch, so the second call may fail. The first must
        # not: `contract_of` has run the smallest shape.
        with contextlib.suppress(RuntimeError, IndexError) if expected else contextlib.nullcontext():
            expected.append(as_tuple(forward(inputs)))
    arrays = [[each.numpy() for each in inputs] for inputs in calls[: len(expected)]]
    empty = "" if all(each.size for each in arrays[0]) else _EMPTY_INPUT_ADVICE
    try:
        with load_isolated(runtime_of(path), path, arrays[0]) as model:
            results = model.run(arrays)
    except EngineError as error:
        raise missing_operator(error) or ExportError(f"{error}{empty}") from error
    advice = ": leave sensitive layers wide, or try another precision" if network.quantization.integer else ""
    typical = as_tuple(forward([each[:_PART_ROWS] for each in rows])) if len(rows[0]) >= _PART_ROWS else ()
    for call, outputs, wanted in zip(arrays, results, expected, strict=True):
        got = [torch.from_numpy(each) for each in outputs]
        if not all(map(_close, got, wanted)) or not _parts_close(got, wanted, typical):
            shapes = [each.shape for each in call]
            raise ExportError(f"the file disagrees with the model on inputs of shape {shapes}{empty or advice}")


def _close(got: Tensor, wanted: Tensor, min_norm: float = 0) -> bool:
    size = max(float(wanted.double().norm()), min_norm)
    return got.shape == wanted.shape and bool(
        (got.double() - wanted.double()).norm() <= _MAX_RELATIVE_ERROR * size + 1e-3
    )


def _parts_close(got: Sequence[Tensor], wanted: Sequence[Tensor], typical: Sequence[Tensor]) -> bool:
    """Compare part by part: scores that are all zero hardly change the norm of a tensor that also holds pixel boxes."""
    return all(
        _close(part.of(got), part.of(wanted), part.spread * part.of(wanted).numel() ** 0.5)
        for part in parts_of(typical)
        if part.dim is not None
        and wanted[part.output].ndim == typical[part.output].ndim
        and wanted[part.output].shape[part.dim] == typical[part.output].shape[part.dim]
    )
