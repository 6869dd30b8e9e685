"""The inference runtimes, behind one call: NumPy arrays in, NumPy arrays of the caller's own out.

An engine is not thread-safe, and trusts its input: `check_inputs` comes first.
"""

import contextlib
import ctypes
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shrinkship_bridge.errors import EngineError
from shrinkship_bridge.protocol.profile import Runtime, major_minor
from shrinkship_bridge.runtimes.inputs import Array

Engine = Callable[[list[Array]], list[Array]]

_BINDINGS = "executorch.extension.pybindings.portable_lib"
_TENSOR_OUTPUT = "EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT"

# ONNX Runtime reports to its maker by default, and reads this when it is first imported. The app's own value stands.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ.get("ORT_DISABLE_TELEMETRY") or "1"


def load(runtime: str, path: Path) -> Engine:
    """Load a model file, to run on one thread as it was measured."""
    try:
        return _LOADERS[runtime](path)
    except Exception as error:  # each runtime has its own exception types, with no common root
        raise EngineError(f"{runtime} could not load the model: {error}") from error


def start(runtime: str) -> Runtime:
    """Import a runtime, and say what it is."""
    try:
        if runtime == "onnxruntime":
            return Runtime(runtime, major_minor(_onnxruntime().__version__))
        names = _executorch().backend_registry.registered_backend_names
        from executorch.version import __version__
    except ImportError as error:
        raise EngineError(f"{runtime} cannot be imported: {error}") from error
    # Desktop builds register backends for hardware that may not be there. XNNPACK needs only a CPU.
    return Runtime(runtime, major_minor(__version__), ("xnnpack",) if "XnnpackBackend" in names else ())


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


def _load_executorch(path: Path) -> Engine:
    program = _executorch().load_program(path)
    method = program.load_method("forward")

    def run(inputs: list[Array], _keep_alive: object = program) -> list[Array]:
        try:
            return [np.asarray(output) for output in method.execute(inputs)]
        except Exception as error:  # the bindings turn each C++ exception into another type
            raise EngineError(f"executorch could not run the model: {error}") from error

    return run


def _onnxruntime() -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _load_onnxruntime(path: Path) -> Engine:
    onnxruntime = _onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # failures arrive as exceptions
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    names = [each.name for each in session.get_inputs()]

    def run(inputs: list[Array]) -> list[Array]:
        try:
            outputs: list[Array] = session.run(None, dict(zip(names, inputs, strict=True)))
        except Exception as error:
            raise EngineError(f"onnxruntime could not run the model: {error}") from error
        return outputs

    return run


_LOADERS = {"executorch": _load_executorch, "onnxruntime": _load_onnxruntime}
RUNTIMES = tuple(_LOADERS)
