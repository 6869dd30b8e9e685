"""The ONNX Runtime engine."""

from pathlib import Path
from typing import Any

from shrinkship_bridge.errors import EngineError
from shrinkship_bridge.protocol.profile import Runtime, major_minor
from shrinkship_bridge.runtimes.inputs import Array, Engine


def start() -> Runtime:
    return Runtime("onnxruntime", major_minor(_onnxruntime().__version__))


def load(path: Path) -> Engine:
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


def _onnxruntime() -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime
