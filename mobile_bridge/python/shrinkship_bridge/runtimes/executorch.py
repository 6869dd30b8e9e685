"""The ExecuTorch engine, without torch."""

import contextlib
import ctypes
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shrinkship_bridge.errors import EngineError
from shrinkship_bridge.protocol.profile import Runtime, major_minor
from shrinkship_bridge.runtimes.inputs import Array, Engine

_BINDINGS = "executorch.extension.pybindings.portable_lib"
_TENSOR_OUTPUT = "EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT"


def start() -> Runtime:
    names = _executorch().backend_registry.registered_backend_names
    from executorch.version import __version__

    # Desktop builds register backends for hardware that may not be there. XNNPACK needs only a CPU.
    return Runtime("executorch", major_minor(__version__), ("xnnpack",) if "XnnpackBackend" in names else ())


def load(path: Path) -> Engine:
    program = _executorch().load_program(path)
    method = program.load_method("forward")

    def run(inputs: list[Array], _keep_alive: object = program) -> list[Array]:
        try:
            return [np.asarray(output) for output in method.execute(inputs)]
        except Exception as error:  # the bindings turn each C++ exception into another type
            raise EngineError(f"executorch could not run the model: {error}") from error

    return run


@functools.cache
def _executorch() -> Any:
    ours = _BINDINGS not in sys.modules
    # Without this the bindings import torch. It is read once, and must not reach the app's child processes.
    torch_free = _TENSOR_OUTPUT not in os.environ and "torch" not in sys.modules
    if torch_free:
        os.environ[_TENSOR_OUTPUT] = "executorch"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This API is experimental")
            from executorch.extension.pybindings import portable_lib
            from executorch.runtime import Runtime as ExecuTorch
    finally:
        if torch_free:
            del os.environ[_TENSOR_OUTPUT]
    if ours:  # the pool is the process's, so leave it alone if the app may have a model on it
        with _muted_stderr():  # it logs the change from native code, and has no setting for that
            portable_lib._unsafe_reset_threadpool(1)
    # Quantized embeddings need these kernels, and their Python package registers nothing without torch.
    for library in (Path(portable_lib.__file__).parents[2] / "lib").glob("*executorch_kernels_quantized.*"):
        with contextlib.suppress(OSError):  # a model that needs them then fails to load, with the operator's name
            ctypes.CDLL(str(library))
    return ExecuTorch.get()


@contextlib.contextmanager
def _muted_stderr() -> Iterator[None]:
    with Path(os.devnull).open("wb") as nowhere:
        saved = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
