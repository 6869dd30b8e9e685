"""A network to a file, for either runtime."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from shrinkship.compression.errors import ExportError, first_line
from shrinkship.compression.hardware import Forward
from shrinkship.compression.network import Network, as_tuple
from shrinkship.compression.quiet import quietly
from shrinkship.compression.signature import example
from shrinkship.family import SUFFIXES
from shrinkship.lab import running
from shrinkship_bridge.contract import Contract
from shrinkship_bridge.errors import EngineError, InputError

_DISAGREEMENT = 0.3  # of an output's size: more than int8 activations explain


def runtime_of(path: Path) -> str:
    for runtime, suffix in SUFFIXES.items():
        if path.suffix.lower() == suffix:
            return runtime
    raise InputError(f"{path.name} must end in {' or '.join(SUFFIXES.values())}")


def import_exporter(runtime: str) -> Callable[[Network, Contract, Sequence[Tensor], Path], float | None]:
    """Each takes seconds to import, so only when it is needed."""
    with quietly():
        if runtime == "onnxruntime":
            from shrinkship.compression.to_onnx import write_onnx

            return write_onnx
        from shrinkship.compression.to_executorch import write_pte

        return write_pte


def write_model(network: Network, contract: Contract, calibration: Sequence[Tensor], path: Path) -> float | None:
    """Returns the share of the operators that were delegated, where the runtime has delegates."""
    runtime = runtime_of(path)
    exporter = import_exporter(runtime)
    try:
        with quietly(), torch.no_grad():
            return exporter(network, contract, calibration, path)
    except Exception as error:
        path.unlink(missing_ok=True)
        raise ExportError(
            f"the model cannot be exported for {runtime} as {network.quantization}: {first_line(error)}"
        ) from error


def check_other_shape(network: Network, contract: Contract, rows: Sequence[Tensor], path: Path) -> None:
    """Real data has one shape. Hold the file to the network on the least that the contract allows, too."""
    pairs = zip(rows, example(contract, least=True), strict=True)
    inputs = [
        real[torch.arange(len(small)) % len(real)][tuple(map(slice, small.shape))].contiguous() for real, small in pairs
    ]
    arrays = [each.numpy() for each in inputs]
    try:
        with running(runtime_of(path), path, arrays) as model:
            [outputs] = model.run([arrays])
    except EngineError as error:
        raise ExportError(str(error)) from error
    expected = as_tuple(Forward(network, torch.device("cpu"))(inputs))
    for got, wanted in zip(map(torch.from_numpy, outputs), (each.double() for each in expected), strict=True):
        if got.shape != wanted.shape or not (got - wanted).norm() <= _DISAGREEMENT * wanted.norm() + 1e-3:
            advice = ": leave sensitive layers wide, or try another precision" if network.quantization.integer else ""
            shapes = [each.shape for each in arrays]
            raise ExportError(f"the file disagrees with the model on inputs of shape {shapes}{advice}")
