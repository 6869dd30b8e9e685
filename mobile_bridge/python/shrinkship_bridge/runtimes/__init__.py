"""The inference runtimes, behind one call: NumPy arrays in, NumPy arrays of the caller's own out.

An engine is not thread-safe, and trusts its input: `check_inputs` comes first.
"""

import os
from pathlib import Path
from typing import Protocol

from shrinkship_bridge.errors import EngineError
from shrinkship_bridge.protocol.profile import Runtime
from shrinkship_bridge.runtimes import executorch, onnxruntime
from shrinkship_bridge.runtimes.inputs import Engine as Engine


class _EngineModule(Protocol):
    """A module that imports its runtime's library only when one of these is called."""

    def start(self) -> Runtime: ...
    def load(self, path: Path) -> Engine: ...


ENGINES: dict[str, _EngineModule] = {"executorch": executorch, "onnxruntime": onnxruntime}

# ONNX Runtime reports to its maker by default, and reads this when it is first imported. The app's own value stands.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ.get("ORT_DISABLE_TELEMETRY") or "1"


def load(runtime: str, path: Path) -> Engine:
    """Load a model file, to run on one thread as it was measured. Raises EngineError."""
    module = _module_of(runtime)
    try:
        return module.load(path)
    except Exception as error:  # each runtime has its own exception types, with no common root
        raise EngineError(f"{runtime} could not load the model: {error}") from error


def start(runtime: str) -> Runtime:
    """Import a runtime, and give its version and backends. Raises EngineError."""
    try:
        return _module_of(runtime).start()
    except ImportError as error:
        raise EngineError(f"{runtime} cannot be imported: {error}") from error


def _module_of(runtime: str) -> _EngineModule:
    if runtime not in ENGINES:
        raise EngineError(f"there is no runtime {runtime!r}; this bridge has {', '.join(ENGINES)}")
    return ENGINES[runtime]
